"""Sets of tokens as bits, in llguidance's and xgrammar's layout: token v is bit v % 32 of word v // 32."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels.sampling.scores import word_count


def pack_bits(allowed: Bool[np.ndarray, "*rows vocab"]) -> Int32[np.ndarray, "*rows words"]:
    """Packs a mask on the host."""
    allowed = np.asarray(allowed, bool)
    packed = np.zeros((*allowed.shape[:-1], word_count(allowed.shape[-1]) * 4), np.uint8)
    packed[..., : -(-allowed.shape[-1] // 8)] = np.packbits(allowed, axis=-1, bitorder="little")
    return packed.view("<i4")


def in_ranges(ranges: Iterable[tuple[int, int]], vocab_size: int) -> Bool[np.ndarray, " vocab"]:
    inside = np.zeros(vocab_size, bool)
    for start, stop in ranges:
        inside[start:stop] = True
    return inside


def among(ids: Sequence[int] | np.ndarray, vocab_size: int) -> Bool[np.ndarray, " vocab"]:
    listed = np.zeros(vocab_size, bool)
    listed[np.asarray(ids, int)] = True
    return listed
