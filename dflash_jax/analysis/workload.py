"""The batches that every decoder in a comparison runs, checked and seeded once, and the room that they need."""

import dataclasses
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Self

from dflash_jax import checks
from dflash_jax.decoding.state import pages_needed
from dflash_jax.drafters import Drafter
from dflash_jax.engine import Completion, Engine
from dflash_jax.engine.intake import Prompt
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.text import Conversation
from dflash_jax.sampling import SamplingParams

_MOST_BY_DEFAULT = 8


def consecutive_seeds(params: SamplingParams, count: int) -> list[SamplingParams]:
    """With one seed, repeated prompts would give copies rather than samples."""
    seeds = [None if params.seed is None else (params.seed + index) % 2**64 for index in range(count)]
    return [dataclasses.replace(params, seed=seed) for seed in seeds]


@dataclasses.dataclass(frozen=True)
class Batch:
    start: int  # Its first prompt's index among all.
    prompts: list[Sequence[int]]
    params: list[SamplingParams]
    negative: Sequence[int] | None

    @property
    def negatives(self) -> list[Sequence[int] | None]:
        return [self.negative] * len(self.prompts)

    @property
    def lengths(self) -> list[int]:
        """Of each sequence. Under guidance a request is two."""
        return [len(ids) for ids in (*self.prompts, *self.negatives) if ids is not None]

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def kv_tokens(self, page_size: int) -> int:
        return page_size * sum(pages_needed(each, self.params[0].max_new_tokens, page_size) for each in self.lengths)

    def require_success(self, decoder: str, completions: list[Completion]) -> None:
        for number, done in enumerate(completions, start=self.start + 1):
            if done.error:
                raise RuntimeError(f"prompt number {number} failed in {decoder} decoding: {done.error}")


@dataclasses.dataclass(frozen=True)
class Workload:
    params: SamplingParams
    batches: list[Batch]

    @classmethod
    def create(
        cls,
        engine: Engine,
        prompts: Sequence[Prompt | Conversation],
        params: SamplingParams | None,
        size: int | None,
        negative_prompt: Prompt | Conversation | None,
        options: Mapping[str, Any],
    ) -> Self:
        """Raises for anything that `engine` could not run in batches of `size`. None is as many as fit, up to 8."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Sized) or not len(prompts):
            raise ValueError(f"prompts must be a list with at least one prompt, not {str(prompts)[:60]!r}")
        params = SamplingParams.from_generation_config(engine.generation_config) if params is None else params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be one SamplingParams, not a {type(params).__name__}")
        if params.max_new_tokens < 2:
            raise ValueError("max_new_tokens must be at least 2: prefill gives the first token, and rounds the rest")
        if size is not None and checks.integer("batch", size, 1) > engine.limits.max_batch:
            raise ValueError(f"batch={size} exceeds the engine's max_batch={engine.limits.max_batch}")

        def encode(place: str, prompt: Prompt | Conversation) -> Sequence[int]:
            with checks.about(place):
                return engine.encode(prompt, **options)

        encoded = [encode(f"prompts[{index}]: ", prompt) for index, prompt in enumerate(prompts)]
        negative = None if negative_prompt is None else encode("negative prompt: ", negative_prompt)
        # The engine checks every request, and then stops before its first dispatch.
        engine.generate(encoded, params, negative_prompts=[negative] * len(encoded), cancelled=lambda: True)

        each = consecutive_seeds(params.seeded(), len(encoded))
        limits = engine.limits
        for rows in [size] if size else range(min(limits.max_batch, _MOST_BY_DEFAULT), 0, -1):
            starts = range(0, len(encoded), rows)
            batches = [Batch(at, encoded[at : at + rows], each[at : at + rows], negative) for at in starts]
            workload, capacity = cls(each[0], batches), limits.pages * limits.page_size
            # The engine would split a batch that its pool cannot hold, and the figures would be a smaller batch's.
            if (needed := workload.kv_tokens(limits.page_size)) <= capacity:
                return workload
        raise ValueError(f"batch={rows} needs kv_tokens={needed} for these prompts, not {capacity}")

    def kv_tokens(self, page_size: int) -> int:
        return max(batch.kv_tokens(page_size) for batch in self.batches)

    def engine(self, owner: Engine, drafter: Drafter | None, **options: Any) -> Engine:
        """On `owner`'s weights. It batches and prefills as that does, in the smallest pool."""
        limits, longest = owner.limits, max(batch.longest for batch in self.batches)
        context = max(longest + self.params.max_new_tokens, limits.chunk_bucket(1, longest))
        # Whole pages, so that other prompts can find these programs in the compilation cache.
        context = min(context + -context % limits.page_size, limits.max_context)
        sizes = {
            "max_batch": limits.max_batch,
            "max_context": context,
            "prefill_chunk": limits.prefill_chunk,
            "kv_tokens": max(self.kv_tokens(limits.page_size), context),
            "page_size": limits.page_size,
            "prefix_cache": limits.prefix_cache,
        }
        return owner.with_drafter(drafter, **sizes | {"offload": False} | options)

    def one_of_each_shape(self, limits: Limits) -> list[Batch]:
        """Batches that between them use every program that the workload does."""

        def shape(batch: Batch) -> tuple[int, int, int | None]:
            chunk = limits.chunk_bucket(1, batch.longest)
            return len(batch.prompts), chunk, limits.prefill_context(1, chunk, batch.longest)

        return list({shape(batch): batch for batch in self.batches}.values())
