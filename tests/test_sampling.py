import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.sampling import Settings, accept_equal, draw, gumbel_noise
from tests.doubles import Follower, Table


def draw_many(logits, count, **params):
    settings = Settings.create([dj.SamplingParams(seed=7, **params)], logits.shape[-1])
    return np.asarray(jax.jit(draw)(jnp.tile(logits, (1, count, 1)), jnp.arange(count)[None], settings)[0][0])


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_draws_follow_the_softmax(temperature):
    p = np.array([0.1, 0.45, 0.45, 0.02]) ** (1 / temperature)
    counts = np.bincount(draw_many(jnp.log(jnp.array([0.1, 0.45, 0.45, 0.02])), 400_000, temperature=temperature))
    assert stats.chisquare(counts, p / p.sum() * 400_000).pvalue > 1e-3


def test_a_rare_token_keeps_its_odds_from_bfloat16_logits():
    hits = draw_many(jnp.array([0, -7], jnp.bfloat16), 2_000_000).sum()
    assert stats.binomtest(int(hits), 2_000_000, 1 / (1 + np.exp(7))).pvalue > 1e-3


def test_noise_is_gumbel_and_unrelated_across_seed_words_positions_and_ids():
    seeds = jnp.array([[0, 0], [0, 1], [1, 0], [2**32 - 1, 2**32 - 1]], jnp.uint32)
    noise = np.asarray(gumbel_noise(seeds, jnp.tile(jnp.arange(4), (4, 1)), 50_000)).reshape(16, -1)
    assert stats.kstest(noise.ravel().astype(float), "gumbel_r").pvalue > 1e-3
    correlations = np.corrcoef(np.vstack([noise, np.roll(noise, 1, axis=1)])) - np.eye(32)
    assert abs(correlations).max() < 5 / np.sqrt(50_000)


def test_greedy_and_sampled_rows_share_a_batch():
    settings = Settings.create([dj.SamplingParams(temperature=t, seed=0) for t in (0, 1)], 4)
    logits = jnp.tile(jnp.array([-np.inf, 1, 2, 2]), (2, 500, 1))
    tokens, sound = draw(logits, jnp.tile(jnp.arange(500), (2, 1)), settings)
    assert [set(row) for row in tokens.tolist()] == [{2}, {1, 2, 3}]
    assert sound.all()


def test_head_padding_is_never_drawn():
    settings = Settings.create([dj.SamplingParams(seed=0)], 40, real_tokens=37)
    logits = jnp.zeros((1, 2000, 40)).at[..., 39].set(100).at[..., 38].set(np.nan)
    tokens, sound = draw(logits, jnp.arange(2000)[None], settings)
    assert set(tokens[0].tolist()) == set(range(37))
    assert sound.all()


@pytest.mark.parametrize("row", [[0, np.nan, 5], [np.inf, 0, 0], [-np.inf] * 3])
def test_broken_logits_are_flagged(row):
    _, sound = draw(jnp.array([[row, [0, 1, 2]]]), jnp.array([[0, 1]]), Settings.create([dj.SamplingParams()], 3))
    assert sound.tolist() == [[False, True]]


@pytest.mark.parametrize("exact", [True, False])
def test_the_joint_law_of_three_drafted_tokens(exact):
    """The lenient rule shows that this test can fail."""
    p, count = np.array([[0.1, 0.45, 0.45], [0.6, 0.3, 0.1], [0.25, 0.25, 0.5]]), 20_000
    target, drafter = Table(jnp.log(p)), Follower(3)
    settings = Settings.create([dj.SamplingParams(seed=seed, max_new_tokens=4) for seed in range(count)], 3)
    state = decoding.DecodeState.create(
        target, drafter, [[0]] * count, settings, caches=decoding.Caches.empty(target, drafter, count, 8)
    )
    rule = accept_equal if exact else lambda tree, chosen: accept_equal(tree, chosen) | (tree.depths() == 2)
    outputs = np.array(jax.jit(decoding.run, static_argnums=(3, 4, 5))(target, drafter, state, None, rule, 1).outputs())
    law = [p[0] @ p[:, a] * p[a, b] * p[b, c] for a, b, c in itertools.product(range(3), repeat=3)]
    observed = np.bincount(outputs[:, 1:] @ [9, 3, 1], minlength=27)
    assert (stats.chisquare(observed, np.array(law) * count).pvalue > 1e-3) == exact


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "1"},
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"seed": 2**64},
        {"seed": True},
        {"stop_token_ids": 2},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_settings_out_of_range_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        dj.SamplingParams(**bad)


def test_generation_config_gives_the_defaults():
    read = dj.SamplingParams.from_generation_config
    assert read({"temperature": 0.6, "top_k": 20}).temperature == 0
    assert read({"do_sample": True, "temperature": 0.6, "top_p": 1.0, "max_new_tokens": 9}) == dj.SamplingParams(
        temperature=0.6, max_new_tokens=9
    )
    with pytest.raises(ValueError, match="top_k, top_p"):
        read({"do_sample": True, "top_k": 20, "top_p": 0.95})
