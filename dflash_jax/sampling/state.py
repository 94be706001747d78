"""All that the sampler knows of a batch of requests, one slot each."""

import enum
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Int32

from dflash_jax import checks
from dflash_jax.sampling.params import SamplingParams
from dflash_jax.sampling.penalties import count_tokens, initial_penalties
from dflash_jax.sampling.settings import Settings
from dflash_jax.tree import pick
from pallas_kernels import Implementation
from pallas_kernels.sampling import Penalties


class Status(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    NOT_FINITE = 3  # A logit was NaN or +inf.
    NO_LEGAL_TOKEN = 4


class SamplerState(struct.PyTreeNode):
    """Every array's first axis is the slot."""

    tokens: Int32[Array, "batch max_context"]  # The prompt, then the output.
    lengths: Int32[Array, " batch"]
    generated: Int32[Array, " batch"]
    status: Int32[Array, " batch"]
    settings: Settings
    penalties: Penalties
    implementation: Implementation = struct.field(pytree_node=False, default=None)

    @classmethod
    def create(
        cls,
        prompts: Sequence[Sequence[int] | np.ndarray],
        params: SamplingParams | Sequence[SamplingParams],
        vocab_size: int,
        *,
        eos_token_ids: Sequence[int] = (),
        real_tokens: int | None = None,
        max_context: int | None = None,
        outputs: Sequence[Sequence[int]] | None = None,
        implementation: Implementation = None,
    ) -> Self:
        """Checks and builds a batch on the host. Grammars and stop strings are left to the caller.

        Args:
            prompts: Token ids.
            params: One for all, or one each.
            vocab_size: The width of the logits.
            eos_token_ids: The model's own stop tokens.
            real_tokens: Ids from here up only pad the head, and are never drawn.
            max_context: Room for each prompt and its output. By default, just enough.
            outputs: What each request has generated so far, to resume it.
            implementation: "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
        """
        params = one_each(params, checks.integer("the number of prompts", len(prompts), 1))
        outputs = [()] * len(prompts) if outputs is None else outputs
        for token in eos_token_ids:
            checks.integer("an eos token id", token, 0, vocab_size - 1)
        checked = []
        for prompt, output, each in zip(prompts, outputs, params, strict=True):
            each.check(vocab_size, real_tokens)
            checks.integer("the length of an output", len(output), 0, each.max_new_tokens)
            checked.append(checks.prompt(prompt, each.max_new_tokens, vocab_size, max_context))
            if len(output):
                checks.prompt(output, 0, vocab_size)
        state = cls.on_host(checked, params, vocab_size, outputs, max_context, eos_token_ids, real_tokens)
        return jax.device_put(state).replace(implementation=implementation)

    @classmethod
    def on_host(
        cls,
        prompts: Sequence[np.ndarray],
        params: Sequence[SamplingParams],
        vocab_size: int,
        outputs: Sequence[Sequence[int]],
        max_context: int | None,
        eos_token_ids: Sequence[int] = (),
        real_tokens: int | None = None,
        implementation: Implementation = None,
    ) -> Self:
        """`create` for requests that have passed its checks, with the arrays that it fills left on the host."""
        texts = [
            np.concatenate([ids, output]) if len(output) else ids for ids, output in zip(prompts, outputs, strict=True)
        ]
        settings = Settings.on_host(params, vocab_size, eos_token_ids, real_tokens or vocab_size)
        lengths, generated = (np.array(list(map(len, each)), np.int32) for each in (texts, outputs))
        budgets = settings.max_new_tokens - generated
        stopped = [
            len(ids) > 0 and ids[-1] in each.stops(eos_token_ids) for ids, each in zip(outputs, params, strict=True)
        ]
        arrays: tuple[Any, ...] = (
            padded(texts, max_context or int((lengths + budgets).max())),
            lengths,
            generated,
            np.select([np.array(stopped), budgets == 0], [Status.STOP, Status.LENGTH], Status.RUNNING).astype(np.int32),
            settings,
            initial_penalties(params, prompts, outputs, vocab_size),
        )
        return cls(*arrays).replace(implementation=implementation)

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.status == Status.RUNNING

    @property
    def budgets(self) -> Int32[Array, " batch"]:
        """Tokens that each slot may still emit."""
        return jnp.where(self.running, self.settings.max_new_tokens - self.generated, 0)

    def assign(self, slots: Int32[Array, " new"], new: Self) -> Self:
        """Gives `slots` to the requests of `new`, and leaves no trace of their last owners."""
        if not isinstance(slots, jax.core.Tracer):
            for slot in np.asarray(slots).tolist():
                checks.integer("a slot", slot, 0, len(self.tokens) - 1)
        if new.tokens.shape[1] > self.tokens.shape[1]:
            raise ValueError(f"the new requests need max_context={new.tokens.shape[1]}, not {self.tokens.shape[1]}")
        tokens = jnp.pad(new.tokens, ((0, 0), (0, self.tokens.shape[1] - new.tokens.shape[1])))
        new = new.replace(tokens=tokens, implementation=self.implementation)
        return jax.tree.map(lambda old, fresh: old.at[jnp.asarray(slots)].set(fresh), self, new)

    def leaving(self, count: int) -> Int32[Array, "batch count"]:
        """The token that each of the next `count` pushes out of the penalty window, or -1."""
        back = self.settings.penalty_window[:, None] - jnp.arange(count)
        return jnp.where(back <= self.generated[:, None], pick(self.tokens, self.lengths[:, None] - back), -1)

    def append(self, tokens: Int32[Array, "batch rows"], counts: Int32[Array, " batch"]) -> Self:
        """Adds each slot's first `counts` tokens to its output."""
        (batch, max_context), index = self.tokens.shape, jnp.arange(tokens.shape[1])
        taken = index < counts[:, None]
        places = jnp.where(taken, self.lengths[:, None] + index, max_context)
        written = self.replace(tokens=self.tokens.at[jnp.arange(batch)[:, None], places].set(tokens, mode="drop"))
        # Read after the write, because a short window loses some of the new tokens too.
        new, left = (jnp.where(taken, ids, -1) for ids in (tokens, written.leaving(len(index))))
        return written.replace(
            lengths=self.lengths + counts,
            generated=self.generated + counts,
            penalties=count_tokens(self.penalties, new, left),
        )

    def outputs(self) -> list[list[int]]:
        """Each slot's generated ids, copied to the host."""
        rows = zip(*jax.device_get((self.tokens, self.lengths, self.generated)), strict=True)
        return [tokens[length - count : length].tolist() for tokens, length, count in rows]


def one_each(params: Any, count: int) -> Sequence[SamplingParams]:
    each = params if isinstance(params, Sequence) else [params] * count
    if len(each) != count or not all(isinstance(item, SamplingParams) for item in each):
        raise ValueError(f"params must be one SamplingParams, or one for each of the {count} prompts")
    return each


def padded(texts: Sequence[Any], width: int) -> Int32[np.ndarray, "batch width"]:
    tokens = np.zeros((len(texts), width), np.int32)
    for row, ids in zip(tokens, texts, strict=True):
        row[: len(ids)] = ids
    return tokens
