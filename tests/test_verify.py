"""`verify` and the accept rules, on logits that depend on the last token alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dflash_jax as dj
from dflash_jax import sampling
from dflash_jax.sampling import SamplerState, accept_equal, pack_bits
from pallas_kernels.backend import on_gpu
from tests import oracle

LOGITS = np.log([[0.1, 0.45, 0.4, 0.05], [0.55, 0.3, 0.1, 0.05], [0.2, 0.25, 0.4, 0.15], [0.3, 0.2, 0.1, 0.4]])
FILTERED = {"temperature": 0.8, "top_k": 3, "top_p": 0.95, "frequency_penalty": 0.5, "repetition_penalty": 1.3}


def copies(params, count, vocab_size):
    """A state for `count` requests that differ only in their seeds."""
    state = jax.tree.map(lambda rows: jnp.repeat(rows, count, axis=0), SamplerState.create([[0]], params, vocab_size))
    seeds = jnp.arange(2 * count, dtype=jnp.uint32).reshape(count, 2)
    return state.replace(settings=state.settings.replace(seed=seeds))


@jax.jit(static_argnums=(2, 3))
def three_tokens(state, q, rule, tell_q):
    """Three rounds, each with three drafts drawn from `q`."""

    def turn(state, key):
        drafts = jax.random.categorical(key, jnp.log(q), shape=(len(state.tokens), 3))
        tree = dj.Tree.chain(state.tokens[jnp.arange(len(drafts)), state.lengths - 1], drafts)
        tree = tree.replace(probs=jnp.tile(q, (len(drafts), 4, 1)) if tell_q else None)
        return sampling.verify(jnp.array(LOGITS)[tree.tokens], tree, state, rule)[0], None

    return jax.lax.scan(turn, state, jax.random.split(jax.random.key(0), 3))[0].tokens[:, 1:]


def lenient(tree, choices):
    accepted, tokens = accept_equal(tree, choices)
    return accepted | (tree.depths() == 2), tokens


@pytest.mark.parametrize("options", [{}, FILTERED], ids=["neutral", "filtered"])
@pytest.mark.parametrize(
    ("rule", "tell_q", "exact"),
    [
        (accept_equal, False, True),
        (dj.CoinRule(), False, True),
        (dj.CoinRule(), True, True),
        (lenient, False, False),
        (dj.CoinRule(threshold_acc=0.9), True, False),
        (dj.CoinRule(threshold_single=0.4), False, False),
    ],
    ids=["equal", "coin", "coin with q", "lenient", "low threshold_acc", "low threshold_single"],
)
def test_the_joint_law_of_three_tokens(rule, tell_q, exact, options):
    params, count = dj.SamplingParams(max_new_tokens=3, **options), 60_000
    outputs = three_tokens(copies(params, count, 4), jnp.array([0.6, 0.3, 0.01, 0.09]), rule, tell_q)

    def chance(text):
        steps = (oracle.scores(LOGITS[[0, *text][n]], params, [0], text[:n]) for n in range(3))
        return np.prod([oracle.probs(scores, params)[token] for scores, token in zip(steps, text, strict=True)])

    law = np.array([chance(list(text)) for text in itertools.product(range(4), repeat=3)])
    observed = np.bincount(np.asarray(outputs) @ [16, 4, 1], minlength=64)
    fits = not observed[law == 0].any() and stats.chisquare(observed[law > 0], law[law > 0] * count).pvalue > 1e-3
    assert fits == exact


@jax.jit
def one_draft(state, p, q):
    drafts = jax.random.categorical(jax.random.key(1), jnp.log(q.astype(float)), shape=(len(state.tokens), 1))
    tree = dj.Tree.chain(state.tokens[:, 0], drafts).replace(probs=jnp.tile(q, (len(drafts), 2, 1)))
    return sampling.verify(jnp.tile(jnp.log(p), (len(drafts), 2, 1)), tree, state, dj.CoinRule())[1]


@pytest.mark.parametrize("q", [[0.6, 0.39, 0.01], [0.75, 0.25, 0], [0, 1.0, 0], [0.1, 0.45, 0.45]], ids=str)
def test_the_coin_rule_accepts_the_overlap_and_keeps_the_law(q):
    p, count = np.array([0.1, 0.45, 0.45]), 60_000 if on_gpu() else 400_000
    verdict = one_draft(copies(dj.SamplingParams(max_new_tokens=2), count, 3), p, jnp.array(q))
    assert stats.chisquare(np.bincount(verdict.tokens[:, 0]), p * count).pvalue > 1e-3
    assert (verdict.counts == 2).mean() == pytest.approx(np.minimum(p, q).sum(), abs=0.01)


def verify_chain(logits, drafts, params, rule=accept_equal, implementation=None, mask=None):
    state = SamplerState.create([[0]], params, len(logits), implementation=implementation)
    mask = pack_bits(np.ones((1, len(drafts) + 1, len(logits)), bool)) if mask is None else mask
    tree, logits = dj.Tree.chain(jnp.zeros(1, int), jnp.array([drafts])), jnp.tile(logits, (1, len(drafts) + 1, 1))
    return jax.jit(sampling.verify, static_argnums=3)(logits, tree, state, rule, mask=mask)[0].outputs()[0]


@pytest.mark.parametrize(("rule", "size"), [(accept_equal, 33), (dj.CoinRule(), 64)], ids=["equal", "coin"])
def test_each_node_counts_its_ancestors(rule, size, implementation):
    """Unlikely tokens pad the vocabulary to a size that a later test compiles too."""
    logits = jnp.array([2, 1.5, 1] + [-9] * (size - 3))
    params = dj.SamplingParams(temperature=0, frequency_penalty=1.2)
    assert verify_chain(logits, [0, 0, 0], params, rule, implementation) == [0, 1]
    assert verify_chain(logits, [0, 1, 2], params, rule, implementation) == [0, 1, 2, 0]


def test_min_new_tokens_counts_tokens_and_not_rounds():
    params = dj.SamplingParams(temperature=0, stop_token_ids=[2], min_new_tokens=3)
    assert verify_chain(jnp.array([0, 1.0, 2]), [1, 1, 1, 1, 1], params) == [1, 1, 1, 2]


def test_a_mask_for_each_position_across_the_sign_bit_and_the_word_edge(implementation):
    mask = pack_bits(np.arange(33) == np.array([[31, 32, 31, 32]])[..., None])
    assert mask[0, :2].tolist() == [[-(2**31), 0], [0, 1]]
    options = {"implementation": implementation, "mask": mask}
    assert verify_chain(jnp.zeros(33), [31, 31, 32], dj.SamplingParams(), **options) == [31, 32]


@pytest.mark.parametrize(
    "rule", [dj.CoinRule(0, 0), lambda tree, choices: (tree.tokens >= 0, choices.tokens)], ids=["coin", "custom"]
)
def test_no_rule_accepts_a_banned_draft(rule):
    params = dj.SamplingParams(allowed_ranges=[(0, 2)], temperature=0.01)
    assert verify_chain(jnp.array([0, 0.1, 5]), [0, 2, 0], params, rule) == [0, 1]


@pytest.mark.parametrize("draft", [-1, 64, 127])
def test_a_draft_outside_the_vocabulary_is_rejected(draft, implementation):
    params = dj.SamplingParams(temperature=0, presence_penalty=0.1)
    assert verify_chain(jnp.arange(64.0), [draft] * 3, params, dj.CoinRule(), implementation) == [63]


def test_no_rule_emits_a_banned_token():
    params = dj.SamplingParams(allowed_ranges=[(1, 2)])
    assert verify_chain(jnp.zeros(3), [0], params, lambda tree, _: (tree.tokens > 0, tree.tokens)) == [1]


def test_probs_without_the_anchors_row_and_slots_that_do_not_exist_are_named():
    state = SamplerState.create([[0]], dj.SamplingParams(), 3)
    tree = dj.Tree.chain(jnp.zeros(1, int), jnp.zeros((1, 2), int)).replace(probs=jnp.ones((1, 2, 3)))
    with pytest.raises(ValueError, match="row for the anchor"):
        sampling.verify(jnp.zeros((1, 3, 3)), tree, state, dj.CoinRule())
    with pytest.raises(ValueError, match="a slot"):
        state.assign([1], state)


def test_a_resumed_request_that_had_stopped_stays_stopped():
    state = SamplerState.create([[7]] * 3, dj.SamplingParams(stop_token_ids=[7]), 40, outputs=[[3, 7], [3], []])
    assert state.running.tolist() == [False, True, True]


def test_a_rule_that_returns_only_flags_is_named():
    with pytest.raises(ValueError, match=r"accept rule must return \(accepted, tokens\)"):
        verify_chain(jnp.zeros(3), [0], dj.SamplingParams(), lambda tree, _: tree.tokens > 0)


def test_a_slot_keeps_nothing_of_its_last_owner():
    def finish(state):
        return jax.lax.fori_loop(
            0, 9, lambda _, s: sampling.sample(jnp.tile(LOGITS[0], (len(s.tokens), 1)), s)[0], state
        )

    first = dj.SamplingParams(max_new_tokens=9, seed=0, logit_bias={3: 9}, stop_token_ids=[0], window_penalty=2)
    second = dj.SamplingParams(max_new_tokens=7, seed=1, frequency_penalty=2, repetition_penalty=2, window_penalty=3)
    used, fresh = finish(SamplerState.create([[1, 2]] * 2, first, 4)), SamplerState.create([[3]], second, 4)
    reused = jax.jit(SamplerState.assign)(used, jnp.array([1]), fresh)
    assert finish(reused).outputs() == [used.outputs()[0], *finish(fresh).outputs()]


@pytest.mark.parametrize("window", [0, 1, 3, None])
def test_a_resumed_state_equals_one_that_ran(window):
    params = dj.SamplingParams(max_new_tokens=20, seed=0, window_penalty=2, penalty_window=window)
    state, tokens = SamplerState.create([[1, 2]], params, 4), jnp.array([[3, 3, 0, 1, 3, 2]])
    for count in (2, 6, 0, 5):
        state = jax.jit(SamplerState.append)(state, tokens, jnp.array([count]))
    assert jax.tree.all(
        jax.tree.map(np.array_equal, state, SamplerState.create([[1, 2]], params, 4, outputs=state.outputs()))
    )


def test_guidance_is_float32_and_survives_a_banned_token():
    positive, negative = jnp.array([[[2, 0, 1, -np.inf]], [[1, 1, -np.inf, 0]]], jnp.bfloat16)
    guided = sampling.guide(positive, negative, jnp.array([3.0]))
    assert (guided.dtype, guided.tolist()) == (jnp.float32, [[4, -2, 1, -np.inf]])


@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_guidance_has_a_gradient_in_its_scale(scale):
    positive, negative = jnp.array([[[2, 0, -np.inf]], [[0.5, -np.inf, 1]]])
    slopes = jax.jacrev(sampling.guide, argnums=2)(positive, negative, scale)
    assert slopes.tolist() == [[1.5, 0, 0]]


def test_an_unguided_row_ignores_its_negative():
    guided = sampling.guide(jnp.ones((2, 2)), jnp.array([[np.nan, np.inf]] * 2), jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(guided, [[1, 1], [np.nan, np.nan]])
