"""The sizes that an engine works within, and defaults for them that fit the device."""

import dataclasses
import os
from typing import Self

import jax
import jax.numpy as jnp

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE
from dflash_jax.attention.offload import BLOCK
from dflash_jax.decoding import Caches
from dflash_jax.decoding.state import pages_needed
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target, is_stateful
from pallas_kernels.backend import on_gpu, runs_mosaic
from pallas_kernels.paged_attention import SHORT_CONTEXT

_CPU_POOL_BYTES = 2**30
# Under half, because an interrupted call's traceback can keep its pool alive beside the replacement.
_SHARE_OF_FREE_MEMORY = 0.4
# JAX pins no more than 64 GiB, unless told to.
_MOST_PINNED_BYTES = 60 * 2**30
# Each node of a round has a row of float32 logits.
_MOST_ROUND_ROWS = 4096
# A model no wider than this needs four times the rows to fill a GPU.
_SMALL_HIDDEN_SIZE = 1024
# Each row of a batch has room for the longest text, which prefill uploads and n-gram drafting searches.
_LONGEST_BY_DEFAULT = 2**18
# Attention over a chunk this long takes longer than the bus needs to bring it the context.
_OFFLOAD_CHUNK = 16_384
_LEAST_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Limits:
    max_batch: int
    max_context: int
    prefill_chunk: int
    page_size: int
    pages: int
    slots: int  # For the sequences of a stateful model. Others need none.
    prefix_cache: bool
    model_context: int = dataclasses.field(repr=False)
    advice: str = dataclasses.field(repr=False)  # How to get a longer context, up to the model's.
    # Set if a prefill whose table holds just this many tokens is much quicker to compile.
    short_context: int | None = dataclasses.field(repr=False)
    offload_block: int | None = None  # Set if the pool is on the host.
    offload: "Limits | None" = None  # For requests that outgrow this pool.

    @classmethod
    def choose(
        cls,
        target: Target,
        drafter: Drafter,
        *,
        nodes: int = 1,
        max_batch: int | None = None,
        max_context: int | None = None,
        prefill_chunk: int | None = None,
        kv_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
        prefix_cache: bool | None = None,
        offload: bool = False,
        host_tokens: int | None = None,
        offload_block: int | None = None,
    ) -> Self:
        """`nodes` is the fewest that a round can have."""
        scale = 4 if target.embedding.shape[1] <= _SMALL_HIDDEN_SIZE else 1
        widest = min(256 * scale, 1 << (_MOST_ROUND_ROWS // nodes).bit_length() - 1)
        batch = _given("max_batch", max_batch, widest if on_gpu() else 8)
        chunk = _given("prefill_chunk", prefill_chunk, 2048 * scale if on_gpu() else 128)
        page_size = checks.integer("page_size", page_size, 1)
        context = _given("max_context", max_context, min(target.max_context, _LONGEST_BY_DEFAULT))
        if context > target.max_context:
            raise ValueError(f"max_context={context} exceeds the model's limit of {target.max_context}")
        if not checks.flag("offload", offload) and (host_tokens, offload_block) != (None, None):
            raise ValueError("host_tokens and offload_block have no effect without offload=True")

        def bytes_of(pages: int, slots: int) -> int:
            pools = jax.eval_shape(lambda: Caches.empty(target, drafter, pages, page_size, slots))
            return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pools))

        # A guided request is two sequences.
        slots = 2 * batch * (is_stateful(target) or is_stateful(drafter))
        reuse = not slots if prefix_cache is None else checks.flag("prefix_cache", prefix_cache)
        if reuse and slots:
            raise ValueError("prefix_cache=True is not supported: pages do not hold this model's running state")
        page_bytes, slot_bytes = max(bytes_of(1, 0), 1), bytes_of(0, slots) if slots else 0
        context_pages = -(-context // page_size)
        least = 1 if max_context is None else context_pages

        def pool(name: str, tokens: int | None, default_pages: int, free: int | None) -> int:
            pages = -(-_given(name, tokens, default_pages * page_size) // page_size)
            if free is not None and pages * page_bytes > free:
                raise ValueError(
                    f"a KV pool of {pages * page_size} tokens takes {pages * page_bytes / 2**30:.1f} GiB, and "
                    f"{free / 2**30:.1f} GiB is free; lower {name} or max_context"
                )
            return pages

        free = _free_bytes(target)
        if free is not None and (free := free - slot_bytes) < 0:
            raise ValueError(f"the states of max_batch={batch} requests take {slot_bytes / 2**30:.1f} GiB; lower it")
        spare = _CPU_POOL_BYTES // page_bytes if free is None else _share_of(free // page_bytes)
        pages = min(spare, max(batch, 2) * context_pages)
        pages = pool("kv_tokens", kv_tokens, max(pages, 1 if offload else least), free)
        memory, host_pages = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
        if offload:
            Caches.offloadable(target, drafter, 1, page_size)
            host_pages = min(min(memory // 2, _MOST_PINNED_BYTES) // page_bytes, context_pages)
            host_pages = pool("host_tokens", host_tokens, max(host_pages, least), memory)

        room = max(pages, host_pages) * page_size
        remedy = "host_tokens" if offload else "kv_tokens" if slots else "kv_tokens, or offload=True"
        if max_context is not None and context > room:
            raise ValueError(f"max_context={max_context} exceeds the pool's {room} tokens; it needs more {remedy}")
        advice = f"the pool's size; that needs more {remedy}" if room < context else "raise max_context"
        context, fits = min(context, room), page_size % PAGE_SIZE == SHORT_CONTEXT % page_size == 0
        mosaic = runs_mosaic() and fits and target.embedding.dtype == jnp.bfloat16 and not slots
        short = SHORT_CONTEXT if mosaic and context > SHORT_CONTEXT else None
        limits = cls(batch, context, chunk, page_size, pages, slots, reuse, target.max_context, advice, short)
        if not offload:
            return limits
        # The ring of two blocks is never larger than the device's pool.
        block = _given("offload_block", offload_block, min(BLOCK, -(-pages * page_size * target.layer_count // 2)))
        chunk = _given("prefill_chunk", prefill_chunk, _OFFLOAD_CHUNK if on_gpu() else chunk)
        # The bus is the limit, so a batch would gain nothing.
        on_host = dataclasses.replace(
            limits, max_batch=1, prefill_chunk=chunk, pages=host_pages, short_context=None, offload_block=block
        )
        return dataclasses.replace(limits, offload=on_host)

    @property
    def context_pages(self) -> int:
        return -(-self.max_context // self.page_size)

    def check_room(self, prompt: int, budget: int, negative: int = 0) -> None:
        """Raises for a request of these lengths that could never run."""
        for name, length in {"prompt": prompt, "negative prompt": negative}.items():
            if length + budget > self.max_context:
                remedy = "lower max_new_tokens" if length < self.model_context else f"shorten the {name}"
                past_model = f"the model's limit is {self.model_context}; {remedy}"
                raise ValueError(
                    f"the {name}'s {length} tokens and max_new_tokens={budget} exceed max_context={self.max_context} "
                    f"({past_model if length + budget > self.model_context else self.advice})"
                )
        needed = sum(pages_needed(length, budget, self.page_size) for length in (prompt, negative))
        name, last = ("host_tokens", self.offload) if self.offload else ("kv_tokens", self)
        if needed > max(self.pages, last.pages):
            raise ValueError(
                f"the prompt and its negative, each with max_new_tokens, need {name}={needed * self.page_size}, "
                f"not {last.pages * self.page_size}"
            )

    def batch_bucket(self, requests: int) -> int:
        return min(1 << (requests - 1).bit_length(), self.max_batch)

    def chunk_bucket(self, branches: int, tokens: int) -> int:
        """A lone prompt's chunk. Buckets are few and far apart, because each is a program to compile."""
        chunk = _LEAST_CHUNK
        while chunk < tokens:
            chunk *= 4
        return min(chunk, max(self.prefill_chunk // branches, 1), self.max_context)

    def prefill_context(self, rows: int, chunk: int, longest: int) -> int | None:
        """What the table is cut to for texts of up to `longest` tokens. Only a lone prompt's is ever cut."""
        short = self.short_context
        return short if short and rows == 1 and _LEAST_CHUNK < chunk <= short and longest <= short else None

    def prefill_shapes(self, branches: int, tokens: int, *, together: bool) -> list[tuple[int, int]]:
        """The rows and chunks for prompts of up to that many tokens: each alone, and as many as fit `together`."""
        room, longest = self.prefill_chunk // branches, self.chunk_bucket(branches, tokens)
        alone = sorted(
            {min(self.chunk_bucket(branches, 2**power), longest) for power in range(longest.bit_length() + 1)}
        )
        chunks = [max(min(room // 4, alone[0]), 1), *alone[1:]] if together else []
        shapes = [(min(room // chunk, self.max_batch), chunk) for chunk in chunks]
        return [(1, chunk) for chunk in alone] + [shape for shape in shapes if shape[0] > 1]


def _given(name: str, value: int | None, default: int) -> int:
    return default if value is None else checks.integer(name, value, 1)


def _share_of(free_pages: int) -> int:
    """Rounded down to four bits. Programs are cached for one size of pool, and free memory varies from run to run."""
    pages = int(free_pages * _SHARE_OF_FREE_MEMORY)
    dropped = max(pages.bit_length() - 4, 0)
    return pages >> dropped << dropped


def _free_bytes(target: Target) -> int | None:
    """A pool is divided evenly, so the fullest device decides."""
    stats = [device.memory_stats() or {} for device in target.embedding.devices()]
    if not all(each.get("bytes_limit") for each in stats):
        return None
    return len(stats) * min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
