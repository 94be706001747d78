"""The sizes that an engine works within, and defaults for them that fit the device."""

import dataclasses
from typing import Self

import jax

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE
from dflash_jax.decoding import Caches
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target
from pallas_kernels.backend import on_gpu

_HOST_POOL_BYTES = 2**30
# Under half, because an interrupted call's traceback can keep its pool alive beside the replacement.
_SHARE_OF_FREE_MEMORY = 0.4


@dataclasses.dataclass(frozen=True)
class Limits:
    max_batch: int
    max_context: int
    prefill_chunk: int
    page_size: int
    pages: int

    @classmethod
    def choose(
        cls,
        target: Target,
        drafter: Drafter,
        *,
        max_batch: int | None = None,
        max_context: int | None = None,
        prefill_chunk: int | None = None,
        kv_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
    ) -> Self:
        def given(name: str, value: int | None, default: int) -> int:
            return default if value is None else checks.integer(name, value, 1)

        max_batch = given("max_batch", max_batch, 32 if on_gpu() else 8)
        prefill_chunk = given("prefill_chunk", prefill_chunk, 2048 if on_gpu() else 128)
        page_size = checks.integer("page_size", page_size, 1)
        context = given("max_context", max_context, target.max_context)
        if context > target.max_context:
            raise ValueError(f"max_context={context} exceeds the model's limit of {target.max_context}")

        one_page = jax.eval_shape(lambda: Caches.empty(target, drafter, 1, page_size))
        page_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one_page))
        free, context_pages = _free_bytes(target), -(-context // page_size)
        spare = _HOST_POOL_BYTES if free is None else int(free * _SHARE_OF_FREE_MEMORY)
        # A guided request is two sequences.
        pages = min(spare // max(page_bytes, 1), max(max_batch, 2) * context_pages)
        pages = max(pages, 1 if max_context is None else context_pages)
        pages = -(-given("kv_tokens", kv_tokens, pages * page_size) // page_size)
        if free is not None and pages * page_bytes > free:
            raise ValueError(
                f"a KV pool of {pages * page_size} tokens takes {pages * page_bytes / 2**30:.1f} GiB, and "
                f"{free / 2**30:.1f} GiB is free; lower kv_tokens or max_context"
            )
        if max_context is not None and context_pages > pages:
            raise ValueError(f"max_context={max_context} needs as many kv_tokens, not {kv_tokens}")
        return cls(max_batch, min(context, pages * page_size), prefill_chunk, page_size, pages)

    def batch_bucket(self, requests: int) -> int:
        return min(1 << (requests - 1).bit_length(), self.max_batch)

    def chunk_bucket(self, batch: int, longest_prompt: int) -> int:
        """Prefill tokens for each row. Buckets are few and far apart, because each is a program to compile."""
        chunk = 128
        while chunk < longest_prompt:
            chunk *= 4
        return min(chunk, max(self.prefill_chunk // batch, 1), self.max_context)


def _free_bytes(target: Target) -> int | None:
    stats = next(iter(target.embedding.devices())).memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats and stats.get("bytes_limit") else None
