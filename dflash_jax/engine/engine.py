"""The front door: prompts in, completions out."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, cast

from jax.typing import DTypeLike

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE
from dflash_jax.decoding.state import check_prompt
from dflash_jax.drafters import Drafter, NGram, load_drafter
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.programs import Programs
from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner
from dflash_jax.engine.stream import Stream
from dflash_jax.engine.text import Conversation, Tokenizer
from dflash_jax.models import Target, load_target
from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.sampling import AcceptRule, SamplingParams, Settings, accept_equal
from pallas_kernels import Implementation
from pallas_kernels.backend import on_gpu

type Prompt = str | Sequence[int]
type Params = SamplingParams | Sequence[SamplingParams] | None


class Engine:
    """Generates from a target, faster with a drafter, and with the same text.

    Args:
        target: The model, such as one from `load_target`.
        drafter: None decodes plainly.
        tokenizer: A transformers tokenizer, or another engine's. Without one,
            prompts are ids and completions have no text.
        generation_config: The model's `generation_config.json`: its stop tokens and default settings.
        tree: Nodes to verify in a round, the anchor included. None takes all that the drafter proposes, and so
            does "auto", except that it keeps n-gram drafts short on a CPU.
        accept_rule: Decides which draft nodes stand. Only the default is sure to keep the target's text.
        max_batch: The most requests that run together.
        max_context: The most tokens in a prompt and its output together.
        prefill_chunk: Prompt tokens in one pass, shared among the batch's rows.
        kv_tokens: The KV pool's capacity.
        page_size: Tokens in a page of the pool.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        *,
        tokenizer: Any = None,
        generation_config: Mapping[str, Any] | None = None,
        tree: int | Literal["auto"] | None = "auto",
        accept_rule: AcceptRule = accept_equal,
        max_batch: int | None = None,
        max_context: int | None = None,
        prefill_chunk: int | None = None,
        kv_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        drafter = Drafter() if drafter is None else drafter
        if not isinstance(drafter, Drafter):
            raise ValueError(f"a drafter object must subclass dflash_jax.Drafter, and {type(drafter)} does not")
        if not callable(accept_rule):
            raise ValueError(f"accept_rule must be a function, not {accept_rule!r}")
        drafter.check(target)
        for tap in drafter.taps:
            checks.integer("a layer that the drafter taps", tap, 0, target.layer_count - 1)
        self.target, self.drafter = target, drafter
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer(tokenizer)
        self.generation_config = dict(generation_config or {})
        self.limits = Limits.choose(
            target,
            drafter,
            max_batch=max_batch,
            max_context=max_context,
            prefill_chunk=prefill_chunk,
            kv_tokens=kv_tokens,
            page_size=page_size,
        )
        vocab_size, eos = len(target.embedding), self.generation_config.get("eos_token_id")
        eos = [] if eos is None else eos if isinstance(eos, list) else [eos]
        make_settings = functools.partial(
            Settings.create,
            vocab_size=vocab_size,
            eos_token_ids=[checks.integer("the model's eos_token_id", token, 0, vocab_size - 1) for token in eos],
            real_tokens=self.tokenizer.size if self.tokenizer else None,
        )
        programs = Programs(target, drafter, _auto_nodes(drafter) if tree == "auto" else tree, accept_rule)
        self._runner = Runner(programs, self.limits, make_settings)

    @classmethod
    def from_pretrained(
        cls,
        model: Source | Checkpoint,
        *,
        drafter: Source | Drafter | None = "auto",
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> Self:
        """Loads a hub id or folder.

        Args:
            model: A Llama, Qwen2 or Qwen3 checkpoint.
            drafter: A DFlash hub id or folder, "ngram", an object, or None. "auto" is n-gram.
            dtype: "bfloat16" (the default on a GPU) or "float32", the exact mode.
            implementation: "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
            **options: As for `Engine`.
        """
        if drafter == "mtp":
            raise ValueError("drafter='mtp' needs a multi-token prediction head, which no supported target has")
        inspect.signature(cls).bind(None, **options)  # A misspelt option should not wait for the weights.
        checkpoint = Checkpoint.of(model)
        target = load_target(checkpoint, dtype=dtype, implementation=implementation)
        if drafter in ("auto", "ngram"):
            drafter = NGram()
        elif isinstance(drafter, str | os.PathLike):
            drafter = load_drafter(drafter, target, implementation=implementation)
        files: dict[str, Any] = {
            "tokenizer": Tokenizer.load(checkpoint.folder),
            "generation_config": checkpoint.generation_config(),
        }
        return cls(target, drafter, **files | options)

    def generate(self, prompts: Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues raw texts or id lists. `params` is one for all or one each; None takes the model's own."""
        return self._complete(self._requests(prompts, params, self.encode))

    def chat(self, conversations: Sequence[Conversation], params: Params = None, **options: Any) -> list[Completion]:
        """Answers lists of messages. `options`, such as `enable_thinking=False`, go to the chat template."""
        return self._complete(self._requests(conversations, params, functools.partial(self._encode_chat, **options)))

    def stream(self, prompt: Prompt | Conversation, params: SamplingParams | None = None, **options: Any) -> Stream:
        """Pieces of text as they come, for a raw prompt, or for a conversation with its template `options`."""
        [request] = self._requests([prompt], params, functools.partial(self.encode, **options))
        return Stream(self._runner, request, self._require_tokenizer())

    def encode(self, prompt: Prompt | Conversation, /, **options: Any) -> Sequence[int]:
        """The ids of a raw prompt, or of a conversation with its template `options`."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, **options)
        if options:
            raise ValueError(f"template options ({', '.join(options)}) need a conversation, not a raw prompt")
        if isinstance(prompt, str):
            return self._require_tokenizer().encode(prompt, self.limits.max_context)
        return cast(Sequence[int], prompt)

    def warmup(self, batch: int = 1, prompt_length: int | None = None) -> None:
        """Compiles what `batch` prompts need to run together, at up to `prompt_length` tokens (default: any)."""
        longest = (
            self.limits.max_context if prompt_length is None else checks.integer("prompt_length", prompt_length, 1)
        )
        with self._runner.lock:
            self._runner.warmup(checks.integer("batch", batch, 1), min(longest, self.limits.prefill_chunk))

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer.json, so it works with token ids only")
        return self.tokenizer

    def _encode_chat(self, conversation: Any, /, **options: Any) -> list[int]:
        return self._require_tokenizer().encode_chat(conversation, self.limits.max_context, options)

    def _requests(self, prompts: Sequence[Any], params: Params, encode: Callable[..., Sequence[int]]) -> list[Request]:
        """Checks every request before any runs."""
        started, vocab_size = time.perf_counter(), len(self.target.embedding)
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__len__"):
            raise ValueError(f"expected a list of prompts, not one {type(prompts).__name__}")
        if params is None:
            params = SamplingParams.from_generation_config(self.generation_config)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            raise ValueError(f"params must be one SamplingParams, or one for each of the {len(prompts)} prompts")
        requests = []
        for index, (prompt, item) in enumerate(zip(prompts, each, strict=True)):
            try:
                ids = check_prompt(encode(prompt), item.max_new_tokens, vocab_size, self.limits.max_context)
                checks.integer("a stop token id", max(item.stop_token_ids, default=0), 0, vocab_size - 1)
            except ValueError as error:
                raise ValueError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
            requests.append(Request(ids.tolist(), item.seeded(), started))
        return requests

    def _complete(self, requests: list[Request]) -> list[Completion]:
        with self._runner.lock:
            for _ in self._runner.serve(requests):
                pass
        tokenizer = self.tokenizer
        return [r.completion(tokenizer.decode_after(r.prompt, r.shown) if tokenizer else None) for r in requests]


def _auto_nodes(drafter: Drafter) -> int | None:
    """A CPU pays for every node, and late n-gram guesses rarely repay it."""
    return min(drafter.nodes, 4) if isinstance(drafter, NGram) and not on_gpu() else None
