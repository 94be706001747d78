"""The law of a single draw, and rows at the edges of what can be drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dflash_jax as dj
from dflash_jax import sampling
from dflash_jax.sampling import Choices, SamplerState, Status
from pallas_kernels.backend import on_gpu
from pallas_kernels.sampling import Noise

pytestmark = pytest.mark.as_shipped


@jax.jit(static_argnums=2)
def _draw_many(logits, state, count):
    state = jax.tree.map(lambda rows: jnp.repeat(rows, count, axis=0), state).replace(lengths=1 + jnp.arange(count))
    anchors = dj.Tree(jnp.zeros((count, 1), int), jnp.zeros((1, 1), int))
    return Choices(jnp.tile(logits, (count, 1, 1)), anchors, state).tokens[:, 0]


def draw_many(logits, count, implementation=None, real_tokens=None, **params):
    """One request's draws at `count` positions."""
    params = dj.SamplingParams(seed=7, max_new_tokens=1, **params)
    state = SamplerState.create([[0]], params, len(logits), real_tokens=real_tokens, implementation=implementation)
    return np.asarray(_draw_many(jnp.asarray(logits), state, count))


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_draws_follow_the_softmax(temperature):
    p = np.array([0.1, 0.45, 0.45, 0.02]) ** (1 / temperature)
    counts = np.bincount(draw_many(np.log([0.1, 0.45, 0.45, 0.02]), 400_000, temperature=temperature))
    assert stats.chisquare(counts, p / p.sum() * 400_000).pvalue > 1e-3


def test_draws_follow_the_softmax_within_and_across_groups():
    p = np.random.default_rng(0).dirichlet(np.full(100, 2))
    assert stats.chisquare(np.bincount(draw_many(np.log(p), 200_000)), p * 200_000).pvalue > 1e-3


def test_a_rare_token_keeps_its_odds_from_bfloat16_logits():
    hits = draw_many(jnp.array([0, -7], jnp.bfloat16), 2_000_000).sum()
    assert stats.binomtest(int(hits), 2_000_000, 1 / (1 + np.exp(7))).pvalue > 1e-3


def test_noise_is_gumbel_and_unrelated_across_seed_words_positions_purposes_and_ids():
    seeds = jnp.array([[0, 0], [0, 1], [1, 0], [2**32 - 1, 2**32 - 1]], jnp.uint32)
    keys = [Noise.at(seeds[:, :1], seeds[:, 1:], jnp.arange(2), purpose) for purpose in range(2)]
    noise = np.array([key.gumbels(50_000) for key in keys]).reshape(16, -1)
    assert stats.kstest(noise.ravel().astype(float), "gumbel_r").pvalue > 1e-3
    correlations = np.corrcoef(np.vstack([noise, np.roll(noise, 1, axis=1)])) - np.eye(32)
    assert abs(correlations).max() < 5 / np.sqrt(50_000)


@pytest.mark.parametrize(
    ("options", "drawn"),
    [({"top_k": 2}, 4), ({"top_p": 0.3}, 4), ({"min_p": 1}, 4), ({"top_k": 1}, 1), ({"temperature": 0}, 1)],
    ids=str,
)
def test_ties_at_a_cut_are_all_kept_and_greedy_takes_the_first(options, drawn, implementation):
    assert set(draw_many([1.0, 1, 1, 1, 0.5], 64, implementation, **options)) == set(range(drawn))


def test_head_padding_is_never_drawn_and_takes_no_mass(implementation):
    logits = jnp.zeros(40).at[jnp.array([35, 36, 38, 39])].set(jnp.array([9, 9.5, np.nan, 100]))
    assert set(draw_many(logits, 64, implementation, real_tokens=37, top_p=0.9)) == {35, 36}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.9, "presence_penalty": 1}], ids=str
)
def test_a_broken_row_fails_alone(options, implementation):
    logits = jnp.array([[0, np.nan, 5], [np.inf, 0, 0], [-np.inf] * 3, [-np.inf, 1, -np.inf], [-np.inf, 1, 2]])
    params = [dj.SamplingParams(**options)] * 4 + [dj.SamplingParams(temperature=0)]
    state, _ = jax.jit(sampling.sample)(
        logits, SamplerState.create([[0]] * 5, params, 3, implementation=implementation)
    )
    assert state.status.tolist() == [Status.NOT_FINITE] * 2 + [Status.NO_LEGAL_TOKEN] + [Status.RUNNING] * 2
    assert state.outputs() == [[], [], [], [1], [2]]


@pytest.mark.parametrize(
    ("deviation", "options"),
    [(2, {}), (2, {"top_p": 0.7}), (0.01, {"top_p": 0.8}), (2, {"top_k": 300, "top_p": 0.95, "min_p": 0.001})],
    ids=str,
)
def test_the_kernels_draw_the_references_tokens(deviation, options):
    """They add in different orders, so a token within rounding of a cut may differ."""
    logits = jnp.asarray(np.random.default_rng(0).normal(0, deviation, 50_000), jnp.bfloat16)
    kernel, reference = (draw_many(logits, 1024 if on_gpu() else 32, name, **options) for name in ("triton", "xla"))
    assert (kernel != reference).sum() <= on_gpu()
