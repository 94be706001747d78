"""Pools a draft's rows one by one, and keeps the state after each."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.compression.pool import Pool
from pallas_kernels.compression.stream import Operands, Stream, stacked

_CHANNELS, _WARPS = 256, 4
# A load cannot pass a store, so a program reads this many rows before it writes their states.
_ROWS_AT_ONCE = 8


def pool_prefixes(x: Operands, implementation: Implementation = None) -> tuple[Array, Array]:
    """The state after each row, which past a count stays the last, and the entries that close. Others are 0."""
    return backend.with_gradient_of(_reference, _triton)(x) if backend.uses_triton(implementation) else _reference(x)


def _start(stream: Stream) -> list[Pool]:
    return [stream.stored(half) for half in range(stream.halves)]


def _token(stream: Stream, row: Array) -> list[Pool]:
    return [stream.pooled(half, row, lax.rem(stream.offset + row, stream.ratio)) for half in range(stream.halves)]


def _step(stream: Stream, state: list[Pool], row: Array, token: list[Pool]) -> tuple[list[Pool], Array, Array]:
    """The next state, the entry so far, and whether this row closes it."""
    *ahead, own = (pool.merge(new) for pool, new in zip(state, token, strict=True))
    closes = (row < stream.count) & (lax.rem(stream.offset + row + 1, stream.ratio) == 0)
    return [*(pool.where(~closes) for pool in ahead), own.where(~closes, *ahead)], own.mean, closes


@jax.jit
def _reference(x: Operands) -> tuple[Array, Array]:
    def one(sequence: Array) -> tuple[Array, Array]:
        stream, chunks = Stream(x, sequence), jnp.arange(x.most_entries)

        def step(state: list[Pool], row: Array) -> tuple[list[Pool], tuple[Array, Array]]:
            state, entry, _ = _step(stream, state, row, _token(stream, row))
            return state, (stacked(state), entry)

        states, means = lax.scan(step, _start(stream), jnp.arange(x.rows.shape[1]))[1]
        entries = means.at[(chunks + 1) * stream.ratio - stream.offset - 1].get(mode="clip")
        return states, jnp.where(chunks[:, None] < stream.closed, entries, 0)

    return jax.vmap(one)(jnp.arange(len(x.rows)))


def _kernel(x: Operands, states_ref: Ref, entries_ref: Ref, *, channels: int) -> None:
    """One block of channels of one sequence."""
    stream, new = Stream(x, pl.program_id(1), (pl.program_id(0), channels)), x.rows.shape[1]
    together = min(new, _ROWS_AT_ONCE)

    def turn(index: Array, state: list[Pool]) -> list[Pool]:
        rows = [index * together + each for each in range(together)]
        for row, token in [(row, _token(stream, row)) for row in rows]:
            state, entry, closes = _step(stream, state, row, token)
            stream.store_state(states_ref, row, state, row < new)
            stream.store(entries_ref, (lax.div(stream.offset + row, stream.ratio),), entry, closes)
        return state

    def clear(chunk: Array, _: None) -> None:
        stream.store(entries_ref, (chunk,), jnp.zeros(channels, jnp.float32))

    lax.fori_loop(0, pl.cdiv(new, together), turn, _start(stream))
    lax.fori_loop(stream.closed, x.most_entries, clear, None)


@jax.jit
def _triton(x: Operands) -> tuple[Array, Array]:
    batch, new, _, _, dim = x.rows.shape
    channels = backend.block_size(dim, _CHANNELS)
    kernel, grid = functools.partial(_kernel, channels=channels), (pl.cdiv(dim, channels), batch)
    return backend.launch(kernel, x.outputs(new), name="pool_prefixes", grid=grid, warps=_WARPS)(x)
