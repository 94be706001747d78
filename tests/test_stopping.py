"""Stop tokens, budgets and failures, on a target that counts: 0, 1, 2 and so on."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.engine import costs, scheduler
from dflash_jax.engine.text import Tokenizer
from tests.doubles import COUNTER, Follower, Scripted, Table, greedy

pytestmark = pytest.mark.usefixtures("one_shape")

Engine = functools.partial(dj.Engine, tree=None)


@pytest.fixture(scope="module", autouse=True, params=[False, True], ids=["round by round", "bursts dispatched ahead"])
def schedule(request):
    with pytest.MonkeyPatch.context() as patch:
        for module in (costs, scheduler):
            patch.setattr(module, "on_gpu", lambda: request.param)
        yield


@pytest.fixture(scope="module")
def engine(schedule):
    return Engine(COUNTER, Follower(4))


def test_a_stop_token_in_every_slot(engine):
    stops = range(1, 13)  # The prefill token, then each draft slot and the bonus slot of two rounds.
    outs = engine.generate([[0]] * 12, [greedy(30, stop_token_ids=[n]) for n in stops])
    for stop, out in zip(stops, outs, strict=True):
        assert (out.token_ids, out.finish_reason) == (list(range(1, stop + 1)), "stop")
        assert out.accept_lengths == [min(5, stop - done) for done in range(1, stop, 5)]


def test_the_cache_ends_at_the_stop_and_later_rounds_change_nothing():
    params = greedy(9, stop_token_ids=[7])
    state = decoding.DecodeState.create(COUNTER, Follower(4), [[3, 4]], params)
    state = jax.jit(decoding.run)(COUNTER, Follower(4), state)
    assert state.outputs() == [[5, 6, 7]]
    assert state.caches.target.keys.ravel().tolist() == [3, 4, 5, 6] + [0] * 124
    later, verdict = jax.jit(decoding.step)(COUNTER, Follower(4), state)
    assert verdict.counts.tolist() == [0]
    assert jax.tree.all(jax.tree.map(np.array_equal, later, state))


def test_a_rejected_stop_token_stops_nothing():
    [out] = Engine(COUNTER, Scripted.chain(jnp.full((1, 9), 30), 4)).generate([[0]], greedy(6, stop_token_ids=[30]))
    assert (out.token_ids, out.finish_reason) == ([1, 2, 3, 4, 5, 6], "length")


def test_budgets_are_exact():
    budgets = [0, 1, 2, 15, 16, 17, 18]
    outs = Engine(COUNTER, Follower(15)).generate([[0]] * 7, [greedy(n) for n in budgets])
    assert [out.token_ids for out in outs] == [list(range(1, n + 1)) for n in budgets]
    assert [out.accept_lengths for out in outs] == [[], [], [1], [14], [15], [16], [16, 1]]
    assert {out.finish_reason for out in outs} == {"length"}


def test_token_zero_is_an_ordinary_token(engine):
    outs = engine.generate([[48], [1]], [greedy(3), greedy(3, stop_token_ids=[0])])
    assert [(out.token_ids, out.finish_reason) for out in outs] == [([49, 0, 1], "length"), ([2, 3, 4], "length")]


def test_the_models_stop_tokens_and_ignore_eos():
    engine = Engine(COUNTER, Follower(4), generation_config={"eos_token_id": [3, 20]})
    params = [greedy(3), greedy(9, ignore_eos=True), greedy(9, ignore_eos=True, stop_token_ids=[5])]
    outs = engine.generate([[0]] * 3, params)
    assert [(len(out.token_ids), out.finish_reason) for out in outs] == [(3, "stop"), (9, "length"), (5, "stop")]


def test_nan_logits_fail_only_the_request_that_needs_them():
    engine = Engine(Table(COUNTER.embedding.at[5, 9].set(np.nan)), Follower(4))
    params = [greedy(9), greedy(9), greedy(3), greedy(5), greedy(9, stop_token_ids=[5])]
    outs = engine.generate([[0], [5], [10], [0], [0]], params)
    assert [out.finish_reason for out in outs] == ["error", "error", "length", "length", "stop"]
    assert [out.token_ids for out in outs[:3]] == [[1, 2, 3, 4, 5], [], [11, 12, 13]]
    assert "NaN" in outs[0].error


def test_a_custom_accept_rule_emits_the_drafts_that_it_accepts():
    drafter = Scripted.chain(jnp.full((1, 9), 30), 4)
    [out] = Engine(COUNTER, drafter, accept_rule=lambda tree, choices: (tree.depths() < 3, choices.tokens)).generate(
        [[0]], greedy(7)
    )
    assert out.token_ids == [1, 30, 30, 31, 30, 30, 31]


@pytest.fixture(scope="module")
def speller(chat_model):
    """Goes from ">" through "né→ EDIT!" and then repeats the last character."""
    tokenizer = Tokenizer.load(chat_model)
    ids = tokenizer.wrapped.encode(">né→ EDIT!")
    successors = dict(itertools.pairwise(ids))
    return Table.following([successors.get(n, n) for n in range(258)]), tokenizer


def test_a_stop_string_ends_everything_at_the_token_that_completes_it(speller):
    engine = Engine(speller[0], Follower(4), tokenizer=speller[1])
    for options, text, tokens in [
        ({"stop": "ED"}, "né→ ", 9),
        ({"stop": "n"}, "", 1),
        ({"stop": ["DIT", "→ EDIT", "T!"]}, "né", 11),
        ({"stop": "é→"}, "n", 6),
        ({"stop": ">n"}, "né→ EDIT!!!", 14),
        ({"stop": "!!!x"}, "né→ EDIT!!!", 14),
        ({"stop": ["E", "!"], "min_new_tokens": 12}, "né→ EDIT!", 13),
    ]:
        params = greedy(14, logprobs=True, **options)
        out, other = engine.generate([">", ">"], [params, greedy(14)])
        assert (out.text, out.finish_reason) == (text, "length" if tokens == 14 else "stop")
        assert out.token_ids == other.token_ids[:tokens]
        assert len(out.logprobs) == sum(out.accept_lengths) + 1 == tokens
        assert "".join(engine.stream(">", params)) == text


def test_a_prompt_that_ends_inside_a_character_leaves_it_to_the_output(speller):
    engine = Engine(speller[0], Follower(4), tokenizer=speller[1])
    prompt = engine.encode(">né")[:-1]
    assert engine.generate([prompt], greedy(4))[0].text == "".join(engine.stream(prompt, greedy(4))) == "é→"


def test_a_stop_string_may_be_a_special_token(speller):
    engine = Engine(Table.following([*range(1, 258), 0]), tokenizer=speller[1])
    [out] = engine.generate([[254]], greedy(9, stop="<|turn|>"))
    assert (out.token_ids, out.finish_reason) == ([255, 256], "stop")
    with pytest.raises(ValueError, match="must stand alone"):
        engine.generate([[254]], greedy(9, stop="<|turn|>user"))


def test_the_callback_sees_each_token_and_cancelling_keeps_them():
    engine, told = Engine(COUNTER, Follower(4), max_batch=2), [[], [], []]
    outs = engine.generate(
        [[0], [9], [0]],
        [greedy(3), greedy(99), greedy(3)],
        on_token=lambda index, token: told[index].append(token),
        cancelled=lambda: len(told[1]) > 4,
    )
    assert [out.finish_reason for out in outs] == ["length", "cancelled", "cancelled"]
    assert [out.token_ids for out in outs] == told == [[1, 2, 3], list(range(10, 10 + len(told[1]))), []]
    assert 4 < len(told[1]) <= 1 + 5 * 5, "no more than one dispatch"


def test_the_engine_works_after_a_callback_raises(engine):
    with pytest.raises(ZeroDivisionError):
        engine.generate([[0]], greedy(30), on_token=lambda _, token: 1 / (token - 7))
    assert engine.generate([[0]], greedy(3))[0].token_ids == [1, 2, 3]
