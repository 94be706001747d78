"""Everything that a batch carries from one round to the next."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Int32

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE, HostKVCache, KVCache, PageTable
from dflash_jax.attention.offload import BLOCK
from dflash_jax.drafters import Drafter, History
from dflash_jax.models import Shortlist, Target, is_stateful, mesh_of
from dflash_jax.sampling import SamplerState, SamplingParams, Status
from dflash_jax.sampling.state import one_each, padded
from dflash_jax.sharding import placed


class Caches(struct.PyTreeNode):
    """The target's and the drafter's pools, which share their page ids."""

    target: Any
    drafter: Any
    pages: int = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)
    slots: int | None = struct.field(pytree_node=False, default=None)  # None if neither model is stateful.

    @classmethod
    def empty(cls, target: Target, drafter: Drafter, pages: int, page_size: int = PAGE_SIZE, slots: int = 1) -> Self:
        """A stateful model needs a slot for each sequence."""

        def cache(model: Any) -> Any:
            sizes = (pages, page_size, slots) if is_stateful(model) else (pages, page_size)
            return model.empty_cache(*sizes)

        stateful = is_stateful(target) or is_stateful(drafter)
        # Caches are donated, which would delete an array that a drafter keeps, or returns twice.
        own = jax.tree.map(lambda part: part if _is_pool(part) else jnp.copy(part), cache(drafter), is_leaf=_is_pool)
        return cls(cache(target), own, pages, page_size, slots if stateful else None)

    @classmethod
    def on_host(
        cls, target: Target, drafter: Drafter, pages: int, page_size: int = PAGE_SIZE, block: int = BLOCK
    ) -> Self:
        """The same pools in pinned host memory. Attention reads `block` tokens of a layer at a time."""

        def offloaded(pool: KVCache) -> HostKVCache:
            layers, count, kv_heads, size, dim = pool.keys.shape
            sizes = {"layers": layers, "pages": count, "kv_heads": kv_heads, "head_dim": dim, "page_size": size}
            return HostKVCache.empty(**sizes, dtype=pool.keys.dtype, block=block)

        return jax.tree.map(offloaded, cls.offloadable(target, drafter, pages, page_size), is_leaf=_is_pool)

    @classmethod
    def offloadable(cls, target: Target, drafter: Drafter, pages: int, page_size: int) -> Self:
        """The pools' shapes. Raises if any is of a kind that cannot live on the host."""
        shapes = jax.eval_shape(lambda: cls.empty(target, drafter, pages, page_size))
        if mesh_of(target):
            raise ValueError("offload is not supported with a mesh")
        if shapes.slots or not all(map(_is_pool, jax.tree.leaves(shapes, is_leaf=_is_pool))):
            names = f"{type(target).__name__} and {type(drafter).__name__}"
            raise ValueError(f"offload needs a target and a drafter that keep nothing but a KVCache, unlike {names}")
        return shapes


class Negatives(struct.PyTreeNode):
    """What prefill reads for guidance's second branch. A row without guidance has length 0."""

    tokens: Int32[Array, "batch max_context"]
    lengths: Int32[Array, " batch"]

    @classmethod
    def of(cls, prompts: Sequence[np.ndarray], outputs: Sequence[Sequence[int]], width: int) -> Self:
        texts = [[*ids, *output] if len(ids) else [] for ids, output in zip(prompts, outputs, strict=True)]
        return cls(*jax.device_put((padded(texts, width), np.array(list(map(len, texts)), np.int32))))


class DecodeState(struct.PyTreeNode):
    """Both caches hold exactly `table.lengths` tokens. After prefill, that is all of the text but its last token.

    The table has a sequence for each row, and under guidance then one for each row's negative branch.
    """

    sampler: SamplerState
    table: PageTable
    caches: Caches
    negatives: Negatives | None = None
    shortlist: Shortlist | None = None
    # If there are any, each verdict is a `TappedVerdict` with these layers' outputs.
    taps: tuple[int, ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def create(
        cls,
        target: Target,
        drafter: Drafter,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams],
        *,
        negative_prompts: Sequence[Sequence[int] | None] | None = None,
        outputs: Sequence[Sequence[int]] | None = None,
        max_context: int | None = None,
        caches: Caches | None = None,
        page_size: int = PAGE_SIZE,
        **options: Any,
    ) -> Self:
        """A batch before its prefill, built on the host, with pages for each prompt and its budget.

        `caches` are pools to reuse; by default they are made to fit, with pages of `page_size`. The rest is as for
        `SamplerState.create`.
        """
        if not isinstance(drafter, Drafter):
            raise ValueError(f"drafter must be a Drafter, not {drafter!r}; dflash_jax.Drafter() decodes plainly")
        others = [None] * len(prompts) if negative_prompts is None else negative_prompts
        checks.integer("the count of negative_prompts", len(others), len(prompts), len(prompts))
        params = one_each(params, checks.integer("the count of prompts", len(prompts), 1))
        vocab_size = len(target.embedding)
        outputs = [()] * len(prompts) if outputs is None else outputs
        limit = checks.integer("max_context", max_context or target.max_context, 1, target.max_context)
        branches = [
            (checks.prompt(ids, each.max_new_tokens, vocab_size, limit), check_negative(other, each, vocab_size, limit))
            for ids, other, each in zip(prompts, others, params, strict=True)
        ]
        positive, negative = zip(*branches, strict=True)
        guided = any(map(len, negative))
        sequences = [*zip(positive, params, strict=True), *(zip(negative, params, strict=True) if guided else ())]
        width = max_context or max(len(ids) + each.max_new_tokens for ids, each in sequences)
        sampler = SamplerState.create(positive, params, vocab_size, outputs=outputs, max_context=width, **options)

        page_size = checks.integer("page_size", page_size, 1) if caches is None else caches.page_size
        page_counts = [pages_needed(len(ids), each.max_new_tokens, page_size) for ids, each in sequences]
        caches = caches or Caches.empty(target, drafter, max(sum(page_counts), 1), page_size, slots=len(sequences))
        if sum(page_counts) > caches.pages:
            raise ValueError(f"the prompts and their budgets need {sum(page_counts)} pages; caches has {caches.pages}")
        table = PageTable.consecutive(page_counts, width=-(-width // page_size))
        if caches.slots is not None:
            table = table.replace(slots=table.slots_among(caches.slots))
        shortlist = Shortlist.of(target, [each.allowed_ranges for each in params if each.max_new_tokens])
        negatives = Negatives.of(negative, outputs, width) if guided else None
        return placed(cls(sampler, table, caches, negatives, shortlist), mesh_of(target))

    @property
    def branches(self) -> int:
        return 1 if self.negatives is None else 2

    @property
    def positive_table(self) -> PageTable:
        return jax.tree.map(lambda rows: rows[: len(self.sampler.tokens)], self.table)

    def for_branches(self, counts: Int32[Array, " batch"]) -> Int32[Array, " sequences"]:
        """Each row's count for each of its sequences, and 0 for a negative branch that it does not use."""
        return counts if self.negatives is None else jnp.concatenate([counts, counts * (self.negatives.lengths > 0)])

    @property
    def unread(self) -> Int32[Array, "branches batch"]:
        """Tokens that prefill has yet to run. Once a row has output, its last token is a round's to run."""
        sampler = self.sampler
        lengths = (
            sampler.lengths[None] if self.negatives is None else jnp.stack([sampler.lengths, self.negatives.lengths])
        )
        left = lengths - self.table.lengths.reshape(lengths.shape) - (sampler.generated > 0)
        return jnp.where(sampler.running, jnp.maximum(left, 0), 0)

    @property
    def budgets(self) -> Int32[Array, " batch"]:
        """Tokens that rounds may still emit: none for a row that is finished or still in prefill."""
        return jnp.where(self.unread.any(axis=0), 0, self.sampler.budgets)

    def admit(
        self,
        target: Target,
        drafter: Drafter,
        slots: Sequence[int],
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams],
        **options: Any,
    ) -> Self:
        """On the host, gives `slots` to new prompts, with pages that no other running row holds. Prefill reads them.

        `options` are as for `create`, but for the sizes, which are this state's.
        """
        size, width = self.sampler.tokens.shape
        slots = [checks.integer("a slot", slot, 0, size - 1) for slot in slots]
        if not len(set(slots)) == len(slots) == len(prompts):
            raise ValueError(f"each of the {len(prompts)} prompts needs a slot of its own, not {slots}")
        new = self.create(target, drafter, prompts, params, max_context=width, caches=self.caches, **options)
        if new.branches != self.branches:
            raise ValueError("prompts with guidance and a batch without it cannot be joined, nor the reverse")

        staying = np.tile(np.asarray(self.sampler.running) & ~np.isin(np.arange(size), slots), self.branches)
        free = np.setdiff1d(np.arange(self.caches.pages, dtype=np.int32), np.asarray(self.table.pages)[staying])
        if (needed := int(new.table.pages.max()) + 1) > len(free):
            raise ValueError(f"the prompts and their budgets need {needed} pages, and {len(free)} are free")
        joined = self.assign(jnp.array(slots), new.replace(table=new.table.replace(pages=free[new.table.pages])))
        narrow = self.shortlist and new.shortlist and np.isin(new.shortlist.ids, self.shortlist.ids).all()
        table = joined.table.replace(slots=self.table.slots)
        return joined.replace(table=table, shortlist=self.shortlist if narrow else None)

    def assign(self, slots: Int32[Array, " new"], new: Self) -> Self:
        """Copies rows into `slots`, whose pages the caller chose. Under `jit`, a slot past the last drops its row."""
        size = len(self.sampler.tokens)
        sequences = jnp.where(slots < size, slots + size * jnp.arange(self.branches)[:, None], 2 * size).ravel()
        return self.replace(
            sampler=self.sampler.assign(slots, new.sampler),
            table=jax.tree.map(lambda old, rows: old.at[sequences].set(rows), self.table, new.table),
            negatives=jax.tree.map(lambda old, rows: old.at[slots].set(rows), self.negatives, new.negatives),
        )

    def keep(self, kept: Bool[Array, " batch"], pages: Int32[Array, "sequences width"]) -> Self:
        """Stops and empties the other rows, and takes a new table of pages."""
        sampler = self.sampler.replace(status=jnp.where(kept, self.sampler.status, int(Status.STOP)))
        lengths = self.table.lengths * jnp.tile(kept, self.branches)
        return self.replace(sampler=sampler, table=self.table.replace(pages=pages, lengths=lengths))

    def history(self, nodes: int | None = None) -> History:
        """What a drafter sees."""
        sampler = self.sampler
        return History(sampler.tokens, self.positive_table, self.budgets, sampler.settings.seed, self.shortlist, nodes)

    def outputs(self) -> list[list[int]]:
        """Each row's generated ids, copied to the host."""
        return self.sampler.outputs()


def pages_needed(prompt_length: int, budget: int, page_size: int) -> int:
    return -(-(prompt_length + budget) // page_size) if prompt_length and budget else 0


def check_negative(ids: Any, params: SamplingParams, vocab_size: int, max_context: int | None) -> np.ndarray:
    """The ids that the negative branch runs, which are none at a scale of 1."""
    if ids is None:
        if params.guidance_scale != 1:
            raise ValueError(f"guidance_scale={params.guidance_scale} needs a negative prompt")
        return np.zeros(0, int)
    with checks.about("negative prompt: "):
        checked = checks.prompt(ids, params.max_new_tokens, vocab_size, max_context)
    return checked[:0] if params.guidance_scale == 1 else checked


def _is_pool(node: Any) -> bool:
    return isinstance(node, KVCache)
