"""`check_lossless`, on tables whose margins are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.analysis import DistributionTest, check_lossless, lossless
from dflash_jax.analysis.differences import first_differences, logits_at
from dflash_jax.analysis.margins import shortfalls
from dflash_jax.analysis.watching import checked_requests
from dflash_jax.analysis.workload import consecutive_seeds
from dflash_jax.engine.text import Tokenizer
from dflash_jax.sampling import Choices, SamplerState
from dflash_jax.sampling.choices import entries
from tests.doubles import Follower, Table, greedy, one_pass_logits

# Those of the engines that the check makes, so that all share their programs.
SIZES = {"max_batch": 1, "max_context": 128, "kv_tokens": 128}
RANDOM = Table(jnp.array(np.random.RandomState(0).randn(8, 8), jnp.float32))
SAMPLED = dj.SamplingParams(max_new_tokens=101, seed=0)


class Counter(dj.Drafter):
    def propose(self, cache, target, history):
        return dj.Tree.chain(history.anchor, history.anchor[:, None] + jnp.arange(1, 4))


class Sampler(dj.Drafter):
    """Draws one draft from `q`, and declares `claimed`."""

    q: jax.Array
    claimed: jax.Array

    def propose(self, cache, target, history):
        drafts = jax.random.categorical(history.keys[0], jnp.log(self.q), shape=(1, 1))
        return dj.Tree.chain(history.anchor, drafts).replace(probs=jnp.broadcast_to(self.claimed, (1, 2, 8)))


def accept_all(tree, choices):
    return jnp.ones(tree.tokens.shape, bool), choices.tokens


def plausible(tree, choices):
    return entries(choices.probs, tree.parents, tree.tokens) >= 0.5, choices.tokens


def reject_all_for_the_best(tree, choices):
    return jnp.zeros(tree.tokens.shape, bool), choices.probs.argmax(axis=-1)


def counting_but_after_2(row, dtype=jnp.float32):
    """The counter's drafts are right, but for its 3."""
    logits = (10 * np.roll(np.eye(8), 1, axis=1)).astype(np.float32)
    logits[2] = row
    return dj.Engine(Table(jnp.array(logits, dtype)), Counter(), accept_rule=accept_all, **SIZES)


@pytest.fixture
def outputs(monkeypatch):
    """Stands in for the drafted run and the plain one."""

    def give(**ids):
        made = {name: dj.Completion(ids[name], None, "length", None, 0, None, [1], 0, 0, 0, 0) for name in ids}
        monkeypatch.setattr(lossless, "_complete", lambda name, *_: [made[name]])

    return give


def distribution(drafter, rule):
    engine, params = dj.Engine(RANDOM, drafter, accept_rule=rule, **SIZES), consecutive_seeds(SAMPLED, 10)
    return DistributionTest.run(engine, checked_requests(engine, [[0]] * 10, params, None, {}))


def test_an_automatic_tree_is_checked_on_drafts_and_passes():
    report = check_lossless(dj.Engine(RANDOM, Counter(), **SIZES), [[0], [0]], SAMPLED)
    assert report
    assert (report.outcome, report.compared, report.seed, report.first_difference) == ("same text", 200, 0, None)
    assert report.accepted > 10


def test_a_wide_margin_is_lossy():
    engine = counting_but_after_2([0, 0, 0, 1, 0, 3, 0, 3])
    report = check_lossless(engine, [[3], [0]], greedy(4))
    assert not report
    # The two best tie, which does not excuse a third.
    assert str(report).splitlines() == [
        "FAILED, lossy: the text differs by a margin above 0.0001, which is not rounding",
        "1 of 2 outputs differ; 5 tokens compared, 4 drafts accepted, greedy",
        "first difference: prompts[1], output token 2: '3' where plain decoding has '5', margin 2",
    ]


def test_a_margin_counts_penalties(outputs):
    outputs(plain=[1, 2, 5], drafted=[1, 2, 3])
    report = check_lossless(counting_but_after_2([0, 0, 0, 1, 0, 3, 0, 0]), [[5, 0]], greedy(4, repetition_penalty=2))
    assert report.first_difference.margin == pytest.approx(3 / 2 - 1, abs=1e-5)


def test_a_tie_is_excused_and_a_wider_difference_comes_first(outputs):
    outputs(plain=[1, 2, 5], drafted=[1, 2, 3])
    report = check_lossless(counting_but_after_2([0, 0, 0, 1, 0, 1 + 5e-5, 0, 0]), [[0]], greedy(4))
    [tie] = report.differences
    assert (report.outcome, tie.margin) == ("same text", pytest.approx(5e-5, abs=2e-6))
    assert "cannot show how this rule samples" in report.reason
    wide = dataclasses.replace(tie, margin=2e-4)
    assert dataclasses.replace(report, differences=[tie, wide]).first_difference is wide


def test_bfloat16_is_not_passed_on_trust(outputs):
    outputs(plain=[1, 2, 5], drafted=[1, 2, 3])
    report = check_lossless(counting_but_after_2([0, 0, 0, 1, 0, 1.125, 0, 0], jnp.bfloat16), [[0]], greedy(4))
    assert (report.passed, report.outcome) == (False, "inconclusive")
    assert "dtype='float32'" in report.reason


def test_a_margin_follows_guidance_and_a_grammar(chat_model, outputs):
    tokenizer = Tokenizer.load(chat_model)
    a, b, c = tokenizer.wrapped.convert_tokens_to_ids(["a", "b", "c"])
    table = Table(jnp.zeros((258, 258)).at[:, jnp.array([a, b, c])].set(jnp.array([2, 0.5, 9])).at[c, a].set(1))
    files = {"tokenizer": tokenizer, "generation_config": {"eos_token_id": 257}}
    engine, settings = dj.Engine(table, Counter(), accept_rule=accept_all, **files), {"regex": "[ab]+", "seed": 0}
    outputs(plain=[a, a], drafted=[a, b])
    [difference] = check_lossless(engine, ["a"], greedy(4, **settings)).differences
    assert (difference.position, difference.spellings, difference.margin) == (1, ("a", "b"), pytest.approx(1.5))

    # Only at the first token do the two branches differ: a gets 1 + 3 * (2 - 1).
    [request] = checked_requests(engine, ["a"], greedy(4, guidance_scale=3, **settings), ["c"], {})
    assert first_differences(engine, [request], [[a]], [[b]])[0].margin == pytest.approx(3.5)

    report = check_lossless(engine, ["a"], dj.SamplingParams(max_new_tokens=4, **settings))
    assert (report.outcome, report.distribution) == ("inconclusive", None)


def test_the_coin_rule_changes_the_text_and_keeps_the_distribution():
    report = check_lossless(dj.Engine(RANDOM, Counter(), accept_rule=dj.CoinRule(), **SIZES), [[0]] * 6, SAMPLED)
    assert (report.passed, report.outcome, report.distribution.tokens) == (True, "consistent distribution", 600)
    assert report.first_difference.margin > 0.01

    few = dataclasses.replace(report.distribution, tokens=499)
    assert lossless._judge_distribution(few, dj.CoinRule())[0] == "inconclusive"
    assert lossless._judge_distribution(report.distribution, dj.CoinRule(threshold_acc=0.999))[0] == "lossy"


def test_a_bias_that_only_likely_drafts_get():
    test = distribution(Follower(1), plausible)
    assert (test.passed, test.favoured.chances) == (False, (0.6, 0.7))


def test_a_bias_that_has_nothing_to_do_with_the_drafts():
    test = distribution(dj.Drafter(), reject_all_for_the_best)
    assert (test.passed, test.favoured.emitted) == (False, 0)


def test_a_drafter_that_samples_must_tell_the_truth():
    q, rule = jnp.array([0.5, 0.2, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05]), dj.CoinRule()
    assert [distribution(Sampler(q, claimed), rule).passed for claimed in (q, q[::-1])] == [True, False]


def test_a_drafter_that_samples_gives_one_prompt_the_targets_distribution():
    q = jnp.full(8, 1 / 8)
    engine = dj.Engine(Table(RANDOM.embedding[:1].repeat(8, axis=0)), Sampler(q, q), accept_rule=dj.CoinRule(), **SIZES)
    params = consecutive_seeds(dataclasses.replace(SAMPLED, max_new_tokens=2), 600)
    drafted = [out.token_ids[1] for out in engine.generate([[0]] * 600, params)]
    np.testing.assert_allclose(np.bincount(drafted, minlength=8) / 600, jax.nn.softmax(RANDOM.embedding[0]), atol=0.05)


def test_a_new_engine_is_checked_with_what_its_rule_reads_now():
    def rule(tree, choices):
        return current(tree, choices)

    current = dj.CoinRule()
    assert distribution(Counter(), rule).passed
    current = accept_all
    assert not distribution(Counter(), rule).passed


def test_comparing_nothing_raises(outputs):
    engine = dj.Engine(RANDOM, Counter(), **SIZES)
    outputs(plain=[1], drafted=[1])
    for arguments, message in [
        ((engine, [], greedy(4)), "at least one prompt"),
        ((engine, [[0]], greedy(1)), "at least 2"),
        ((engine, [[0]], greedy(4)), "no round was compared"),
        ((engine.with_drafter(None), [[0]], greedy(4)), "verifies no drafts"),
        ((engine.with_drafter(Counter(), tree=1), [[0]], greedy(4)), "verifies no drafts"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_lossless(*arguments)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0}, [0, 1, 1.25, 3]),
        ({}, [6, 7, 2.25, 0]),
        # Token 2 would win, were it not 0.25 short of the cut.
        ({"top_k": 2}, [0, 1, 0.25, 2]),
        # Token 0 wins once token 2 has fallen out, which is sooner than overtaking it.
        ({"top_k": 3}, [1.75, 1.75, 0, 1.75]),
        ({"min_p": np.exp(-1.2)}, [0, 1, 0.05, 1.8]),
        # The first two have 0.803 of the mass, and those odds are 0.018 in logs from top-p's.
        ({"top_p": 0.8}, [0, 1, 0.018, 2]),
        ({"top_p": 0.5}, [0, 1, 1.25, 3]),
        ({"top_p": 0.5, "min_keep": 2}, [0, 1, 0.25, 2]),
    ],
)
def test_shortfalls(settings, expected):
    scores, noise = np.array([3, 2, 1.75, 0, -np.inf]), np.array([0, 0, 5, 9, 0])
    found = shortfalls(scores, noise, dj.SamplingParams(**settings), list(range(5)))
    assert found == pytest.approx([*expected, np.inf], abs=0.002)


def test_only_the_token_that_the_sampler_draws_has_no_shortfall():
    random = np.random.default_rng(0)
    settings = [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_keep": 3, "min_p": 0.1}]
    params = [dj.SamplingParams(temperature=0.7, seed=seed, **settings[seed % 4]) for seed in range(64)]
    logits = random.normal(size=(64, 1, 40)).astype(np.float32)

    @jax.jit
    def draw(state):
        choices = Choices(logits, dj.Tree.chain(state.tokens[:, 0], state.tokens[:, :0]), state)
        return choices.tokens, choices.noise(0).gumbels(40)

    tokens, noise = jax.device_get(draw(SamplerState.create([[0]] * 64, params, 40)))
    found = [shortfalls(*row, list(range(40))) for row in zip(logits[:, 0], noise[:, 0], params, strict=True)]
    np.testing.assert_array_equal(np.equal(found, 0), tokens == np.arange(40))


def test_logits_across_pages_are_those_of_one_pass(target, monkeypatch):
    monkeypatch.setattr("dflash_jax.analysis.differences.PAGE_SIZE", 16)
    texts, positions = np.random.RandomState(0).randint(48, size=(2, 64)), np.array([[0, 63], [16, 20]])
    expected = np.take_along_axis(np.asarray(one_pass_logits(target, texts)), positions[..., None], axis=1)
    np.testing.assert_allclose(logits_at(target, [texts[0], texts[1, :21]], positions), expected, atol=1e-4)
