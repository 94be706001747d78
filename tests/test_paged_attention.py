import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax.attention import KVCache, PageTable, merge_attention, paged_attention
from pallas_kernels import write_pages
from pallas_kernels.backend import on_gpu, runs_mosaic
from tests.doubles import relative_error


def random_ancestors(rng, batch, nodes):
    found = np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1))
    for row, node in itertools.product(range(batch), range(1, nodes)):
        found[row, node] |= found[row, rng.integers(max(node - 4, 0), node)]
    return found


def dense(queries, keys, values, visible):
    """One sequence in float64."""
    keys, values = (np.repeat(x, queries.shape[1] // keys.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys, optimize=True) * queries.shape[-1] ** -0.5
    weights = np.exp(scores) * visible
    total = weights.sum(axis=-1)
    return np.einsum("hqk,khd->qhd", weights / total[..., None], values, optimize=True), np.log(total).T


def check(implementation, lengths, new, *, counts=None, group=2, dim=16, page_size=16, dtype="float32", **rule):
    """Compares with dense attention, on shuffled pages in which everything unused is NaN."""
    rng, batch, kv_heads, counts = np.random.default_rng(0), len(lengths), 2, counts or [new] * len(lengths)
    width = max(lengths) // page_size + 1
    table = rng.permutation(batch * width).reshape(batch, width)
    pools = np.full((2, 2, batch * width, kv_heads, page_size, dim), np.nan)
    queries = np.full((batch, new, kv_heads * group, dim), np.nan)
    pending = np.full((2, batch, new, kv_heads, dim), np.nan)
    expected, expected_lse = np.zeros(queries.shape), np.full(queries.shape[:-1], -np.inf)
    if rule.pop("tree", False):
        rule["ancestors"] = random_ancestors(rng, batch, new)

    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        kv = rng.normal(size=(2, length + count, kv_heads, dim)).astype(jnp.dtype(dtype)).astype(float)
        queries[row, :count] = (2 * rng.normal(size=(count, kv_heads * group, dim))).astype(jnp.dtype(dtype))
        pending[:, row, :count] = kv[:, length:]
        for position in range(length):
            pools[:, 1, table[row, position // page_size], :, position % page_size] = kv[:, position]
        among_new, depths = np.tri(count, dtype=bool) | (not rule.get("causal", True)), np.arange(count)
        if "ancestors" in rule:
            among_new = rule["ancestors"][row, :count, :count]
            depths = among_new.sum(axis=1) - 1
        distance = depths[:, None] - np.concatenate([np.arange(-length, 0), depths])
        visible = np.hstack([np.ones((count, length), bool), among_new]) & (abs(distance) < rule.get("window", np.inf))
        expected[row, :count], expected_lse[row, :count] = dense(queries[row, :count], *kv, visible)

    arrays = [jnp.asarray(x.astype(jnp.dtype(dtype))) for x in (queries, *pending, *pools)]
    table, lengths, counts = (jnp.asarray(np.array(x, np.int32)) for x in (table, lengths, counts))
    output, lse = paged_attention(
        *arrays, table, lengths, layer=1, counts=counts, implementation=implementation, **rule
    )
    assert (output.dtype, lse.dtype) == (dtype, "float32")
    for actual, wanted in zip(np.asarray(output, float), expected, strict=True):
        assert (
            relative_error(actual, wanted) < (3e-6 if dtype == "float32" else 6e-3)
            if wanted.any()
            else not actual.any()
        )
    np.testing.assert_allclose(lse, expected_lse, atol=2e-5)


@pytest.mark.parametrize(("new", "group"), [(1, 1), (1, 3), (1, 32), (5, 3), (5, 32), (16, 1), (16, 3), (16, 4)])
def test_lengths_around_a_page_edge(implementation, new, group):
    lengths = [max(total - new, 0) for total in (1, 127, 128, 129, 192)] + [128]
    check(implementation, lengths, new, group=group, page_size=128, dtype="bfloat16" if new == 16 else "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_head_sizes(implementation, dim, dtype):
    check(implementation, [300, 5], 16, dim=dim, group=4, page_size=128, dtype=dtype, tree=True)


@pytest.mark.parametrize("window", [None, 1, 7, 70])
@pytest.mark.parametrize("mask", [{"causal": True}, {"causal": False}, {"tree": True}], ids=str)
def test_masks_on_a_ragged_batch_with_empty_rows(implementation, mask, window):
    rule = mask | ({"window": window} if window else {})
    check(implementation, [0, 5, 150, 40, 0], 20, counts=[20, 3, 17, 0, 0], group=3, **rule)


@pytest.mark.parametrize("page_size", [1, 4, 48, 256])
def test_page_sizes(implementation, page_size):
    check(implementation, [200, 3], 2, page_size=page_size, dtype="bfloat16")


@pytest.mark.parametrize("rule", [{}, {"causal": False}, {"window": 50}, {"tree": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prefill_chunks(implementation, dtype, rule):
    check(implementation, [130, 0], 150, counts=[150, 97], group=3, page_size=64, dtype=dtype, **rule)


@pytest.mark.skipif(not on_gpu(), reason="too slow to interpret")
@pytest.mark.parametrize(("new", "dim"), [(450, 128), (900, 128), (900, 64), (450, 256)])
def test_the_widest_prefill_tiles(new, dim):
    check("triton", [333, 0], new, counts=[new, new - 77], group=8, dim=dim, page_size=128, dtype="bfloat16")


@pytest.mark.parametrize(("dim", "page_size"), [(64, 256), (128, 128)])
def test_the_hopper_prefill_kernel(monkeypatch, capfd, dim, page_size):
    if on_gpu() and not runs_mosaic():
        pytest.skip("needs a Hopper")
    monkeypatch.setattr(sys.modules["pallas_kernels.paged_attention"], "suits_mosaic", lambda *arrays: True)
    monkeypatch.setattr(sys.modules["pallas_kernels.paged_attention"], "SHORT_CONTEXT", 0)
    lengths, counts = [0, 400, 256, 77], [384, 200, 1, 0]
    check(None, lengths, 384, counts=counts, dim=dim, page_size=page_size, dtype="bfloat16")
    assert "RACE" not in capfd.readouterr().out  # The interpreter prints any that it finds.


@pytest.mark.skipif(not on_gpu(), reason="needs 9 GiB")
def test_pools_past_32_bit_offsets():
    """Each pool is just over 2**31 elements and 2**32 bytes."""
    pages = 2**31 // (2 * 8 * 128 * 128) + 2
    cache = KVCache.empty(layers=2, pages=pages, kv_heads=8, head_dim=128, dtype=jnp.bfloat16)
    kv = jnp.tile(jax.random.normal(jax.random.key(0), (2, 1, 1, 100, 8, 128), jnp.bfloat16), (1, 2, 2, 1, 1, 1))
    table, counts = PageTable(jnp.array([[0], [pages - 1]]), jnp.zeros(2, int)), jnp.full(2, 100)
    cache = jax.jit(KVCache.write, donate_argnums=0)(cache, table, *kv, counts)
    queries = kv[0, 0, :, :16]
    expected, _ = dense(*(np.asarray(x, float) for x in (queries[0], kv[0, 0, 0], kv[1, 0, 0])), True)
    for layer in (0, 1):
        output, _ = cache.attend(table.advance(counts), layer, queries)
        np.testing.assert_array_equal(output[0], output[1])
        assert relative_error(output[1], expected) < 6e-3

    chunk = jnp.tile(kv[0, 0, :, :64], (1, 16, 1, 1))
    whole_pages = PageTable(jnp.tile(table.pages, 17), jnp.full(2, 128))  # Wide enough for the Mosaic kernel.
    output, wanted = (cache.attend(whole_pages, 1, chunk, chunk, chunk, implementation=how)[0] for how in (None, "xla"))
    assert relative_error(output[1], wanted[0]) < 6e-3


def test_a_count_beyond_the_rows_reads_nothing_beyond_them(implementation):
    """The first sequence's block of keys reaches into the second's."""
    qkv = jax.random.normal(jax.random.key(0), (3, 2, 5, 1, 16)).at[:, 1].set(np.nan)
    cache, table = (
        KVCache.empty(layers=1, pages=2, kv_heads=1, head_dim=16, dtype="float32"),
        PageTable.consecutive([1, 1]),
    )
    exact, beyond = (
        cache.attend(table, 0, *qkv, counts=jnp.full(2, n), implementation=implementation) for n in (5, 64)
    )
    np.testing.assert_array_equal(beyond[0][0], exact[0][0])


def test_two_halves_merge_into_the_whole(implementation):
    keys, values, queries = jax.random.normal(jax.random.key(0), (3, 1, 1, 40, 2, 16))
    table = PageTable.consecutive([5])
    cache = KVCache.empty(layers=1, pages=5, kv_heads=2, head_dim=16, dtype="float32", page_size=8)
    cache = cache.write(table, keys, values, jnp.array([40]))
    parts = [
        cache.attend(PageTable(jnp.array([pages]), jnp.array([n])), 0, queries[0], implementation=implementation)
        for pages, n in [([0, 1, 0], 16), ([2, 3, 4], 24), ([0, 0, 0], 0)]
    ]
    output, lse = merge_attention(*map(jnp.stack, zip(*parts, strict=True)), implementation=implementation)
    expected, expected_lse = dense(*(np.asarray(x[0, 0], float) for x in (queries, keys, values)), True)
    assert relative_error(output[0], expected) < 3e-6
    np.testing.assert_allclose(lse[0], expected_lse, atol=1e-5)
    assert (parts[2][1] == -np.inf).all()


def test_merge_uses_natural_logs_and_skips_empty_parts(implementation):
    outputs = jnp.array([[0, np.nan, 3, np.nan], [1, 7, np.nan, np.nan]])[..., None]
    lses = jnp.array([[np.log(2), -np.inf, 900, -np.inf], [np.log(8), -900, -np.inf, -np.inf]])
    output, lse = merge_attention(outputs, lses, implementation=implementation)
    np.testing.assert_allclose(output[:, 0], [0.8, 7, 3, 0], rtol=1e-6)
    np.testing.assert_allclose(lse, [np.log(10), -900, 900, -np.inf], rtol=1e-6)


def test_a_write_touches_only_its_own_slots(implementation):
    """Rows past a count or the table's end must not clamp, shift or wrap onto other slots."""
    cache = KVCache.empty(layers=1, pages=4, kv_heads=1, head_dim=1, dtype="float32", page_size=3)
    table = PageTable(jnp.array([[2, 0], [1, 3], [-1, -1], [3, 3]], jnp.int16), jnp.array([5, 1, 0, -3]))
    rows = jnp.arange(1.0, 13).reshape(1, 4, 3, 1, 1)
    cache = cache.write(table, rows, -rows, jnp.array([3, 1, 3, 3]), implementation=implementation)
    assert cache.keys.reshape(4, 3).tolist() == [[0, 0, 1], [0, 4, 0], [0, 0, 0], [0, 0, 0]]
    assert (cache.values == -cache.keys).all()


@pytest.mark.parametrize(("layers", "dim", "dtype"), [(2, 24, "float32"), (19, 128, "bfloat16")])
def test_a_write_follows_its_order_across_pages(implementation, layers, dim, dtype):
    rng, pages, lengths, counts = np.random.default_rng(0), [[4, 1], [0, 2], [3, 5]], [2, 0, 5], [4, 0, 2]
    pools = rng.normal(size=(2, layers, 6, 3, 4, dim)).astype(jnp.dtype(dtype))
    rows, order = rng.normal(size=(2, layers, 3, 5, 3, dim)).astype(pools.dtype), rng.integers(5, size=(3, 5))
    table, options = PageTable(jnp.array(pages), jnp.array(lengths)), {"order": order, "implementation": implementation}
    cache = KVCache(*jnp.array(pools)).write(table, *rows, jnp.array(counts), **options)
    for sequence, count in enumerate(counts):
        for index in range(count):
            column, slot = divmod(lengths[sequence] + index, 4)
            pools[:, :, pages[sequence][column], :, slot] = rows[:, :, sequence, order[sequence, index]]
    np.testing.assert_array_equal(np.array([cache.keys, cache.values], float), pools.astype(float))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": np.ones(1, int)}, "counts must have shape"),
        ({"page_table": np.zeros((1, 1), int)}, "page_table must have shape"),
        ({"value_pages": np.zeros((1, 1, 1, 4, 16), "f")}, "value_pages must have shape"),
        ({"values": []}, "values for 0"),
        ({"keys": [np.zeros((2, 3, 1, 16), "e")]}, "share a dtype"),
        ({"order": np.zeros((2, 2), int)}, "order must have shape"),
    ],
)
def test_a_write_that_could_stray_is_refused(change, message):
    pool, rows, ones = np.zeros((1, 2, 1, 4, 16), "f"), [np.zeros((2, 3, 1, 16), "f")], np.ones(2, int)
    arguments = {"key_pages": pool, "value_pages": pool, "keys": rows, "values": rows}
    with pytest.raises(ValueError, match=message):
        write_pages(**arguments | {"page_table": ones[:, None], "lengths": ones, "counts": ones} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": np.zeros(2, int)}, "lengths must have shape"),
        ({"queries": np.zeros((1, 1, 3, 16), "f")}, "3 query heads"),
        ({"queries": np.zeros((1, 1, 2, 16), "e")}, "share a dtype"),
        ({"layer": 1}, "layer 1"),
        ({"window": 0}, "window"),
        ({"implementation": "cuda"}, "implementation"),
    ],
)
def test_bad_arguments_are_named(change, message):
    pool = np.zeros((1, 1, 2, 4, 16), "f")
    arguments = {"queries": np.zeros((1, 1, 2, 16), "f"), "keys": None, "values": None, "key_pages": pool}
    arguments |= {"value_pages": pool, "page_table": np.zeros((1, 1), int), "lengths": np.zeros(1, int)}
    with pytest.raises(ValueError, match=message):
        paged_attention(**arguments | change)


def test_a_short_sequences_table_names_no_page_of_another():
    assert PageTable.consecutive([3, 1, 2]).pages.tolist() == [[0, 1, 2], [3, 3, 3], [4, 5, 5]]
