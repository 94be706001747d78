"""Draft trees against a heap in float64, and their shape under bad input."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from dflash_jax.attention import PageTable
from dflash_jax.drafters import History
from dflash_jax.drafters.trees import WEIGHTS, grow_tree
from pallas_kernels.best_first import WINDOW, Weights, best_first_tree
from pallas_kernels.top_tokens import top_tokens
from tests.test_cuda_lowering import lower


def history_of(text, ends, budgets):
    table = PageTable(jnp.zeros((len(ends), 1), jnp.int32), jnp.array(ends))
    return History(jnp.array(text, jnp.int32), table, jnp.array(budgets), seeds=None)


def paths_of(tokens, parents):
    """Also checks that this is a tree, and that no two nodes have the same path."""
    paths = [()]
    assert parents[0] == 0
    for node in range(1, len(tokens)):
        assert 0 <= parents[node] < node
        paths.append((*paths[parents[node]], int(tokens[node])))
    assert len(set(paths)) == len(paths)
    return paths


def heap_paths(candidates, log_probs, text, nodes, weights):
    """Each path's cost, in the order of popping. The text must be short enough for a lane to hold one match."""
    heap, found = [(0.0, (), 0.0)], {}
    while len(found) < nodes:
        cost, path, surprise = heapq.heappop(heap)
        found[path], depth, whole = cost, len(path), [*text, *path]
        if depth == len(candidates):
            continue
        matches = [
            (length, end, text[end])
            for end in range(1, len(text))
            for length in range(1, min(end, 4) + 1)
            if text[end - length : end] == whole[-length:]
        ]
        own = dict(zip(candidates[depth].tolist(), log_probs[depth].tolist(), strict=True))
        if matches:
            own.setdefault(max(matches)[2], log_probs[depth, -1])
        scores = {}
        for token, log_prob in own.items():
            match = max((length for length, _, following in matches if following == token), default=0)
            scores[token] = log_prob + match * (weights.match + weights.match_by_depth * np.log(depth + 1))
            scores[token] += (match > 0) * weights.surprise * surprise + (path[-1:] == (token,)) * weights.repeat
        total = np.exp([*scores.values()]).sum() + 1 - np.exp([*own.values()]).sum()
        for token, score in scores.items():
            heapq.heappush(heap, (cost + max(np.log(total) - score, 0), (*path, token), min(-own[token], 4)))
    return found


@pytest.mark.parametrize("width", [5, 1024, 50021])
def test_top_tokens(width, implementation):
    rng, count = np.random.default_rng(width), min(width, 16)
    logits = rng.normal(size=(2, 3, width)).astype(np.float32)
    # Neighbours never share a bucket, so these are found exactly.
    logits[..., -count:] += 12
    tokens, log_probs = top_tokens(jnp.array(logits), None, 16, skip=1, implementation=implementation)
    expected = np.argsort(-logits[:, 1:])[..., :count]
    np.testing.assert_array_equal(tokens[..., :count], expected)
    exact = np.take_along_axis(log_softmax(logits[:, 1:].astype(float), axis=-1), expected, axis=-1)
    np.testing.assert_allclose(log_probs[..., :count], exact, atol=1e-4)
    assert (log_probs[..., count:] == -np.inf).all()


@pytest.mark.parametrize("padding", ["wrap", "edge"])
def test_padded_ids_count_once(padding, implementation):
    ids, logits = np.array([7, 90, 4, 31, 8]), np.array([0.0, 3, 1, 2, -1], np.float32)
    padded = [jnp.array(np.pad(each, (0, 3067), padding)) for each in (logits, ids)]
    tokens, log_probs = top_tokens(padded[0][None, None], padded[1], 8, implementation=implementation)
    assert tokens[0, 0, :5].tolist() == [90, 31, 4, 7, 8]
    np.testing.assert_allclose(log_probs[0, 0], [*np.sort(log_softmax(logits))[::-1], *[-np.inf] * 3], atol=1e-5)


@pytest.mark.parametrize(("nodes", "weights"), [(2, WEIGHTS), (40, Weights()), (256, WEIGHTS)])
def test_nodes_come_in_the_heaps_order(nodes, weights, implementation):
    rng, ends = np.random.default_rng(nodes), [0, 3, 20, 32]
    text, logits = rng.integers(0, 6, (4, 40)), 2.5 * rng.normal(size=(4, 7, 10))
    candidates = np.argsort(-logits)[..., :4]
    log_probs = np.take_along_axis(log_softmax(logits, axis=-1), candidates, axis=-1)
    arguments = map(jnp.array, (candidates, log_probs, text, ends, [99] * 4))
    tokens, parents = map(np.array, best_first_tree(*arguments, nodes, weights, implementation=implementation))
    for row, end in enumerate(ends):
        costs = heap_paths(candidates[row], log_probs[row], text[row, : end + 1].tolist(), nodes + 9, weights)
        assert tokens[row, 0] == text[row, end]
        # Fixed point may swap near-ties.
        ours = [costs[path] for path in paths_of(tokens[row], parents[row])]
        np.testing.assert_allclose(ours, [*costs.values()][:nodes], atol=5e-3)


def test_a_continuation_in_the_window_is_grafted(implementation):
    text = np.tile(np.arange(100, 900), (3, 1))
    for row, distance in enumerate([40, WINDOW, WINDOW + 9]):
        text[row, 696:701] = text[row, 696 - distance : 701 - distance]
    logits = jnp.zeros((3, 6, 1000)).at[..., 20:].set(-9.0)
    tree = grow_tree(logits, None, history_of(text, [700] * 3, [99] * 3), 32, implementation=implementation)
    paths = [paths_of(*each) for each in zip(np.array(tree.tokens), np.array(tree.parents), strict=True)]
    assert tuple(text[0, 661:667]) in paths[0]
    assert tuple(text[1, 701 - WINDOW : 707 - WINDOW]) in paths[1]
    assert (tree.tokens[2, 1:] < 20).all()


def test_the_budget_limits_depth(implementation):
    logits, budgets = 4 * np.random.default_rng(0).normal(size=(3, 8, 50)), [2, 3, 5]
    history = history_of(np.zeros((3, 4)), [0] * 3, budgets)
    tree = grow_tree(jnp.array(logits), None, history, 16, implementation=implementation)
    assert (tree.depths().max(axis=1) + 1).tolist() == budgets


@pytest.mark.parametrize("ids", [None, [3], [5, 2, 9, 2, 9, 1]])
def test_bad_input_still_gives_a_tree(ids, implementation):
    rng, width = np.random.default_rng(1), 37 if ids is None else len(ids)
    logits = rng.normal(size=(7, 3, width))
    logits[0], logits[1], logits[2, 1], logits[3, :, ::2], logits[4, :, 0] = np.nan, -np.inf, np.nan, np.nan, np.inf
    history = history_of(rng.integers(0, 3, (7, 9)), [0, 1, 8, 5, 2, 9, 0], [9, 9, 9, 9, 9, 1, 0])
    tree = grow_tree(jnp.array(logits), ids and jnp.array(ids), history, 70, implementation=implementation)
    for tokens, parents in zip(np.array(tree.tokens), np.array(tree.parents), strict=True):
        paths_of(tokens, parents)
    np.testing.assert_array_equal(tree.tokens[:, 0], history.anchor)
    assert ((tree.tokens >= 0) & (tree.tokens < 37)).all()


@pytest.mark.parametrize(("options", "message"), [({"nodes": 257}, "257"), ({"nodes": 4, "skip": 3}, "skip")])
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        grow_tree(jnp.zeros((1, 3, 9)), None, history_of([[1]], [0], [5]), **options)


@pytest.mark.parametrize(("width", "nodes", "mapped"), [(151936, 32, False), (3072, 256, True), (3, 2, False)])
def test_lowers_for_cuda(width, nodes, mapped):
    logits, ids = jax.ShapeDtypeStruct((2, 16, width), jnp.float32), jnp.arange(width) if mapped else None
    grow = functools.partial(grow_tree, nodes=nodes, skip=1)
    assert lower(grow, logits, ids, history_of(np.zeros((2, 99)), [0, 0], [1, 1])).count("xla.gpu.triton") == 3
