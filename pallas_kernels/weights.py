"""The forms that a weight matrix can take."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from pallas_kernels import backend
from pallas_kernels.int8 import Int8
from pallas_kernels.packed import Packed

type Weight = Float[Array, "fan_out fan_in"] | Int8 | Packed


class Form(Protocol):
    """What a product needs of a weight. A kernel takes it in steps, each of one or more groups of `size` columns."""

    def takes(self, dtype: DTypeLike) -> DTypeLike:
        """The dtype that inputs must have, which is `dtype` if that will do."""

    def matrix(self, dtype: DTypeLike) -> tuple[Array, Array | None]:
        """For XLA: the whole matrix, and any scale that each of its rows still lacks."""

    def steps(self, size: int) -> int: ...

    def columns(self, step: Array, size: int) -> list[tuple[Any, Array]]:
        """Each group's slice, and which of its columns exist."""

    def tiles(self, outputs: Any, has_output: Array, step: Array, size: int, dtype: DTypeLike) -> list[Array]:
        """Each group's weights for a slice of the rows, before their `corrections`."""

    def corrections(self, outputs: Any, has_output: Array) -> tuple[Array | None, tuple[Array, Array, Array] | None]:
        """Any scales of those rows, and the row within them, column and value of any weights that tiles leave out."""


class _Plain(NamedTuple):
    array: Any

    def takes(self, dtype: DTypeLike) -> DTypeLike:
        return self.array.dtype

    def matrix(self, dtype: DTypeLike) -> tuple[Array, None]:
        return self.array, None

    def steps(self, size: int) -> int:
        return pl.cdiv(self.array.shape[1], size)

    def columns(self, step: Array, size: int) -> list[tuple[Any, Array]]:
        return [backend.block(step, size, self.array.shape[1])]

    def tiles(self, outputs: Any, has_output: Array, step: Array, size: int, dtype: DTypeLike) -> list[Array]:
        return [backend.load_tile(self.array, outputs, has_output, step, size)]

    def corrections(self, outputs: Any, has_output: Array) -> tuple[None, None]:
        return None, None


def form_of(weight: Weight) -> Form:
    return weight if isinstance(weight, Int8 | Packed) else _Plain(weight)


def quantize_all(weights: Sequence[Weight]) -> list[Int8]:
    """In 8 bits, which is lossy. One program rounds them all, because each shape's own would take long to compile."""
    rounded = iter(_quantize([each for each in weights if not isinstance(each, Int8)]))
    return [each if isinstance(each, Int8) else next(rounded) for each in weights]


@jax.jit
def _quantize(weights: list[Array | Packed]) -> list[Int8]:
    return [Int8.of(each.unpack() if isinstance(each, Packed) else each) for each in weights]


def pack(weight: Weight) -> Weight:
    """In about 12 bits with nothing lost, or as it is if too many of its weights would not fit."""
    return weight if isinstance(weight, Int8 | Packed) else Packed.of(weight) or weight


def take_rows(weight: Weight, rows: Int32[Array, " rows"]) -> Weight:
    if isinstance(weight, Packed):
        return weight.unpack(rows)
    return jax.tree.map(lambda each: jnp.take(each, rows, axis=0, mode="clip"), weight)
