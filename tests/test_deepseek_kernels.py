"""DeepSeek-V4's ops against float64, on pools that hold NaN wherever nothing is committed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    PagedEntries,
    Window,
    backend,
    choose_entries,
    indexer,
    latent_attention,
    mix_experts,
    sinkhorn,
)
from pallas_kernels.top_indices import ranks_of, top_indices
from tests.doubles import relative_error

gpu_only = pytest.mark.skipif(not backend.on_gpu(), reason="too large to interpret")
TOLERANCES = {"float32": 1e-5, "bfloat16": 8e-3}


def rounded(rng, dtype, *shape):
    return np.float64(rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)))


def paged(texts, lengths, new, ratio, per_page, dtype):
    """`texts` holds each sequence's entries, those that its new rows close included."""
    width, dim = max(map(len, texts)) // per_page + 2, texts[0].shape[1]
    table = np.random.default_rng(0).permutation(len(texts) * width).reshape(-1, width)
    pages, closed = (
        np.full((2, table.size, per_page, dim), np.nan),
        np.full((len(texts), -(-new // ratio), dim), np.nan),
    )
    for row, (text, committed) in enumerate(zip(texts, lengths // ratio, strict=True)):
        numbers = np.arange(committed)
        pages[1, table[row, numbers // per_page], numbers % per_page] = text[:committed]
        closed[row, : len(text) - committed] = text[committed:]
    visible = (lengths[:, None] + np.arange(new) + 1) // ratio
    rest = jnp.array([1]), jnp.array(table), jnp.array(lengths // ratio)
    return PagedEntries(jnp.array(pages, dtype), *rest, jnp.array(closed, dtype), jnp.array(visible))


@pytest.mark.parametrize(
    "dtype, heads, dim, size, new, ratio, top, lengths",
    [
        ("float32", 3, 40, 20, 25, None, None, [0, 7, 61, 30]),
        ("float32", 20, 300, 8, 3, 3, None, [0, 700, 2]),
        ("bfloat16", 4, 32, 128, 9, 4, 70, [126, 1001, 0]),
        pytest.param("bfloat16", 64, 512, 128, 8, 128, None, [2**20 - 4], marks=gpu_only),
        pytest.param("bfloat16", 64, 512, 128, 8, 4, 512, [100_001], marks=gpu_only),
        pytest.param("bfloat16", 128, 512, 128, 200, 4, 64, [0, 3000, 127], marks=gpu_only),
        pytest.param("float32", 64, 512, 128, 8, 4, 512, [5001], marks=gpu_only),
    ],
)
def test_latent_attention(dtype, heads, dim, size, new, ratio, top, lengths, implementation):
    rng, batch, lengths = np.random.default_rng(0), len(lengths), np.array(lengths)
    counts, slots = np.array([new, new - 1, 1, 0][:batch]), np.arange(batch)[::-1] + 1
    queries, sinks = rounded(rng, dtype, batch, new, heads, dim) * 2, rng.standard_normal(heads) * 3
    old, keys = rounded(rng, dtype, batch, size, dim), rounded(rng, dtype, batch, new, dim)
    ring, texts = np.full((2, batch + 1, size, dim), np.nan), []
    for row, length in enumerate(lengths):
        back = np.arange(1, min(length, size) + 1)
        ring[1, slots[row], (length - back) % size], keys[row, counts[row] :] = old[row, -back], np.nan
        texts.append(rounded(rng, dtype, (length + counts[row]) // ratio if ratio else 0, dim))

    expected, lses = np.zeros(queries.shape), np.full(queries.shape[:3], -np.inf)
    chosen = np.full((batch, new, top), -1) if top else None
    for row, query in np.argwhere(np.arange(new) < counts[:, None]):
        entries = texts[row][: (lengths[row] + query + 1) // (ratio or 1)]
        if top:
            picked = rng.permutation(len(entries))[:top]
            picked[: ratio // 2] = np.where(len(entries) - 1 in picked, picked[: ratio // 2], len(entries) - 1)
            entries, chosen[row, query, : len(picked)] = entries[picked], picked
        tokens = np.concatenate([old[row, size - min(lengths[row], size) :], keys[row, : query + 1]])[-size:]
        seen = np.concatenate([tokens, entries])
        scores = queries[row, query] @ seen.T / dim**0.5
        lses[row, query] = np.logaddexp(np.logaddexp.reduce(scores, axis=1), sinks)
        expected[row, query] = np.exp(scores - lses[row, query, :, None]) @ seen

    window = Window(jnp.array(ring, dtype), jnp.array([1]), jnp.array(slots), jnp.array(lengths))
    entries = paged(texts, lengths, new, ratio, max(128 // ratio, 1), dtype) if ratio else None
    inputs = jnp.array(queries, dtype), jnp.array(keys, dtype), jnp.array(counts), jnp.array(sinks), window, entries
    output, lse = latent_attention(
        *inputs, None if chosen is None else jnp.array(chosen), implementation=implementation
    )
    assert relative_error(output, expected) < TOLERANCES[dtype]
    np.testing.assert_allclose(lse, lses, atol=1e-4)


@pytest.mark.parametrize(
    "dtype, heads, dim, new, top, lengths",
    [
        ("float32", 3, 12, 5, 7, [0, 26, 700]),
        ("bfloat16", 2, 16, 7, 20, [17_000, 75]),
        pytest.param("bfloat16", 64, 128, 8, 512, [2**20 - 200], marks=gpu_only),
        pytest.param("bfloat16", 64, 128, 70, 1024, [0, 4090, 30_000], marks=gpu_only),
    ],
)
def test_the_indexer_is_exact_and_gives_ties_to_the_earlier_entry(
    dtype, heads, dim, new, top, lengths, implementation, monkeypatch
):
    """Small integers make every score exact, and many equal."""
    monkeypatch.setattr(indexer, "_MOST_SCORES", 30_000 if heads == 2 else indexer._MOST_SCORES)
    rng, lengths = np.random.default_rng(1), np.array(lengths)
    queries = np.float32(rng.integers(-2, 3, (len(lengths), new, heads, dim)))
    weights = np.float32(rng.integers(-2, 2, queries.shape[:3]))
    texts = [np.float32(rng.integers(-1, 2, ((length + new) // 4, dim))) for length in lengths]
    entries = paged(texts, lengths, new, 4, 32, dtype)
    chosen = choose_entries(jnp.array(queries, dtype), jnp.array(weights), entries, top, implementation=implementation)
    for row, query in np.ndindex(len(lengths), new):
        scores = np.maximum(texts[row][: (lengths[row] + query + 1) // 4] @ queries[row, query].T, 0)
        best = sorted(np.argsort(-(scores @ weights[row, query]), kind="stable")[:top])
        assert chosen[row, query].tolist() == best + [-1] * (top - len(best))


@pytest.mark.parametrize("width, count", [(100, 100), (5000, 33), (70_000, 512)])
def test_selection_from_rows_that_defeat_a_heuristic(width, count):
    rising, extremes = np.arange(width, dtype=np.float32), [-np.inf, np.inf, -0.0, 0.0, -1e-30, 3e38]
    rows = np.array([rising, -rising, rising * 0, rising % 64, np.resize(extremes, width), rising * 0 - np.inf], "f")
    sizes = width - np.arange(len(rows)) * (width > count)
    chosen = top_indices(ranks_of(jnp.array(rows)), jnp.array(sizes), count)
    for row, size, found in zip(rows, sizes, chosen.tolist(), strict=True):
        assert found == sorted(np.argsort(-row[:size], kind="stable")[:count])


@pytest.mark.parametrize(
    "dtype, rows, experts, hidden, width",
    [
        ("float32", 1, 9, 40, 24),
        ("float32", 70, 5, 40, 24),
        ("bfloat16", 30, 9, 64, 80),
        pytest.param("bfloat16", 700, 20, 1024, 512, marks=gpu_only),
    ],
)
def test_experts_that_nobody_chose_are_never_read(dtype, rows, experts, hidden, width, implementation):
    rng = np.random.default_rng(2)
    inputs, weights = rounded(rng, dtype, rows, hidden), rng.random((rows, 3))
    gate_up, down = rounded(rng, dtype, experts, 2 * width, hidden) / 8, rounded(rng, dtype, experts, hidden, width)
    chosen = rng.integers(-1, experts - 1, (rows, 3))
    chosen[:, 0], gate_up[-1], down[-1] = 2, np.nan, np.nan
    expected = np.zeros((rows, hidden))
    for row, choice in np.argwhere(chosen >= 0):
        gate, up = np.split(gate_up[chosen[row, choice]] @ inputs[row], 2)
        inner = np.minimum(gate, 1) / (1 + np.exp(-np.minimum(gate, 1))) * np.clip(up, -1, 1)
        expected[row] += weights[row, choice] * (down[chosen[row, choice]] @ inner)
    arrays = *(jnp.array(each, dtype) for each in (inputs, gate_up, down)), jnp.array(chosen), jnp.array(weights)
    assert relative_error(mix_experts(*arrays, limit=1, implementation=implementation), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("size", [3, 4])
def test_sinkhorn(size, implementation):
    scores = np.random.default_rng(3).standard_normal((5, size, size)) * 4
    expected = np.float64(jax.nn.softmax(scores)) + 1e-3
    for axis in [1, *[2, 1] * 5]:
        expected /= expected.sum(axis=axis, keepdims=True) + 1e-3
    assert relative_error(sinkhorn(jnp.array(scores), 6, 1e-3, implementation=implementation), expected) < 1e-5
