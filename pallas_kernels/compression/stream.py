"""One sequence's stored state and new rows, as both a kernel and its reference read them."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import backend, checks
from pallas_kernels.backend import Ref
from pallas_kernels.compression.pool import Pool


class Operands(NamedTuple):
    """Arrays outside a kernel, references inside it.

    With overlap there are two halves of channels. A token's first half goes to the next chunk's entry and its second
    to its own chunk's, so a state holds both of those entries as far as they have got.
    """

    states: Any  # [layers, slots, 3, halves, dim]
    layer: Any
    rows: Any  # [batch, new, 2, halves, dim]: values, then gates.
    bias: Any  # [ratio, halves, dim]
    slots: Any
    lengths: Any
    counts: Any

    @classmethod
    def of(cls, states: Array, layer: Any, rows: Array, bias: Array, *each_row: Array) -> Self:
        """Checks the shapes, and parts the halves. `each_row` is the slots, lengths and counts."""
        (slots, lengths, counts), (*_, halves, dim) = each_row, states.shape
        if rows.ndim != 3 or not rows.size or bias.ndim != 2 or not bias.size:
            raise ValueError(f"rows must be 3-D and bias 2-D, and neither empty, not {rows.shape} and {bias.shape}")
        (batch, new, _), ratio = rows.shape, len(bias)
        checks.shapes(rows=(rows, (batch, new, 2 * halves * dim)), bias=(bias, (ratio, halves * dim)))
        checks.shapes(slots=(slots, (batch,)), lengths=(lengths, (batch,)), counts=(counts, (batch,)))
        rows, bias = rows.reshape(batch, new, 2, halves, dim), bias.reshape(ratio, halves, dim)
        return cls(states, jnp.int32(layer).reshape(1), rows, bias, *map(jnp.int32, each_row))

    @property
    def most_entries(self) -> int:
        """That one sequence's rows can close."""
        return -(-self.rows.shape[1] // len(self.bias))

    def outputs(self, prefixes: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The states and the entries."""
        batch, _, _, halves, dim = self.rows.shape
        shapes = (batch, prefixes, 3, halves, dim), (batch, self.most_entries, dim)
        return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


class Stream:
    """In a kernel, of one `block` of channels, given as its index and size. Outside one, of all of them."""

    def __init__(self, x: Operands, sequence: Array, block: tuple[Array, int] | None = None) -> None:
        self._x, self._sequence = x, sequence
        self.ratio, self.halves, self._dim = x.bias.shape
        self._channels = None if block is None else block[0] * block[1] + jnp.arange(block[1])
        self.length, self.count = jnp.maximum(x.lengths[sequence], 0), jnp.clip(x.counts[sequence], 0, x.rows.shape[1])
        self.offset = lax.rem(self.length, self.ratio)  # Of the first new row, in its chunk.
        self.closed = lax.div(self.offset + self.count, self.ratio)

    def stored(self, half: int, wanted: Array | bool = True) -> Pool:
        """Empty unless `wanted`, and wherever the slot holds only what an earlier chunk or owner left."""
        x, carried = self._x, self.halves == 2 and half == 1
        live = wanted & ((self.length if carried else self.offset) > 0)
        layer, slot = (jnp.clip(i, 0, n - 1) for i, n in zip(self._place, x.states.shape[:2], strict=True))
        return Pool(*(self._read(x.states, (layer, slot, part, half), live) for part in range(3))).where(live)

    def pooled(self, half: int, rows: Array, offsets: Array) -> Pool:
        """Those of the new `rows` that exist, at `offsets` in their chunk. One row needs no axis."""
        present = checks.within(rows, self.count) & (offsets < self.ratio)
        values, gates = (self._read(self._x.rows, (self._sequence, rows, part, half), present) for part in range(2))
        scores = gates + self._read(self._x.bias, (offsets, half), present)
        if rows.ndim:
            return Pool.of(values, jnp.where(present[:, None], scores, -jnp.inf))
        return Pool(scores, jnp.ones_like(scores), values).where(present)

    def store(self, ref: Ref, index: tuple[Any, ...], row: Array, wanted: Array | bool = True) -> None:
        place = (self._sequence, *map(jnp.int32, index), self._channels)
        backend.store(ref.at[place], row, mask=self._has_channel & wanted)

    def store_state(self, ref: Ref, prefix: Any, state: list[Pool], wanted: Array | bool = True) -> None:
        for half, pool in enumerate(state):
            for part, row in enumerate(pool):
                self.store(ref, (prefix, part, half), row, wanted)

    @property
    def _place(self) -> tuple[Array, Array]:
        return self._x.layer[0], self._x.slots[self._sequence]

    @property
    def _has_channel(self) -> Array:
        assert self._channels is not None
        return self._channels < self._dim if self._dim % len(self._channels) else jnp.ones(len(self._channels), bool)

    def _read(self, array: Any, index: tuple[Any, ...], present: Array) -> Array:
        present = present[:, None] if present.ndim else present
        if self._channels is None:
            return jnp.where(present, array.at[index].get(mode="clip"), 0).astype(jnp.float32)
        place = [each[:, None] if each.ndim else each for each in map(jnp.int32, index)]
        channels = self._channels[None, :] if present.ndim else self._channels
        return backend.load(array.at[*place, channels], present & self._has_channel).astype(jnp.float32)


def stacked(state: list[Pool]) -> Array:
    """As a slot holds it."""
    return jnp.array(state).swapaxes(0, 1)
