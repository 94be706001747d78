"""Scores, kept sets and draws at the nodes of random drafts, against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.sampling import Choices, SamplerState, pack_bits
from pallas_kernels.backend import on_gpu
from pallas_kernels.sampling.cut import reference_cuts
from tests import oracle
from tests.sorted_cuts import cuts_by_sorting

pytestmark = pytest.mark.as_shipped

ROWS = {
    "normal": lambda random, size: random.normal(0, 3, size),
    "flat": lambda random, size: np.full(size, 1.5),
    "nearly flat": lambda random, size: random.normal(0, 0.01, size),
    "heavy ties": lambda random, size: random.integers(-2, 3, size),
    "one above a plateau": lambda random, size: np.arange(size) == random.integers(size),
    "clustered": lambda random, size: np.sort(random.normal(0, 4, size)),
    "mostly banned": lambda random, size: np.where(np.arange(size) % 29 == 3, random.normal(0, 1, size), -np.inf),
    "vast": lambda random, size: -np.exp(random.uniform(-20, 20, size)),
}


def random_params(random, vocab_size):
    options = {
        "temperature": [0, 0.3, 0.7, 2, 50],
        "top_k": [1, 2, 5, 50, 1000, vocab_size - 1, vocab_size + 7],
        "top_p": [1e-4, 0.3, 0.9, 0.999],
        "min_p": [0.001, 0.2, 1],
        "min_keep": [3, 70],
        "repetition_penalty": [0.5, 2],
        "penalize_prompt": [False],
        "frequency_penalty": [-0.5, 0.25],
        "presence_penalty": [-1, 2],
        "window_penalty": [0.5, 2],
        "penalty_window": [0, 1, 3, 9],
        "logit_bias": [{1: 4, vocab_size - 1: 2.5, 5: -np.inf}],
        "allowed_ranges": [[(1, 7), (vocab_size // 2, vocab_size)]],
        "min_new_tokens": [4, 9],
    }
    # Powers of two keep the penalties exact, so that float32 and float64 agree on every tie.
    chosen = {name: values[random.integers(len(values))] for name, values in options.items() if random.random() < 0.5}
    return dj.SamplingParams(seed=int(random.integers(2**63)), stop_token_ids=[2, 4], logprobs=True, **chosen)


@jax.jit
def choose(logits, tree, state, mask):
    choices = Choices(logits, tree, state, mask)
    logprobs = choices.logprobs(jnp.broadcast_to(jnp.arange(logits.shape[1]), tree.tokens.shape), choices.tokens)
    return choices.tokens, choices.probs, logprobs, choices.noise(0).gumbels(logits.shape[-1])


@pytest.mark.parametrize(
    ("vocab_size", "nodes", "dtype", "trials"),
    [(33, 7, "float32", 6), (1500, 5, "bfloat16", 8), (9000, 1, "float32", 8), (151936, 16, "bfloat16", 2)],
)
def test_every_node_matches_the_oracle(vocab_size, nodes, dtype, trials, implementation):
    if vocab_size > 10_000 and not on_gpu():
        pytest.skip("needs a GPU")
    for trial in range(trials):
        random, batch = np.random.default_rng([vocab_size, trial]), len(ROWS)
        params = [random_params(random, vocab_size) for _ in range(batch)]
        logits = np.array([[row(random, vocab_size) for _ in range(nodes)] for row in ROWS.values()], np.float32)
        logits = jnp.asarray(logits, jnp.bfloat16).astype(dtype)
        common = [1, 3, 6, 32, vocab_size - 1, *np.asarray(logits[0, 0], float).argsort()[-3:]]
        prompts = random.choice(common, (batch, 2)).tolist()
        outputs = [random.choice(common, random.integers(8)).tolist() for _ in range(batch)]
        drafts = random.choice(common, (batch, nodes))
        parents = np.maximum(np.arange(nodes) - random.integers(1, 3, (batch, nodes)), 0)
        allowed = (random.random(logits.shape) < random.choice([0.1, 1, 1], (batch, 1, 1))) | (
            logits == logits.max(-1, keepdims=True)
        )
        allowed = np.array(allowed)
        allowed[..., 3] = True

        state = SamplerState.create(
            prompts, params, vocab_size, outputs=outputs, max_context=300, implementation=implementation
        )
        results = jax.device_get(choose(logits, dj.Tree(drafts, parents), state, pack_bits(allowed)))
        logits = np.asarray(logits, np.float64)
        for row, name in enumerate(ROWS):
            paths = [outputs[row]]
            for node in range(nodes):
                if node:
                    paths.append([*paths[parents[row, node]], drafts[row, node]])
                inputs = logits[row, node], params[row], prompts[row], paths[node], allowed[row, node]
                check(*inputs, *(result[row, node] for result in results), place=(trial, name, node, params[row]))


def test_the_other_files_stand_in_for_the_search_keeps_the_same_tokens():
    random = np.random.default_rng(0)
    scores = np.array([[row(random, 300) for row in ROWS.values()] for _ in range(64)], np.float32)
    filters = SamplerState.create([[0]] * 64, [random_params(random, 300) for _ in scores], 300).settings.filters
    kept = (scores >= jax.jit(cuts)(scores, filters)[..., None] for cuts in (cuts_by_sorting, reference_cuts))
    np.testing.assert_array_equal(*kept)


def check(logits, params, prompt, output, allowed, token, probs, logprob, noise, place):
    scores = oracle.scores(logits, params, prompt, output, allowed)
    # A kept token whose probability underflows in float32 looks dropped.
    gaps = (scores - scores.max()) / (params.temperature or 1)
    surely, perhaps = oracle.kept(scores, params, -1e-5) & (gaps > -60), oracle.kept(scores, params, 1e-5)
    kept = probs > 0
    assert (surely <= kept).all() and (kept <= perhaps).all(), place
    masses = np.where(kept, np.exp(gaps), 0)
    np.testing.assert_allclose(probs, masses / masses.sum(), rtol=1e-3, atol=1e-20, err_msg=str(place))
    assert perhaps[token] and (gaps + noise)[token] > (gaps + noise)[surely].max() - 1e-4, place
    expected = oracle.logprobs(logits, params, prompt, output, allowed)[token]
    assert logprob == pytest.approx(expected, rel=1e-5, abs=1e-4), place
