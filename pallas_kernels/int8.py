"""8-bit weights, which a kernel widens as it multiplies."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int16

from pallas_kernels import backend

# bfloat16 holds 128 + the low 7 bits exactly, and the sign bit decides whether 128 or 256 comes off.
_WIDEN = """{{
.reg .b32 byte, value, offset, one;
shr.u32 byte, $1, {shift};
lop3.b32 value, byte, 0x007f007f, 0x43004300, 0xEA;
lop3.b32 offset, byte, 0x00800080, 0xc300c300, 0xEA;
mov.b32 one, 0x3f803f80;
fma.rn.bf16x2 $0, value, one, offset;
}}"""


class Int8(NamedTuple):
    """Rows of integers from -127 to 127, each row with a scale.

    A word's low byte is column j and its high byte column j + fan_in / 2. Triton moves 16-bit elements to the tensor
    cores far faster than bytes.
    """

    words: Int16[Array, "fan_out half_fan_in"]
    scales: Float32[Array, " fan_out"]

    @classmethod
    def of(cls, weight: Float[Array, "fan_out fan_in"]) -> Self:
        """Rounds each row to the nearest of 255 even steps."""
        if weight.ndim != 2 or weight.shape[1] % 2:
            raise ValueError(f"an 8-bit weight needs two axes and an even number of columns, not {weight.shape}")
        return cls(*_round(weight))

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], 2 * self.words.shape[1]

    def takes(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

    def matrix(self, dtype: DTypeLike) -> tuple[Float[Array, "fan_out fan_in"], Float32[Array, " fan_out"]]:
        return jnp.concatenate(_bytes(self.words, dtype), axis=1), self.scales

    def steps(self, size: int) -> int:
        return pl.cdiv(self.words.shape[1], size)

    def columns(self, step: Array, size: int) -> list[tuple[Any, Array]]:
        low, present = backend.block(step, size, self.words.shape[1])
        return [(low, present), (pl.ds(low.start + self.words.shape[1], size), present)]

    def tiles(self, outputs: Any, has_output: Array, step: Array, size: int, dtype: DTypeLike) -> list[Array]:
        words = backend.load_tile(self.words, outputs, has_output, step, size)
        if dtype == jnp.bfloat16 and backend.on_gpu():
            return [backend.assembly(_WIDEN.format(shift=shift), [words], dtype) for shift in (0, 8)]
        return _bytes(words, dtype)

    def corrections(self, outputs: Any, has_output: Array) -> tuple[Array, None]:
        return backend.load(self.scales.at[outputs], has_output), None


def _bytes(words: Array, dtype: DTypeLike) -> list[Array]:
    return [(words << 8 >> 8).astype(dtype), (words >> 8).astype(dtype)]


@jax.jit
def _round(weight: Array) -> tuple[Array, Array]:
    scales = jnp.abs(weight).max(axis=1).astype(jnp.float32) / 127
    divisors = jnp.where(scales == 0, 1, scales)[:, None]
    low, high = (jnp.round(half / divisors).astype(jnp.int16) for half in jnp.split(weight, 2, axis=1))
    # A NaN or infinite weight stays visible through its scale.
    return high << 8 | low & 255, scales
