"""What a compressor keeps, and what it gives."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32, Int32

from dflash_jax import checks


class CompressedState(struct.PyTreeNode):
    """The open chunk of each layer and slot, as a (max, sum, mean) for each channel.

    The caller keeps the lengths. A slot needs no clearing, for nothing in it is read at length 0.
    """

    pools: Float32[Array, "layers slots 3 halves dim"]
    ratio: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, *, layers: int, slots: int, dim: int, ratio: int, overlap: bool = False) -> Self:
        """With `overlap`, an entry pools its own chunk and the one before it."""
        sizes = checks.integer("layers", layers, 0), checks.integer("slots", slots, 0)
        shape = *sizes, 3, 1 + checks.flag("overlap", overlap), checks.integer("dim", dim, 1)
        return cls(jnp.zeros(shape, jnp.float32), checks.integer("ratio", ratio, 1))


class Entries(struct.PyTreeNode):
    """The first `counts[b]` of `values[b]` have closed, and are the sequence's entries from number `first[b]`."""

    values: Float32[Array, "batch most dim"]
    first: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]


class Speculation(struct.PyTreeNode):
    """One layer's states after each sequence's first `least`, `least + 1` and so on up to `counts` rows."""

    states: Float32[Array, "batch prefixes 3 halves dim"]
    entries: Entries
    slots: Int32[Array, " batch"]
    least: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]
    layer: int | None = struct.field(pytree_node=False)  # None if it was traced.
