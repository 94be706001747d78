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


def pack_ids(rows: Sequence[Sequence[int] | np.ndarray], vocab_size: int) -> Int32[np.ndarray, "rows words"]:
    """Packs each row's ids on the host, without making a mask as wide as the vocabulary."""
    packed = np.zeros((len(rows), word_count(vocab_size)), np.int32)
    ids = np.concatenate([np.asarray(row, np.int32) for row in rows])
    starts = np.repeat(np.arange(0, packed.size, packed.shape[1]), [len(row) for row in rows])
    np.bitwise_or.at(packed.reshape(-1), starts + ids // 32, np.int32(1) << ids % 32)
    return packed


def in_ranges(ranges: Iterable[tuple[int, int]], vocab_size: int) -> Bool[np.ndarray, " vocab"]:
    inside = np.zeros(vocab_size, bool)
    for start, stop in ranges:
        inside[start:stop] = True
    return inside
