"""The forms that a weight matrix can take."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int32

from pallas_kernels.int8 import Int8
from pallas_kernels.packed import Packed

type Weight = Float[Array, "fan_out fan_in"] | Int8 | Packed


def quantize(weight: Weight) -> Int8:
    """In 8 bits, which is lossy."""
    if isinstance(weight, Int8):
        return weight
    return Int8.of(weight.unpack() if isinstance(weight, Packed) else weight)


def pack(weight: Weight) -> Weight:
    """In about 12 bits with nothing lost, or as it is if too many of its weights would not fit."""
    return weight if isinstance(weight, Int8 | Packed) else Packed.of(weight) or weight


def take_rows(weight: Weight, rows: Int32[Array, " rows"]) -> Weight:
    if isinstance(weight, Packed):
        return weight.unpack(rows)
    return jax.tree.map(lambda each: jnp.take(each, rows, axis=0, mode="clip"), weight)
