"""The front door: prompts in, completions out."""

import dataclasses
import functools
import gc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from jax.sharding import Mesh
from jax.typing import DTypeLike

from dflash_jax import checks
from dflash_jax.attention import PAGE_SIZE
from dflash_jax.capture import Capture
from dflash_jax.drafters import Drafter
from dflash_jax.drafters.choice import choose_drafter
from dflash_jax.engine.call import Call, Cancelled, OnToken
from dflash_jax.engine.completion import Completion
from dflash_jax.engine.intake import Intake, Negatives, Params, Prompt
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.options import check_options, check_parts
from dflash_jax.engine.plan import TreeOption
from dflash_jax.engine.recorder import Recorder
from dflash_jax.engine.request import Request
from dflash_jax.engine.runner import Runner, Stats
from dflash_jax.engine.stream import Stream
from dflash_jax.engine.text import Conversation, Tokenizer
from dflash_jax.models import Target, fingerprint, load_target, mesh_of, pack_target, quantize_target
from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.sampling import AcceptRule, SamplingParams, accept_equal
from dflash_jax.sampling.state import one_each
from dflash_jax.sharding import placed
from pallas_kernels import Implementation


class Engine:
    """Generates from a target, faster with a drafter, and with the same text.

    Args:
        target: The model, such as one from `load_target`.
        drafter: None decodes plainly.
        name: The target's hub id or folder, which captures and trained drafters record.
        tokenizer: A transformers tokenizer, or another engine's. Without one,
            prompts are ids and completions have no text.
        generation_config: The model's `generation_config.json`: its stop tokens and default settings.
        tree: Nodes to verify in a round, the anchor included. "auto" chooses round by round, down to plain decoding.
            None takes the drafter's own proposal: for DFlash, its whole block as a chain. DeepSeek-V4 verifies
            only chains, and takes no count.
        quantize: "int8" rounds the target's weights to 8 bits. This is lossy: it changes the text.
        pack: Keeps the target's bfloat16 weights in 12 bits, exactly. One request then decodes faster, and prefill and
            batches are slower.
        accept_rule: Decides which draft nodes stand. Only the default is sure to keep the target's text.
        implementation: The sampler's, "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
        max_batch: The most requests that run together.
        max_context: The most tokens in a prompt and its output together.
        prefill_chunk: Prompt tokens in one pass, shared among the batch's rows.
        kv_tokens: The capacity of the device's KV pool.
        page_size: Tokens in a page of the pool.
        prefix_cache: Whether a request reuses the pages of an earlier text that starts as its own does. By
            default it does, if the model's pages hold all that it needs, which DeepSeek-V4's do not.
        offload: Whether a request that outgrows the device's pool moves to one in pinned host memory.
        host_tokens: The capacity of that pool.
        offload_block: Tokens of a layer that cross to the device at once.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        *,
        name: str = "an unnamed model",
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
        prefix_cache: bool | None = None,
        offload: bool = False,
        host_tokens: int | None = None,
        offload_block: int | None = None,
    ) -> None:
        drafter = Drafter() if drafter is None else drafter
        check_options(tree, quantize, pack)
        check_parts(target, drafter, accept_rule, tree)
        self.name = str(name)
        self._checkpoint: Checkpoint | None = None
        if quantize:  # It stays the same model.
            self.fingerprint = fingerprint(target)
        target = quantize_target(target) if quantize else pack_target(target) if pack else target
        # Under another rule the tree shapes the text, which must not depend on a request's neighbours.
        self._tree = None if tree == "auto" and accept_rule is not accept_equal else tree
        self._accept_rule = accept_rule
        self.interrupted: list[Completion] = []
        self.mesh = mesh_of(target)
        prepared = placed(drafter.prepare(target), self.mesh)
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer(tokenizer)
        self.generation_config = dict(generation_config or {})
        sizes: dict[str, Any] = {
            "max_batch": max_batch,
            "max_context": max_context,
            "prefill_chunk": prefill_chunk,
            "kv_tokens": kv_tokens,
            "page_size": page_size,
            "prefix_cache": prefix_cache,
            "offload": offload,
            "host_tokens": host_tokens,
            "offload_block": offload_block,
        }
        self._options = sizes | {"tree": tree, "accept_rule": accept_rule, "implementation": implementation}
        nodes = self.tree if isinstance(self.tree, int) else 1 if self.tree else 16
        self.limits = Limits.choose(target, prepared, nodes=nodes, **sizes)
        self._intake = Intake(self.tokenizer, self.generation_config, self.limits, len(target.embedding))
        self._models: tuple[Target, Drafter] | None = target, drafter
        self._news: dict[Request, None] = {}
        self.sampler_options: dict[str, Any] = {
            "eos_token_ids": self._intake.eos,
            "real_tokens": self._intake.real_tokens,
            "implementation": implementation,
        }
        self._runner = Runner(target, prepared, accept_rule, self.limits, self.tree, **self.sampler_options)

    @classmethod
    def from_pretrained(
        cls,
        model: Source | Checkpoint,
        *,
        drafter: Source | Drafter | None = "auto",
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        **options: Any,
    ) -> Self:
        """Loads a hub id or folder.

        Args:
            model: A Llama, Qwen2, Qwen3 or DeepSeek-V4 checkpoint.
            drafter: A DFlash hub id or folder, "ngram", "mtp" for DeepSeek-V4's own head, an object, or None. "auto" is
                the bundled drafter for SmolLM2-135M-Instruct, and n-gram for other models.
            dtype: "bfloat16" (the default on a GPU) or "float32", the exact mode.
            implementation: "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
            mesh: Devices on one axis, which divide each layer among them. Each is sent only its part.
            **options: As for `Engine`.
        """
        inspect.signature(cls).bind(None, **options)  # A misspelt option should not wait for the weights.
        check_options(**options)
        checkpoint = Checkpoint.of(model)
        target = load_target(checkpoint, dtype=dtype, implementation=implementation, mesh=mesh)
        drafter = choose_drafter(drafter, target, checkpoint, lambda: fingerprint(target), implementation)
        files: dict[str, Any] = {
            "name": checkpoint.name,
            "tokenizer": None if "tokenizer" in options else Tokenizer.load(checkpoint.folder),
            "generation_config": checkpoint.generation_config(),
        }
        engine = cls(target, drafter, implementation=implementation, **files | options)
        engine._checkpoint = checkpoint
        return engine

    def with_drafter(self, drafter: Source | Drafter | None, **options: Any) -> Self:
        """A second engine on this one's weights and options, with a drafter as for `from_pretrained`.

        `options` replace this engine's. Each of the two has its own KV pool, and can be closed alone.
        """
        if forms := options.keys() & {"dtype", "mesh", "quantize", "pack"}:
            raise ValueError(f"with_drafter shares this engine's weights, so it cannot take {forms.pop()}")
        files = {"name": self.name, "tokenizer": self.tokenizer, "generation_config": self.generation_config}
        inherited = files | self._options | ({"tree": "auto"} if drafter is None else {})
        if options.get("offload") is False:
            inherited |= {"host_tokens": None, "offload_block": None}
        options = inherited | options
        target, implementation = self.target, options["implementation"]
        drafter = choose_drafter(drafter, target, self._checkpoint, lambda: self.fingerprint, implementation)
        # A pool's default size is a share of the free memory, so no earlier one may be left waiting for its own.
        if options["kv_tokens"] is None:
            self._runner.allocate()
        engine = type(self)(target, drafter, **options)
        engine._runner.allocate()
        engine._checkpoint = self._checkpoint
        if "fingerprint" in vars(self):  # A quantized target no longer has the weights to work it out from.
            engine.fingerprint = self.fingerprint
        return engine

    def generate(
        self,
        prompts: Sequence[Prompt],
        params: Params = None,
        *,
        negative_prompts: Negatives = None,
        capture: Source | Capture | None = None,
        on_token: OnToken = None,
        cancelled: Cancelled = None,
        progress: bool | None = None,
    ) -> list[Completion]:
        """Continues raw texts or id lists.

        Args:
            prompts: Each is checked before any runs.
            params: One for all, or one each. None takes the model's own.
            negative_prompts: For guidance: one for each prompt, or None where `guidance_scale` is 1.
            capture: A folder or a `Capture`, to keep each request's tokens and the target's states for training.
            on_token: Called with the prompt's index and the token id, for each output token in order.
            cancelled: Asked before each step. Once it is true, unfinished requests end with what they have.
            progress: Whether to show a bar. By default a terminal or notebook gets one, once several prompts take long.
        """
        call = Call(on_token, cancelled, progress)
        return self._complete(call, self._requests(prompts, params, negative_prompts, self._intake.prepare), capture)

    def chat(
        self,
        conversations: Sequence[Conversation],
        params: Params = None,
        *,
        negative_prompts: Negatives = None,
        capture: Source | Capture | None = None,
        on_token: OnToken = None,
        cancelled: Cancelled = None,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for lists of messages. `options`, such as `enable_thinking=False`, go to the chat template."""
        call, render = Call(on_token, cancelled, progress), functools.partial(self._intake.render, **options)
        return self._complete(call, self._requests(conversations, params, negative_prompts, render), capture)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        negative_prompt: Prompt | Conversation | None = None,
        **options: Any,
    ) -> Stream:
        """Pieces of text as they come, for a raw prompt, or for a conversation with its template `options`."""
        self._intake.require_tokenizer()
        request = self._request(prompt, params, negative_prompt, options)
        return Stream(self._runner, request)

    def submit(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        negative_prompt: Prompt | Conversation | None = None,
        **options: Any,
    ) -> Request:
        """Checks and queues a raw prompt, or a conversation with its template `options`. `step` does the work."""
        request = self._request(prompt, params, negative_prompt, options)
        self._runner.submit([request], self._news)
        return request

    def step(self) -> list[Request]:
        """Some prefill and a burst of rounds. Returns the submitted requests that have since grown or ended."""
        return self._runner.step(self._news)

    def cancel(self, request: Request) -> None:
        """Ends a submitted request with what it has, and frees its pages. One that has ended stays as it is."""
        if not isinstance(request, Request) or request.news is not self._news:
            raise ValueError(f"cancel takes a request that this engine's submit returned, not {request!r}")
        self._runner.cancel([request])

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do, or a request to return."""
        stats = self.stats()
        return bool(stats.waiting or stats.running or self._news)

    def stats(self) -> Stats:
        return self._runner.stats()

    def clear_prefix_cache(self) -> None:
        self._runner.clear_prefix_cache()

    def encode(self, prompt: Prompt | Conversation, /, **options: Any) -> Sequence[int]:
        """The ids of a raw prompt, or of a conversation with its template `options`."""
        return self._intake.encode([self._intake.prepare(prompt, **options)])[0]

    def warmup(
        self,
        batch: int = 1,
        prompt_length: int | None = None,
        params: SamplingParams | None = None,
        capture: Source | Capture | None = None,
    ) -> None:
        """Compiles what up to `batch` prompts need to run together, at up to `prompt_length` tokens (default: any).

        `params` matter only if they have guidance, a grammar or narrow allowed ranges, which take other programs, and
        for whether such a request can need offload. A `capture` takes other programs too.
        """
        longest = (
            self.limits.max_context if prompt_length is None else checks.integer("prompt_length", prompt_length, 1)
        )
        budget = self.generation_config.get("max_new_tokens") or SamplingParams.max_new_tokens
        [params] = one_each(params or SamplingParams(max_new_tokens=budget), 1)
        like = self._intake.request([0], dataclasses.replace(params, max_new_tokens=1, min_new_tokens=0), [0])
        like.recorder = self._recorder(capture)
        self._runner.warmup(like, checks.integer("batch", batch, 1), longest, params.max_new_tokens)
        gc.collect()  # Tracing leaves so many objects that the next call would set off a full collection.

    def close(self) -> None:
        """Cancels every request, frees the pools, and lets go of the weights and programs."""
        self._runner.close()
        self._models = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def target(self) -> Target:
        return self._require_models()[0]

    @property
    def drafter(self) -> Drafter:
        return self._require_models()[1]

    @property
    def accept_rule(self) -> AcceptRule:
        """Like the drafter and the tree it is compiled in, so another takes `with_drafter`."""
        return self._accept_rule

    @property
    def tree(self) -> TreeOption:
        return self._tree

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the target as it was loaded."""
        return fingerprint(self.target)

    def _require_models(self) -> tuple[Target, Drafter]:
        if self._models is None:
            raise RuntimeError("this engine is closed")
        return self._models

    def _requests(
        self, prompts: Sequence[Any], params: Params, negatives: Negatives, prepare: Callable[[Any], Any]
    ) -> list[Request]:
        self._require_models()
        try:
            return self._intake.requests(prompts, params, negatives, prepare)
        except KeyboardInterrupt:
            self.interrupted = []  # An earlier call's would pass for this one's.
            raise

    def _request(self, prompt: Any, params: SamplingParams | None, negative: Any, options: dict[str, Any]) -> Request:
        return self._requests([prompt], params, [negative], functools.partial(self._intake.prepare, **options))[0]

    def _recorder(self, capture: Source | Capture | None) -> Recorder | None:
        if capture is None:
            return None
        return Recorder.of(capture, self.target, self.drafter, self.name, self.fingerprint)

    def _complete(self, call: Call, requests: list[Request], capture: Source | Capture | None) -> list[Completion]:
        recorder = self._recorder(capture)
        for request in requests:
            request.recorder = recorder
        try:
            completions = call.run(self._runner, requests)
            return recorder.close(requests, completions) if recorder else completions
        except BaseException as error:
            self._runner.cancel(requests)
            self.interrupted = [request.completion() for request in requests]
            error.add_note("engine.interrupted holds what each prompt of this call had produced.")
            if recorder:
                self.interrupted = recorder.close(requests, self.interrupted)
            raise
