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
from dflash_jax.attention import PAGE_SIZE, PageTable
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target
from dflash_jax.sampling import Settings, Status


class Caches(struct.PyTreeNode):
    """The target's and the drafter's pools, which share their page ids."""

    target: Any
    drafter: Any
    pages: int = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, target: Target, drafter: Drafter, pages: int, page_size: int = PAGE_SIZE) -> Self:
        return cls(target.empty_cache(pages, page_size), drafter.empty_cache(pages, page_size), pages, page_size)


class DecodeState(struct.PyTreeNode):
    """Both caches hold exactly `table.lengths` tokens. After prefill, that is all of the text but its last token."""

    tokens: Int32[Array, "batch max_context"]  # The prompt, then the output.
    prompt_lengths: Int32[Array, " batch"]
    generated: Int32[Array, " batch"]
    status: Int32[Array, " batch"]
    settings: Settings
    table: PageTable
    caches: Caches

    @classmethod
    def create(
        cls,
        target: Target,
        drafter: Drafter,
        prompts: Sequence[Sequence[int]],
        settings: Settings,
        *,
        max_context: int | None = None,
        caches: Caches | None = None,
    ) -> Self:
        """A batch before its prefill, built on the host, with pages for each prompt and its budget.

        `caches` are pools to reuse; by default they are made to fit.
        """
        budgets, vocab_size = np.asarray(settings.max_new_tokens), len(target.embedding)
        if settings.is_stop.shape != (len(prompts), vocab_size):
            raise ValueError(f"settings must be for {len(prompts)} prompts and a vocabulary of {vocab_size}")
        limit = checks.integer("max_context", max_context or target.max_context, 1, target.max_context)
        page_size = PAGE_SIZE if caches is None else caches.page_size
        checked = [check_prompt(ids, int(n), vocab_size, limit) for ids, n in zip(prompts, budgets, strict=True)]
        lengths = np.array([len(ids) for ids in checked], np.int32)
        tokens = np.zeros((len(prompts), max_context or (lengths + budgets).max()), np.int32)
        for row, ids in zip(tokens, checked, strict=True):
            row[: len(ids)] = ids
        page_counts = [pages_needed(int(n), int(budget), page_size) for n, budget in zip(lengths, budgets, strict=True)]
        table = PageTable.consecutive(page_counts, width=-(-tokens.shape[1] // page_size))
        status = np.where(budgets > 0, Status.RUNNING, Status.LENGTH).astype(np.int32)
        tokens, lengths, generated, status = jax.device_put((tokens, lengths, np.zeros_like(lengths), status))
        caches = caches or Caches.empty(target, drafter, max(sum(page_counts), 1))
        if sum(page_counts) > caches.pages:
            raise ValueError(f"the prompts and their budgets need {sum(page_counts)} pages; caches has {caches.pages}")
        return cls(tokens, lengths, generated, status, settings, table, caches)

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.status == Status.RUNNING

    @property
    def unread(self) -> Int32[Array, " batch"]:
        """Prompt tokens that prefill has yet to run."""
        return jnp.where(self.running, jnp.maximum(self.prompt_lengths - self.table.lengths, 0), 0)

    @property
    def budgets(self) -> Int32[Array, " batch"]:
        """Tokens that rounds may still emit: none for a row that is finished or still in prefill."""
        return jnp.where(self.running & (self.generated > 0), self.settings.max_new_tokens - self.generated, 0)

    def outputs(self) -> list[list[int]]:
        """Each row's generated ids, copied to the host."""
        rows = zip(*jax.device_get((self.tokens, self.prompt_lengths, self.generated)), strict=True)
        return [tokens[start : start + count].tolist() for tokens, start, count in rows]


def pages_needed(prompt_length: int, budget: int, page_size: int) -> int:
    return -(-(prompt_length + budget) // page_size) if budget else 0


def check_prompt(ids: Any, budget: int, vocab_size: int, max_context: int) -> np.ndarray:
    """The ids as an array. They are checked here because a device would clamp a bad one without a word."""
    array = np.asarray(ids)
    if array.size == 0:
        raise ValueError("the prompt is empty")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"a prompt must be a text or a flat list of integer ids, not {str(ids)[:60]}")
    if len(array) + budget > max_context:
        raise ValueError(
            f"the prompt's {len(array)} tokens and max_new_tokens={budget} exceed max_context={max_context}"
        )
    for extreme in (array.min(), array.max()):
        checks.integer("a token id in this model's vocabulary", int(extreme), 0, vocab_size - 1)
    return array
