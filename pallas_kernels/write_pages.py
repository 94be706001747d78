"""Appends every layer's new keys and values to their sequences' pages, in one launch."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.checks import within

# A load cannot pass a store, so a program reads this many layers before it writes them.
_LAYERS_AT_ONCE = 18


class _Places(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    page_table: Any
    lengths: Any
    counts: Any
    order: Any


def write_pages(
    key_pages: Float[Array, "layers pages kv_heads page_size dim"],
    value_pages: Float[Array, "layers pages kv_heads page_size dim"],
    keys: Sequence[Float[Array, "batch new kv_heads dim"]],
    values: Sequence[Float[Array, "batch new kv_heads dim"]],
    page_table: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
    *,
    order: Int32[Array, "batch new"] | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """The pools with row `order[b, i]` (default: i) of each layer at position `lengths[b] + i`, for i below the count.

    A row is dropped if it lies outside the table, or its page is not in the pool.
    """
    checks.paging(key_pages, value_pages, page_table, lengths, counts, batch := lengths.size)
    layers, _, kv_heads, _, dim = key_pages.shape
    if not len(keys) == len(values) == layers:
        raise ValueError(
            f"the pool has {layers} layers, but there are keys for {len(keys)} and values for {len(values)}"
        )
    shape = batch, (new := keys[0].shape[1]), kv_heads, dim
    for layer_keys, layer_values in zip(keys, values, strict=True):
        checks.shapes(keys=(layer_keys, shape), values=(layer_values, shape), order=(order, (batch, new)))
    checks.one_dtype(key_pages, value_pages, *keys, *values)
    write = _triton if backend.uses_triton(implementation) else _reference
    if batch and new:
        places = jax.tree.map(jnp.int32, _Places(page_table, lengths, counts, order))
        key_pages, value_pages = write((key_pages, value_pages), [list(keys), list(values)], places)
    return key_pages, value_pages


@jax.jit
def _reference(pools: tuple[Array, Array], rows: list[list[Array]], x: _Places) -> list[Array]:
    (layers, pages, kv_heads, page_size, dim), index = pools[0].shape, jnp.arange(rows[0][0].shape[1])
    column, slot = jnp.divmod(x.lengths[:, None] + index, page_size)
    page = jnp.take_along_axis(x.page_table, column, axis=1, mode="clip")
    kept = (index < x.counts[:, None]) & within(column, x.page_table.shape[1]) & within(page, pages)

    # Flat rows, because XLA would transpose the whole pool to scatter along inner axes.
    page = jnp.arange(layers)[:, None, None] * pages + page
    flat = (page[..., None] * kv_heads + jnp.arange(kv_heads)) * page_size + slot[..., None]
    flat = jnp.where(kept[..., None], flat, pools[0].size // dim)

    def put(pool: Array, update: Array) -> Array:
        if x.order is not None:
            update = jnp.take_along_axis(update, jnp.maximum(x.order, 0)[None, ..., None, None], axis=2, mode="clip")
        return pool.reshape(-1, dim).at[flat].set(update, mode="drop").reshape(pool.shape)

    return [put(pool, jnp.stack(each)) for pool, each in zip(pools, rows, strict=True)]


def _kernel(_: Any, rows: list[list[Ref]], x: _Places, *pools: Ref) -> None:
    """One KV head of one row, in every layer."""
    (layers, pages, _, page_size, dim), width = pools[0].shape, x.page_table.shape[1]
    index, sequence, kv_head = map(pl.program_id, range(3))
    position = x.lengths[sequence] + index
    column, slot = lax.div(position, page_size), lax.rem(position, page_size)
    page = x.page_table[sequence, jnp.clip(column, 0, width - 1)]
    source = index if x.order is None else jnp.clip(x.order[sequence, index], 0, pl.num_programs(0) - 1)
    channels, present = backend.block(0, pl.next_power_of_2(dim), dim)

    @pl.when((index < x.counts[sequence]) & within(position, width * page_size) & within(page, pages))
    def copy() -> None:
        for some in itertools.batched(itertools.product(range(layers), range(2)), 2 * _LAYERS_AT_ONCE):
            read = [backend.load(rows[i][layer].at[sequence, source, kv_head, channels], present) for layer, i in some]
            for (layer, i), row in zip(some, read, strict=True):
                backend.store(pools[i].at[jnp.int32(layer), page, kv_head, slot, channels], row, mask=present)


@jax.jit
def _triton(pools: tuple[Array, Array], rows: list[list[Array]], x: _Places) -> list[Array]:
    batch, new, kv_heads, _ = rows[0][0].shape
    outputs = [jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools]
    launch = backend.launch(_kernel, outputs, name="write_pages", grid=(new, batch, kv_heads), warps=1, in_place=2)
    return launch(pools, rows, x)
