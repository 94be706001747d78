"""The host's pool against the device's, which `test_paged_attention` holds to dense attention."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax.attention import HostKVCache, KVCache, PageTable
from pallas_kernels.backend import on_gpu, runs_mosaic
from pallas_kernels.fetch_pages import fetch_pages
from tests.doubles import relative_error
from tests.test_paged_attention import random_ancestors


def pools(lengths, new, *, block, page_size=4, dim=16, group=2, dtype="float32"):
    """The same text in both pools, on shuffled pages in which everything unused is NaN; then new rows."""
    rng, batch, width = np.random.default_rng(0), len(lengths), (max(lengths) + new) // page_size + 1
    sizes = {"layers": 2, "pages": batch * width, "kv_heads": 2, "head_dim": dim, "page_size": page_size}
    table = PageTable(jnp.array(rng.permutation(batch * width).reshape(batch, width)), jnp.zeros(batch, int))

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape).astype(jnp.dtype(dtype)))

    def filled(cache):
        spoilt = jax.tree.map(lambda x: jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding), cache)
        return spoilt.write(table, *text, jnp.array(lengths))

    text = normal(2, 2, batch, max(lengths), 2, dim)
    caches = filled(KVCache.empty(**sizes, dtype=dtype)), filled(HostKVCache.empty(**sizes, dtype=dtype, block=block))
    return (
        *caches,
        table.advance(jnp.array(lengths)),
        (normal(batch, new, 2 * group, dim), *normal(2, batch, new, 2, dim)),
    )


def assert_close(actual, expected):
    limit = 3e-6 if actual[0].dtype == "float32" else 6e-3
    assert relative_error(actual[0], np.asarray(expected[0], float)) < limit
    np.testing.assert_allclose(actual[1], expected[1], atol=2e-5)


# A mask among the new rows meets only the first block, and a window is fetched whole.
@pytest.mark.parametrize(
    ("block", "rule"),
    [(1, {}), (12, {}), (1000, {}), (1, {"tree": True}), (12, {"causal": False})]
    + [(block, {"window": window}) for block in (1, 12, 1000) for window in (6, 500)],
    ids=str,
)
def test_any_mask_on_a_ragged_batch(implementation, block, rule):
    resident, host, table, qkv = pools([35, 0, 24, 9], 5, block=block)
    rule = {"ancestors": random_ancestors(np.random.default_rng(0), 4, 5)} if "tree" in rule else rule
    options = {"counts": jnp.array([5, 3, 1, 0]), **rule}
    assert_close(
        host.attend(table, 1, *qkv, implementation=implementation, **options),
        resident.attend(table, 1, *qkv, **options),
    )


@pytest.mark.parametrize("window", [None, 6])
def test_a_few_rows_read_the_host_directly(window):
    resident, host, table, qkv = pools([135, 0, 24], 5, block=16, page_size=16, dtype="bfloat16")
    actual = host.attend(table, 1, *qkv, window=window, implementation="triton")
    assert_close(actual, resident.attend(table, 1, *qkv, window=window))


def test_nine_pages_through_a_small_ring_repeat_with_no_waits():
    resident, host, table, (queries, *_) = pools([8 * 128 + 5], 16, block=128, page_size=128, dim=64)
    assert host.keys[0].sharding.memory_kind == ("pinned_host" if on_gpu() else "device")
    results = [host.attend(table, turn % 2, queries) for turn in range(100)]
    for turn, result in enumerate(results):
        assert_close(result, resident.attend(table, turn % 2, queries))


def check_writing(lengths, counts, **sizes):
    resident, host, table, qkv = pools(lengths, max(counts), **sizes)
    counts, before = jnp.array(counts), np.array(host.keys[1])
    *result, written = jax.jit(HostKVCache.attend_and_write, static_argnums=2)(host, table, 1, *qkv, counts=counts)
    assert_close(result, resident.attend(table, 1, *qkv, counts=counts, implementation="xla"))
    np.testing.assert_array_equal(np.asarray(host.keys[1], float), before.astype(float))  # It was not donated.
    resident = resident.write(table, *(jnp.stack([rows, rows]) for rows in qkv[1:]), counts)
    later = table.advance(counts), 1, qkv[0][:, :2]
    assert_close(written.attend(*later), resident.attend(*later))


def test_attending_can_write_the_layer_too():
    check_writing([35, 0, 24], [10, 7, 0], block=8)


@pytest.mark.parametrize(("dim", "page_size", "block"), [(64, 256, 256), (128, 128, 128), (128, 128, 384)])
def test_the_hopper_kernel_moves_blocks_while_it_attends(monkeypatch, capfd, dim, page_size, block):
    if on_gpu() and not runs_mosaic():
        pytest.skip("needs a Hopper")
    if not on_gpu() and block != 256:
        pytest.skip("too slow to interpret")
    monkeypatch.setattr(sys.modules["pallas_kernels.offloaded_attention"], "suits_mosaic", lambda *arrays: True)
    lengths, counts = ([0, 1100, 512, 77, 300], [384, 200, 384, 384, 0]) if on_gpu() else ([600, 0], [100, 128])
    sizes = {"block": block, "page_size": page_size, "dim": dim, "group": 5 if on_gpu() else 1}
    check_writing(lengths, counts, dtype="bfloat16", **sizes)
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(("page_size", "dim"), [(4, 1), (100, 16), (128, 64)])
def test_fetched_pages_are_exact(implementation, page_size, dim):
    keys, values = jax.random.normal(jax.random.key(0), (2, 1, 6, 2, page_size, dim))
    ids, lengths = jnp.array([[5, 0], [2, 2]]), jnp.array([2 * page_size, page_size])
    for pool, fetched in zip(
        (keys, values), fetch_pages(keys, values, ids, lengths, implementation=implementation), strict=True
    ):
        np.testing.assert_array_equal(fetched[:, :3], pool[:, np.array([5, 0, 2])])


def test_bad_arguments_are_named():
    _, host, table, qkv = pools([9], 3, block=4)
    attend = functools.partial(host.attend_and_write, table)
    for call, message in [
        (lambda: attend(2, *qkv), "layer"),
        (lambda: attend(0, *qkv, ancestors=np.ones((1, 3, 3), bool)), "ancestors"),
        (lambda: attend(0, qkv[0], qkv[1][:, :2], qkv[2]), "keys must have shape"),
        (lambda: host.write(table, qkv[1:2], qkv[2:], table.lengths), "2 layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
