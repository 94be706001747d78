"""One request's record, the 8-bit form of its states, and the header that says whose they are."""

import dataclasses
import zlib
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32, UInt8

from dflash_jax.models import Target

_LARGEST = 448.0


def quantize(
    states: Float[Array, "*rows hidden"],
) -> tuple[UInt8[Array, "*rows hidden"], Float32[Array, "*rows"]]:
    """The bits of e4m3, and each row's scale, which is not finite if the row is not."""
    wide = states.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(wide).max(axis=-1), 1e-30) / _LARGEST
    scaled = jnp.clip(wide / scales[..., None], -_LARGEST, _LARGEST)  # Past its range, e4m3 is NaN.
    return lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8), scales


def dequantize[Either: (Array, np.ndarray)](bits: Either, scales: Either) -> Either:
    """In float32, on the host or the device."""
    return bits.view(jnp.float8_e4m3fn).astype(np.float32) * scales[..., None]


@dataclasses.dataclass(frozen=True)
class Header:
    """Records with equal headers can be trained on together."""

    target: str = dataclasses.field(compare=False)  # Its name, for people.
    fingerprint: str
    hidden_size: int
    vocab_size: int
    taps: tuple[int, ...]
    final_layer: int | None = None  # Set if the last layer's output is kept.

    @classmethod
    def of(cls, target: Target, name: str, fingerprint: str, taps: tuple[int, ...], final_state: bool = False) -> Self:
        vocab_size, hidden_size = target.embedding.shape
        return cls(name, fingerprint, hidden_size, vocab_size, taps, target.layer_count - 1 if final_state else None)

    @property
    def layers(self) -> tuple[int, ...]:
        """Those that a record holds: the taps, and then the final layer unless it is one of them."""
        return (
            self.taps if self.final_layer is None or self.final_layer in self.taps else (*self.taps, self.final_layer)
        )

    def difference(self, wanted: Self) -> str | None:
        """The end of a sentence about records with this header."""
        if self.fingerprint != wanted.fingerprint or self.hidden_size != wanted.hidden_size:
            return (
                f"from another target: {self.target} ({self.fingerprint}), not {wanted.target} ({wanted.fingerprint})"
            )
        if self.taps != wanted.taps:
            return f"of other taps: {list(self.taps)}, not {list(wanted.taps)}"
        return None if self == wanted else f"{'without' if self.final_layer is None else 'with'} the final state"


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """Row t holds what left each of the header's layers at position t. The last token was never run, so has no row."""

    tokens: Int32[np.ndarray, " rows+1"]
    prompt_length: int
    bits: UInt8[np.ndarray, "rows layers hidden"]
    scales: Float32[np.ndarray, "rows layers"]
    layers: tuple[int, ...] = ()  # The header's, if it was read from a shard.

    @property
    def positions(self) -> Int32[np.ndarray, " rows"]:
        return np.arange(len(self.bits), dtype=np.int32)

    @property
    def states(self) -> Float32[np.ndarray, "rows layers hidden"]:
        return dequantize(self.bits, self.scales)

    def checksum(self) -> int:
        total = self.prompt_length
        for array in (self.tokens, self.bits, self.scales):
            total = zlib.crc32(np.ascontiguousarray(array).ravel().data, total)
        return total

    def check(self, header: Header) -> None:
        rows = len(self.tokens) - 1
        shape = rows, len(header.layers), header.hidden_size
        if rows < 1:
            raise ValueError("it has fewer than two tokens")
        if (self.bits.shape, self.scales.shape) != (shape, shape[:2]):
            raise ValueError(f"it has states of shape {self.bits.shape} for {rows + 1} tokens, not {shape}")
        if self.tokens.min() < 0 or self.tokens.max() >= header.vocab_size:
            raise ValueError(f"it has a token outside the vocabulary of {header.vocab_size}")
        # e4m3's two NaNs are the largest signed and unsigned bytes, which can be found without a copy.
        nan = (self.bits.view(np.int8).max(axis=-1) == 0x7F) | (self.bits.max(axis=-1) == 0xFF)
        broken = nan | ~np.isfinite(self.scales)
        if broken.any():
            position, layer = np.argwhere(broken)[0]
            raise ValueError(f"its state at position {position}, layer {header.layers[layer]}, is NaN or infinite")
