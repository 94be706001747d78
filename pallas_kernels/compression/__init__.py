"""Pools each chunk of tokens into one entry, by a softmax for each channel, from a running state."""

from pallas_kernels.compression.chunks import pool_chunks
from pallas_kernels.compression.prefixes import pool_prefixes
from pallas_kernels.compression.stream import Operands

__all__ = ["Operands", "pool_chunks", "pool_prefixes"]
