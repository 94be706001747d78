"""Copies chosen rows of every layer to their places in a pool, in one launch."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref

_CHANNELS = 512
# A load cannot pass a store, so a program reads this many layers before it writes them.
_LAYERS_AT_ONCE = 16


def write_rows(
    pool: Float[Array, "layers *places dim"],
    rows: Sequence[Float[Array, "batch new dim"]],
    sources: Int32[Array, "batch count"],
    places: Int32[Array, "batch count"],
    *,
    implementation: Implementation = None,
) -> Float[Array, "layers *places dim"]:
    """The pool with row `sources[b, i]` of each layer at `places[b, i]`, a flat index that no other row has.

    A place outside the pool drops its row. A source outside the rows writes NaN.
    """
    if len(rows) != len(pool):
        raise ValueError(f"the pool has {len(pool)} layers, but there are rows for {len(rows)}")
    for each in rows:
        checks.shapes(rows=(each, (len(sources), rows[0].shape[1], pool.shape[-1])), places=(places, sources.shape))
    write = backend.with_gradient_of(_reference, _triton) if backend.uses_triton(implementation) else _reference
    if not (pool.size and sources.size):
        return pool
    flat = pool.reshape(len(pool), -1, pool.shape[-1])
    return write(flat, list(rows), jnp.int32(sources), jnp.int32(places)).reshape(pool.shape)


@jax.jit
def _reference(pool: Array, rows: list[Array], sources: Array, places: Array) -> Array:
    layers, size, dim = pool.shape
    chosen = jnp.stack([jnp.take_along_axis(each, sources[..., None], axis=1, mode="clip") for each in rows])
    chosen = jnp.where(checks.within(sources, rows[0].shape[1])[..., None], chosen, jnp.nan).astype(pool.dtype)
    # Flat rows, because XLA would transpose the whole pool to scatter along an inner axis.
    flat = jnp.where(checks.within(places, size), jnp.arange(layers)[:, None, None] * size + places, layers * size)
    return pool.reshape(-1, dim).at[flat].set(chosen, mode="drop").reshape(pool.shape)


def _kernel(_: Ref, rows: list[Ref], sources_ref: Ref, places_ref: Ref, pool: Ref) -> None:
    """One block of channels of one row, in every layer."""
    (_, size, dim), (index, sequence, block) = pool.shape, map(pl.program_id, range(3))
    source, place = sources_ref[sequence, index], places_ref[sequence, index]
    channels, present = backend.block(block, backend.block_size(dim, _CHANNELS), dim)
    readable = present & checks.within(source, rows[0].shape[1])

    @pl.when(checks.within(place, size))
    def copy() -> None:
        for layers in itertools.batched(range(len(rows)), _LAYERS_AT_ONCE):
            read = [backend.load(rows[layer].at[sequence, source, channels], readable, jnp.nan) for layer in layers]
            for layer, row in zip(layers, read, strict=True):
                backend.store(pool.at[jnp.int32(layer), place, channels], row.astype(pool.dtype), mask=present)


@jax.jit
def _triton(pool: Array, rows: list[Array], sources: Array, places: Array) -> Array:
    grid = *sources.shape[::-1], pl.cdiv(pool.shape[-1], _CHANNELS)
    output = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    return backend.launch(_kernel, output, name="write_rows", grid=grid, warps=4, in_place=1)(
        pool, rows, sources, places
    )
