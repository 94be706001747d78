"""How the linear kernels divide a product among programs, and when they leave it to XLA. Tuned on an H100."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Implementation
from pallas_kernels.int8 import Int8
from pallas_kernels.packed import GROUP, LIST_ROWS, Packed
from pallas_kernels.weights import Weight

# "gated" and "rotated" programs take two blocks of outputs each. "split" ones take a part of the columns.
type Kind = Literal["plain", "gated", "rotated", "split"]

_TINY = 2**21
# A head: many programs for each multiprocessor.
_WIDE = 256 * backend.MULTIPROCESSORS
# XLA first writes out a plain copy of an 8-bit or packed weight, so the kernel keeps more rows of those.
_MOST_ROWS = 256


class Tiles(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int
    rows: int = backend.MIN_BLOCK
    splits: int = 1


def launch_bound(rows: int, weight: Weight) -> bool:
    """Whether a product is so short that it is better slowed by a fused norm than preceded by another launch."""
    return math.prod(weight.shape) < _TINY and rows <= 64


def choose_tiles(inputs: Array, weight: Weight, kind: Kind, implementation: Implementation) -> Tiles | None:
    """None leaves the product to XLA, or a rotation to its own launch."""
    rows, fan_in, quantized = len(inputs), weight.shape[1], isinstance(weight, Int8)
    if not backend.uses_triton(implementation):
        return None
    if isinstance(weight, Packed):
        return _packed(rows, weight, kind) if rows <= _MOST_ROWS or implementation else None
    if inputs.dtype == jnp.float32 or backend.small_shared_memory():
        tiles = Tiles(outputs=32, inputs=32, warps=4, stages=2, splits=2 if kind == "split" else 1)
        most_rows = 16 if quantized or not backend.small_shared_memory() else 0
    elif launch_bound(rows, weight):  # Request as much of a row at once as fits.
        tiles = Tiles(16, 64, 1, 10) if fan_in <= 1024 else Tiles(16, 256, 1, 7 if kind == "plain" else 4)
        most_rows = rows
    else:
        tiles, most_rows = _streaming(rows, weight.shape[0], kind, quantized)
    if rows > most_rows and implementation is None:
        return None
    return tiles._replace(inputs=tiles.inputs // (1 + quantized))


def _streaming(rows: int, fan_out: int, kind: Kind, quantized: bool) -> tuple[Tiles, int]:
    """Tiles for a product that mostly waits for its weights, and the most rows at which they beat XLA."""
    if kind == "rotated":  # Whole heads make few programs, which keep up only if they have little else to do.
        return Tiles(64, 128, 4, 4), 0 if quantized else 16
    block, most_rows = backend.block_size(rows, 128), 64
    if kind == "gated":
        tiles = Tiles(32, 128, 2, 3 + quantized) if block <= 32 else Tiles(64, 64, 4, 4)
    elif fan_out >= _WIDE:
        tiles = Tiles(128, 64, 4, 4) if block > 32 else Tiles(64, 128, 4, 4) if quantized else Tiles(128, 128, 4, 3)
    else:
        tiles, most_rows = Tiles(64, 128, 4, 3 if quantized and block == 64 else 5 if block <= 64 else 4), 128
        if kind == "split":
            tiles = tiles._replace(splits=_splits(rows, block, fan_out, shared=quantized and block <= 64))
    return tiles._replace(rows=block), _MOST_ROWS if quantized else most_rows


def _packed(rows: int, weight: Packed, kind: Kind) -> Tiles | None:
    fan_out, small = weight.shape[0], backend.small_shared_memory()
    # A block of outputs must start where a list of exceptions does.
    if kind == "rotated" or (kind == "gated" and fan_out % (4 * LIST_ROWS)):
        return None
    block = backend.block_size(rows, 16 if small else 64)
    if kind == "plain":
        return Tiles(64, GROUP, 4, 2 if small else 4 if block <= 32 and fan_out < _WIDE else 3, block)
    outputs, warps = (32, 2) if block <= 32 else (64, 4)
    if kind == "gated":
        return Tiles(outputs, GROUP, warps, 2, block)
    return Tiles(outputs, GROUP, warps, 3, block, _splits(rows, block, fan_out, shared=False))


def _splits(rows: int, block: int, fan_out: int, *, shared: bool) -> int:
    """Enough to fill the chip. Programs that are busy widening bytes do better if two share a multiprocessor."""
    programs = pl.cdiv(fan_out, 64) * pl.cdiv(rows, block)
    return min(max(backend.MULTIPROCESSORS * (1 + shared) // programs, 1), 8)
