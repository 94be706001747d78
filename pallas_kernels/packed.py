"""bfloat16 weights in about 12 bits each, with nothing lost.

Nearly all of a row's weights lie within 15 binary orders of magnitude, so 4 bits of exponent do for them. The rest are
exceptions: they are stored as 0, and listed apart.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import BFloat16, Int32, UInt16

from pallas_kernels import backend

GROUP = 64  # Words of a row that are stored together.
LIST_ROWS = 32  # Rows that share a list of exceptions.
_ROW_MULTIPLE, _LONGEST_LIST = 128, 256
_SIGN, _MAGNITUDE = 0x8000, 0x07FF
# Kernels read a code with this added to its exponent, so that no sum of products underflows.
_LIFT = 112

# Multiplying by 2**112 lifts every code but 0.
_LIFTED = (
    "{{.reg .b32 code, part, lift, zero; {} mov.b32 lift, 0x77807780; mov.b32 zero, 0x80008000; "
    "fma.rn.bf16x2 $0, code, lift, zero;}}"
)
_OWN = _LIFTED.format("and.b32 code, $1, 0x87ff87ff;")
_SHARED = _LIFTED.format(
    "shr.u32 part, $1, 11; and.b32 code, part, 0x000f000f;"
    "shr.u32 part, $2, 7; lop3.b32 code, part, 0x00f000f0, code, 0xEA;"
    "shr.u32 part, $3, 3; lop3.b32 code, part, 0x07000700, code, 0xEA;"
    "shl.b32 part, $3, 1; lop3.b32 code, part, 0x80008000, code, 0xEA;"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A code is a weight's bits, less its row's `base` in the exponent, which leaves bits 11 to 14 clear.

    Three words hold the codes of three groups of columns, and in those clear bits the codes of a fourth. Rows and
    columns are padded with zeros. Arrays outside a kernel, references inside it.
    """

    words: UInt16[Array, "steps_times_3 padded_rows group"]
    bases: Int32[Array, " padded_rows"]
    # Each list's `column * LIST_ROWS + row`, and then the bits of those weights as float32. A spare entry is -1, 0.
    exceptions: Int32[Array, "2 lists_times_length"]
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weight: BFloat16[Array, "fan_out fan_in"]) -> Self | None:
        """None if there are too many exceptions to gain anything. This waits for the device, so it cannot be jitted."""
        if weight.ndim != 2 or weight.dtype != jnp.bfloat16:
            raise ValueError(f"only a bfloat16 matrix can be packed, not {weight.dtype} of shape {weight.shape}")
        words, bases, exceptions, longest = _pack(weight)
        if longest > _LONGEST_LIST:
            return None
        length = backend.block_size(int(longest), _LONGEST_LIST)
        return cls(words, bases, exceptions[..., :length].reshape(2, -1), (weight.shape[0], weight.shape[1]))

    @jax.jit
    def unpack(self, rows: Int32[Array, " rows"] | None = None) -> BFloat16[Array, "rows fan_in"]:
        """The matrix, or some of its rows, bit for bit."""
        chosen = slice(self.shape[0]) if rows is None else rows
        bases, row = self.bases[chosen], jnp.arange(len(self.bases))[chosen]
        words = self.words[:, chosen].reshape(-1, 3, len(row), GROUP).transpose(1, 2, 0, 3)
        bits = _raise(jnp.stack(_codes(*words), axis=2).reshape(len(row), -1), bases[:, None].astype(jnp.uint16))
        places, values = self.exceptions.reshape(2, len(self.bases) // LIST_ROWS, -1)[:, row // LIST_ROWS]
        own = (places >= 0) & (places % LIST_ROWS == row[:, None] % LIST_ROWS)
        at = jnp.arange(len(row))[:, None], jnp.where(own, places // LIST_ROWS, bits.shape[1])
        bits = bits.at[at].set((values >> 16).astype(jnp.uint16), mode="drop")
        return lax.bitcast_convert_type(bits[:, : self.shape[1]], jnp.bfloat16)

    def takes(self, dtype: DTypeLike) -> DTypeLike:
        return "bfloat16"

    def matrix(self, dtype: DTypeLike) -> tuple[BFloat16[Array, "fan_out fan_in"], None]:
        return self.unpack(), None

    def steps(self, size: int) -> int:
        """`size` is always `GROUP`, which the words' layout fixes."""
        return len(self.words) // 3

    def columns(self, step: Array, size: int) -> list[tuple[Any, Array]]:
        return [backend.block(4 * step + group, GROUP, self.shape[1], together=4) for group in range(4)]

    def tiles(self, outputs: Any, has_output: Array, step: Array, size: int, dtype: DTypeLike) -> list[Array]:
        words = [self.words[3 * step + plane, outputs, :] for plane in range(3)]
        if not backend.on_gpu():
            return [lax.bitcast_convert_type(_raise(codes, _LIFT), jnp.bfloat16) for codes in _codes(*words)]
        own = [backend.assembly(_OWN, [each], jnp.bfloat16) for each in words]
        return [*own, backend.assembly(_SHARED, words, jnp.bfloat16)]

    def corrections(self, outputs: Any, has_output: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        scales = lax.bitcast_convert_type(self.bases[outputs] + (127 - _LIFT) << 23, jnp.float32)
        length = self.exceptions.shape[1] * LIST_ROWS // self.words.shape[1]
        index = jnp.arange(outputs.size // LIST_ROWS * length)
        places, values = (self.exceptions[part, lax.div(outputs.start, LIST_ROWS) * length + index] for part in (0, 1))
        places = jnp.maximum(places, 0)
        rows = lax.div(index, length) * LIST_ROWS + lax.rem(places, LIST_ROWS)
        return scales, (rows, lax.div(places, LIST_ROWS), lax.bitcast_convert_type(values, jnp.float32))


def _codes(first: Array, second: Array, third: Array) -> list[Array]:
    fourth = first >> 11 & 0x00F | second >> 7 & 0x0F0 | third >> 3 & 0x700 | third << 1 & _SIGN
    return [*(each & (_SIGN | _MAGNITUDE) for each in (first, second, third)), fourth]


def _raise(codes: Array, exponent: Array | int) -> Array:
    return jnp.where(codes & _MAGNITUDE == 0, codes, codes + (exponent << 7))


@jax.jit
def _pack(weight: Array) -> tuple[Array, Array, Array, Array]:
    rows, columns = weight.shape
    padded = jnp.pad(weight, ((0, -rows % _ROW_MULTIPLE), (0, -columns % (4 * GROUP))))

    def one_list(weights: Array) -> tuple[Array, ...]:
        # The window follows the mean, so that one huge weight is an exception rather than all the small ones.
        sizes = jnp.abs(weights.astype(jnp.float32))
        top = jnp.minimum(sizes.max(axis=1), 8 * sizes.sum(axis=1) / columns)
        bases = jnp.clip((lax.bitcast_convert_type(top, jnp.int32) >> 23) - 15, 0, 239)
        bits = lax.bitcast_convert_type(weights, jnp.uint16).astype(jnp.int32)
        zero, magnitudes = bits & ~_SIGN == 0, (bits & ~_SIGN) - (bases[:, None] << 7)
        fits = (magnitudes >= 1 << 7) & (magnitudes <= _MAGNITUDE)
        codes = jnp.where(fits, bits & _SIGN | magnitudes, bits * zero).reshape(LIST_ROWS, -1, 4, GROUP)
        *own, fourth = jnp.unstack(codes, axis=2)
        shares = (fourth & 0x00F) << 11, (fourth & 0x0F0) << 7, (fourth & 0x700) << 3 | (fourth & _SIGN) >> 1
        words = jnp.stack([code | share for code, share in zip(own, shares, strict=True)], axis=2)

        found = jnp.cumsum(~fits & ~zero)
        row, column = jnp.divmod(jnp.searchsorted(found, jnp.arange(_LONGEST_LIST), "right"), bits.shape[1])
        places = jnp.where(row < LIST_ROWS, column * LIST_ROWS + row, -1)
        values = bits.at[row, column].get(mode="fill", fill_value=0) << 16
        return words.astype(jnp.uint16), bases, jnp.stack([places, values]), found[-1]

    lists = padded.reshape(-1, LIST_ROWS, padded.shape[1])
    # In batches, so that the temporaries of a large head stay small.
    batch = max(size for size in range(1, pl.cdiv(2**25, lists[0].size) + 1) if len(lists) % size == 0)
    words, bases, exceptions, counts = lax.map(one_list, lists, batch_size=batch)
    return words.reshape(len(padded), -1, GROUP).swapaxes(0, 1), bases.ravel(), exceptions.swapaxes(0, 1), counts.max()
