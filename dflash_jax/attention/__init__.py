"""The paged KV cache, attention that returns its LSE, and the merge of such results."""

from dflash_jax.attention.cache import PAGE_SIZE, KVCache, PageTable
from pallas_kernels import merge_attention, paged_attention

__all__ = ["PAGE_SIZE", "KVCache", "PageTable", "merge_attention", "paged_attention"]
