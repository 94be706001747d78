"""A short causal convolution over a block's rows, whose weights change from row to row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref

_ROWS, _GROUPS = 32, 4


class _Operands(NamedTuple):
    """Arrays outside a kernel, references inside it."""

    x: Any  # [all rows, groups, channels]
    base: Any  # [sides, size, groups, channels]
    changes: Any  # [all rows, sides, size, groups]


def convolve(
    x: Float[Array, "batch rows hidden"],
    base: Float[Array, "sides size hidden"],
    changes: Float[Array, "batch rows sides size groups"],
    side: int,
    *,
    implementation: Implementation = None,
) -> Float[Array, "batch rows hidden"]:
    """Row r becomes the sum over j of `(base[side, j] + changes[r, side, j]) * x[r - j]`, in float32.

    Each change applies to a group of neighbouring channels. Rows before the first count as 0.
    """
    (batch, rows, hidden), (sides, size, groups) = x.shape, changes.shape[-3:]
    checks.shapes(base=(base, (sides, size, hidden)), changes=(changes, (batch, rows, sides, size, groups)))
    if hidden % groups:
        raise ValueError(f"{hidden} channels do not divide into {groups} groups")
    if not backend.uses_triton(implementation):
        return _reference(x, base[side], changes[:, :, side])
    flat = x.reshape(batch * rows, groups, -1), base.reshape(sides, size, groups, -1), lax.collapse(changes, 0, 2)
    return _triton(_Operands(*flat), side, rows).reshape(x.shape)


def _reference(x: Array, base: Array, changes: Array) -> Array:
    (size, hidden), rows = base.shape, x.shape[1]
    weights = base.astype(jnp.float32) + changes.repeat(hidden // changes.shape[-1], axis=-1)
    padded = jnp.pad(x, ((0, 0), (size, 0), (0, 0)))
    terms = [weights[:, :, back] * padded[:, size - back :][:, :rows] for back in range(size)]
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _indices(span: Any) -> Array:
    return span.start + jnp.arange(span.size)


class _Tile:
    """A program's rows and groups. A read can be moved by some rows, and gives 0 beyond the row's own block."""

    def __init__(self, operands: _Operands, side: int, rows: int) -> None:
        (count, groups, channels), self.operands, self.length = operands.x.shape, operands, rows
        self.side = jnp.int32(side)
        self.rows, self.has_row = backend.block(pl.program_id(1), _ROWS, count)
        self.groups, self.has_group = backend.block(pl.program_id(0), _GROUPS, groups)
        self.channels, has_channel = backend.block(0, pl.next_power_of_2(channels), channels)
        self.has_column = self.has_group[:, None] & has_channel[None, :]

    def read(self, ref: Ref, moved: int = 0) -> Array:
        rows, has_row = self._moved(moved)
        place = rows[:, None, None], _indices(self.groups)[None, :, None], _indices(self.channels)[None, None, :]
        return backend.load(ref.at[place], has_row[:, None, None] & self.has_column[None]).astype(jnp.float32)

    def weights(self, back: int, moved: int = 0) -> Array:
        (rows, has_row), (_, base, changes), which = self._moved(moved), self.operands, (self.side, jnp.int32(back))
        place = rows[:, None], *which, _indices(self.groups)[None, :]
        changes = backend.load(changes.at[place], has_row[:, None] & self.has_group[None, :])
        base = backend.load(base.at[*which, self.groups, self.channels], self.has_column)
        return base.astype(jnp.float32)[None] + changes.astype(jnp.float32)[:, :, None]

    def write(self, ref: Ref, terms: list[Array]) -> None:
        total, present = functools.reduce(jnp.add, terms), self.has_row[:, None, None] & self.has_column[None]
        backend.store(ref.at[self.rows, self.groups, self.channels], total.astype(ref.dtype), mask=present)

    def _moved(self, moved: int) -> tuple[Array, Array]:
        rows = _indices(self.rows)
        place = lax.rem(rows, self.length) + moved
        return rows + moved, self.has_row & (place >= 0) & (place < self.length)


def _kernel(operands: _Operands, output_ref: Ref, *, side: int, rows: int) -> None:
    tile, size = _Tile(operands, side, rows), operands.base.shape[1]
    tile.write(output_ref, [tile.weights(back) * tile.read(operands.x, -back) for back in range(size)])


def _gradient_kernel(operands: _Operands, cotangent_ref: Ref, *refs: Ref, side: int, rows: int) -> None:
    """Each block of rows has its own sum for `base`."""
    tile, size, (x_ref, base_ref, changes_ref) = _Tile(operands, side, rows), operands.base.shape[1], refs
    slopes = [tile.read(cotangent_ref) * tile.read(operands.x, -back) for back in range(size)]
    tile.write(x_ref, [tile.weights(back, back) * tile.read(cotangent_ref, back) for back in range(size)])
    for back, slope in enumerate(slopes):
        of_changes, present = slope.sum(axis=2).astype(changes_ref.dtype), tile.has_row[:, None] & tile.has_group
        backend.store(changes_ref.at[tile.rows, jnp.int32(back), tile.groups], of_changes, mask=present)
        place = pl.program_id(1), jnp.int32(back), tile.groups, tile.channels
        backend.store(base_ref.at[place], slope.sum(axis=0), mask=tile.has_column)


def _launch(kernel: Any, outputs: Any, name: str, x: Array, side: int, rows: int) -> Callable[..., Any]:
    kernel = functools.partial(kernel, side=side, rows=rows)
    grid = pl.cdiv(x.shape[1], _GROUPS), pl.cdiv(len(x), _ROWS)
    return backend.launch(kernel, jax.eval_shape(lambda: outputs), name=name, grid=grid, warps=4)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _triton(operands: _Operands, side: int, rows: int) -> Array:
    return _forward(operands, side, rows)


@jax.jit(static_argnums=(1, 2))
def _forward(operands: _Operands, side: int, rows: int) -> Array:
    return _launch(_kernel, operands.x, "convolve", operands.x, side, rows)(operands)


@jax.jit(static_argnums=(0, 1))
def _backward(side: int, rows: int, operands: _Operands, cotangent: Array) -> tuple[_Operands]:
    x, base, changes = operands
    outputs = x, jnp.empty((pl.cdiv(len(x), _ROWS), *base.shape[1:]), jnp.float32), changes[:, side]
    run = _launch(_gradient_kernel, outputs, "convolve_gradient", x, side, rows)
    of_x, of_base, of_changes = run(operands, cotangent)
    of_base = jnp.zeros_like(base).at[side].set(of_base.sum(axis=0).astype(base.dtype))
    return (_Operands(of_x, of_base, jnp.zeros_like(changes).at[:, side].set(of_changes)),)


_triton.defvjp(lambda operands, side, rows: (_forward(operands, side, rows), operands), _backward)
