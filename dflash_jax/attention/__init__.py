"""The paged KV cache on the device or the host, attention that returns its LSE, and the merge of such results."""

from dflash_jax.attention.cache import PAGE_SIZE, KVCache, PageTable
from dflash_jax.attention.offload import HostKVCache
from pallas_kernels import merge_attention, paged_attention

__all__ = ["PAGE_SIZE", "HostKVCache", "KVCache", "PageTable", "merge_attention", "paged_attention"]
