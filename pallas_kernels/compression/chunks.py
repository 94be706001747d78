"""Pools any number of rows, every chunk at once."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.compression.pool import Pool
from pallas_kernels.compression.stream import Operands, Stream, stacked

_TILE_ROWS, _TILE_SIZE, _WARPS = 128, 4096, 4


def pool_chunks(x: Operands, implementation: Implementation = None) -> tuple[Array, Array]:
    """The state after all of each sequence's rows, as its only prefix, and the entries that close. Others are 0."""
    return backend.with_gradient_of(_reference, _triton)(x) if backend.uses_triton(implementation) else _reference(x)


def _tile_rows(ratio: int) -> int:
    return min(pl.next_power_of_2(ratio), _TILE_ROWS)


def _half(stream: Stream, half: int, chunk: Array) -> Pool:
    """All that a half has of a chunk, where chunk 0 is that of the first new row."""
    size = _tile_rows(stream.ratio)

    def absorb(tile: Array | int, pool: Pool) -> Pool:
        offsets = tile * size + jnp.arange(size)
        return pool.merge(stream.pooled(half, chunk * stream.ratio - stream.offset + offsets, offsets))

    stored, tiles = stream.stored(half, chunk == 0), pl.cdiv(stream.ratio, size)
    return absorb(0, stored) if tiles == 1 else lax.fori_loop(0, tiles, absorb, stored)


def _entry(stream: Stream, chunk: Array) -> Pool:
    own = _half(stream, stream.halves - 1, chunk)
    return own if stream.halves == 1 else own.merge(_half(stream, 0, chunk - 1))


def _state(stream: Stream, open_entry: Pool) -> list[Pool]:
    return [open_entry] if stream.halves == 1 else [_half(stream, 0, stream.closed), open_entry]


@jax.jit
def _reference(x: Operands) -> tuple[Array, Array]:
    def one(sequence: Array) -> tuple[Array, Array]:
        stream, chunks = Stream(x, sequence), jnp.arange(x.most_entries)
        entries = jax.vmap(functools.partial(_entry, stream))(chunks).mean
        state = stacked(_state(stream, _entry(stream, stream.closed)))
        return state[None], jnp.where(chunks[:, None] < stream.closed, entries, 0)

    return jax.vmap(one)(jnp.arange(len(x.rows)))


def _kernel(x: Operands, states_ref: Ref, entries_ref: Ref, *, channels: int) -> None:
    """One block of channels of one chunk."""
    block, chunk, sequence = map(pl.program_id, range(3))
    stream = Stream(x, sequence, (block, channels))
    entry = _entry(stream, chunk)
    stream.store(entries_ref, (chunk,), jnp.where(chunk < stream.closed, entry.mean, 0.0), chunk < x.most_entries)
    pl.when(chunk == stream.closed)(lambda: stream.store_state(states_ref, 0, _state(stream, entry)))


@jax.jit
def _triton(x: Operands) -> tuple[Array, Array]:
    ratio, _, dim = x.bias.shape
    channels = backend.block_size(dim, _TILE_SIZE // _tile_rows(ratio))
    grid = pl.cdiv(dim, channels), x.most_entries + 1, len(x.rows)
    kernel = functools.partial(_kernel, channels=channels)
    return backend.launch(kernel, x.outputs(1), name="pool_chunks", grid=grid, warps=_WARPS)(x)
