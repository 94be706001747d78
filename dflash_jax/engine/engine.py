"""The front door: prompts in, completions out."""

import dataclasses
import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Literal, Self, cast

from jax.typing import DTypeLike

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE
from dflash_jax.decoding.state import check_negative
from dflash_jax.drafters import Drafter, NGram, load_drafter
from dflash_jax.engine.grammar import Grammars
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.plan import TreeOption
from dflash_jax.engine.programs import Programs
from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner
from dflash_jax.engine.stream import Stream
from dflash_jax.engine.text import Conversation, Tokenizer
from dflash_jax.engine.transcript import Transcript
from dflash_jax.models import Target, load_target, pack_target, quantize_target
from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.sampling import AcceptRule, SamplingParams, accept_equal
from dflash_jax.sampling.state import one_each
from pallas_kernels import Implementation
from pallas_kernels.best_first import MAX_NODES

type Prompt = str | Sequence[int]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Negatives = Sequence[Prompt | Conversation | None] | None
type OnToken = Callable[[int, int], object] | None
type Cancelled = Callable[[], object] | None


class Engine:
    """Generates from a target, faster with a drafter, and with the same text.

    Args:
        target: The model, such as one from `load_target`.
        drafter: None decodes plainly.
        tokenizer: A transformers tokenizer, or another engine's. Without one,
            prompts are ids and completions have no text.
        generation_config: The model's `generation_config.json`: its stop tokens and default settings.
        tree: Nodes to verify in a round, the anchor included. "auto" chooses round by round, down to plain decoding.
            None takes the drafter's own proposal: for DFlash, its whole block as a chain.
        quantize: "int8" rounds the target's weights to 8 bits. This is lossy: it changes the text.
        pack: Keeps the target's bfloat16 weights in 12 bits, exactly. One request then decodes faster, and prefill and
            batches are slower.
        accept_rule: Decides which draft nodes stand. Only the default is sure to keep the target's text.
        implementation: The sampler's, "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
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
        tree: TreeOption = "auto",
        quantize: Literal["int8"] | None = None,
        pack: bool = False,
        accept_rule: AcceptRule = accept_equal,
        implementation: Implementation = None,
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
        _check_options(tree=tree, quantize=quantize, pack=pack)
        drafter.check(target)
        target = quantize_target(target) if quantize else pack_target(target) if pack else target
        for tap in drafter.taps:
            checks.integer("a layer that the drafter taps", tap, 0, target.layer_count - 1)
        # Under another rule the tree shapes the text, which must not depend on a request's neighbours.
        self.tree = None if tree == "auto" and accept_rule is not accept_equal else tree
        self.target, self.drafter, self.accept_rule, self.implementation = target, drafter, accept_rule, implementation
        programs = Programs(target, drafter.prepare(target), accept_rule)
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
        self._eos = [checks.integer("the model's eos_token_id", token, 0, vocab_size - 1) for token in eos]
        self._real_tokens = self.tokenizer.size if self.tokenizer else None
        self._runner = Runner(
            programs,
            self.limits,
            self.tree,
            eos_token_ids=self._eos,
            real_tokens=self._real_tokens,
            implementation=implementation,
        )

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
        _check_options(**options)
        checkpoint = Checkpoint.of(model)
        target = load_target(checkpoint, dtype=dtype, implementation=implementation)
        if drafter in ("auto", "ngram"):
            drafter = NGram()
        elif isinstance(drafter, str | os.PathLike):
            drafter = load_drafter(drafter, target, implementation=implementation)
        files: dict[str, Any] = {
            "tokenizer": None if "tokenizer" in options else Tokenizer.load(checkpoint.folder),
            "generation_config": checkpoint.generation_config(),
        }
        return cls(target, drafter, implementation=implementation, **files | options)

    def generate(
        self,
        prompts: Sequence[Prompt],
        params: Params = None,
        *,
        negative_prompts: Negatives = None,
        on_token: OnToken = None,
        cancelled: Cancelled = None,
    ) -> list[Completion]:
        """Continues raw texts or id lists.

        Args:
            prompts: Each is checked before any runs.
            params: One for all, or one each. None takes the model's own.
            negative_prompts: For guidance: one for each prompt, or None where `guidance_scale` is 1.
            on_token: Called with the prompt's index and the token id, for each output token in order.
            cancelled: Asked before each dispatch. Once it is true, unfinished requests end with what they have.
        """
        return self._complete(self._requests(prompts, params, negative_prompts, self.encode), on_token, cancelled)

    def chat(
        self,
        conversations: Sequence[Conversation],
        params: Params = None,
        *,
        negative_prompts: Negatives = None,
        on_token: OnToken = None,
        cancelled: Cancelled = None,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for lists of messages. `options`, such as `enable_thinking=False`, go to the chat template."""
        encode = functools.partial(self._encode_chat, **options)
        return self._complete(self._requests(conversations, params, negative_prompts, encode), on_token, cancelled)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        negative_prompt: Prompt | Conversation | None = None,
        **options: Any,
    ) -> Stream:
        """Pieces of text as they come, for a raw prompt, or for a conversation with its template `options`."""
        self._require_tokenizer()
        [request] = self._requests([prompt], params, [negative_prompt], functools.partial(self.encode, **options))
        return Stream(self._runner, request)

    def encode(self, prompt: Prompt | Conversation, /, **options: Any) -> Sequence[int]:
        """The ids of a raw prompt, or of a conversation with its template `options`."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, **options)
        if options:
            raise ValueError(f"template options ({', '.join(options)}) need a conversation, not a raw prompt")
        if isinstance(prompt, str):
            return self._require_tokenizer().encode(prompt, self.limits.max_context)
        return cast(Sequence[int], prompt)

    def warmup(self, batch: int = 1, prompt_length: int | None = None, params: SamplingParams | None = None) -> None:
        """Compiles what `batch` prompts need to run together, at up to `prompt_length` tokens (default: any).

        `params` matter only if they have guidance, a grammar or narrow allowed ranges, which take other programs.
        """
        longest = (
            self.limits.max_context if prompt_length is None else checks.integer("prompt_length", prompt_length, 1)
        )
        [params] = one_each(params or SamplingParams(), 1)
        like = self._request([0], dataclasses.replace(params, max_new_tokens=1, min_new_tokens=0), [0])
        with self._runner.lock:
            self._runner.warmup(like, checks.integer("batch", batch, 1), min(longest, self.limits.prefill_chunk))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._require_tokenizer(), len(self.target.embedding), self._eos)

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer.json, so it works with token ids only")
        return self.tokenizer

    def _encode_chat(self, conversation: Any, /, **options: Any) -> list[int]:
        return self._require_tokenizer().encode_chat(conversation, self.limits.max_context, options)

    def _requests(
        self, prompts: Sequence[Any], params: Params, negatives: Negatives, encode: Callable[..., Sequence[int]]
    ) -> list[Request]:
        """Checks every request before any runs."""
        started = time.perf_counter()
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Sized):
            raise ValueError(f"expected a list of prompts, not one {type(prompts).__name__}")
        negatives = [None] * len(prompts) if negatives is None else negatives
        if isinstance(negatives, str | Mapping) or not isinstance(negatives, Sized) or len(negatives) != len(prompts):
            raise ValueError(f"negative_prompts must be a list with an entry for each of the {len(prompts)} prompts")
        if params is None:
            params = SamplingParams.from_generation_config(self.generation_config)
        params = one_each(params, len(prompts))
        if all(each.guidance_scale == 1 for each in params) and any(each is not None for each in negatives):
            raise ValueError("a negative prompt has no effect without a guidance_scale other than 1")
        requests = []
        for index, each in enumerate(params):
            with checks.about(f"prompts[{index}]: " if len(prompts) > 1 else ""):
                with checks.about("negative prompt: "):
                    negative = None if negatives[index] is None else encode(negatives[index])
                requests.append(self._request(encode(prompts[index]), each.seeded(), negative, started))
        return requests

    def _request(self, ids: Any, params: SamplingParams, negative: Any, started: float = 0.0) -> Request:
        limits, vocab_size = self.limits, len(self.target.embedding)
        params.check(vocab_size, self._real_tokens)
        if params.stop and (special := self._require_tokenizer().special_stops(params.stop)):
            params = dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, *special])
        prompt = checks.prompt(ids, params.max_new_tokens, vocab_size, limits.max_context).tolist()
        request = Request(
            prompt,
            params,
            check_negative(negative, params, vocab_size, limits.max_context).tolist() or None,
            self._grammars.of(params) if params.has_grammar else None,
            Transcript(self.tokenizer, prompt, params.stop) if self.tokenizer else None,
            started,
        )
        if (pages := request.pages(limits.page_size)) > limits.pages:
            raise ValueError(
                f"the prompt and its negative, each with max_new_tokens, need kv_tokens={pages * limits.page_size}, "
                f"not {limits.pages * limits.page_size}"
            )
        return request

    def _complete(self, requests: list[Request], on_token: OnToken, cancelled: Cancelled) -> list[Completion]:
        for name, hook in {"on_token": on_token, "cancelled": cancelled}.items():
            if not (hook is None or callable(hook)):
                raise ValueError(f"{name} must be a function, not {hook!r}")
        indices, told = {request: index for index, request in enumerate(requests)}, dict.fromkeys(requests, 0)
        with self._runner.lock:
            dispatches = self._runner.serve(requests)
            while not (cancelled and cancelled()) and (changed := next(dispatches, None)) is not None:
                if on_token:
                    for request in changed:
                        for token in request.output[told[request] :]:
                            on_token(indices[request], token)
                        told[request] = len(request.output)
        return [request.completion() for request in requests]


def _check_options(tree: Any = None, quantize: Any = None, pack: Any = False, **others: Any) -> None:
    """Those that need no model."""
    if tree not in ("auto", None):
        checks.integer("tree, unless it is 'auto' or None,", tree, 1, MAX_NODES)
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}")
    if checks.flag("pack", pack) and quantize:
        raise ValueError("pack keeps the weights exact and quantize rounds them, so choose one")
