"""Runs requests on the device, a batch at a time, dispatching rounds ahead of the results that it reads."""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState
from dflash_jax.decoding.state import pages_needed
from dflash_jax.drafters import Drafter
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.request import Request
from dflash_jax.models import Target
from dflash_jax.sampling import AcceptRule, SamplingParams, Settings, Status, Verdict
from pallas_kernels.backend import on_gpu

type Program = Callable[[Target, Drafter, DecodeState], tuple[DecodeState, Verdict]]


@dataclasses.dataclass(eq=False)
class Runner:
    target: Target
    drafter: Drafter
    limits: Limits
    nodes: int | None
    accept_rule: AcceptRule
    make_settings: Callable[[Sequence[SamplingParams]], Settings]

    def __post_init__(self) -> None:
        self.lock = threading.RLock()
        self._programs: dict[tuple[int, int | None], Program] = {}
        self._caches: tuple[Any, Any] | None = None
        self._owner: object = None
        # A CPU does the work on the host's own cores, so a round past the end would be pure loss.
        self._rounds_ahead = 2 if on_gpu() else 1
        # Tracing now reports a drafter or node count that cannot work, before any request.
        caches = jax.eval_shape(lambda: decoding.empty_caches(self.target, self.drafter, 1, self.limits.page_size))
        propose = functools.partial(decoding.propose, nodes=self.nodes)
        jax.eval_shape(propose, self.target, self.drafter, self._state([], 1, caches))

    def serve(self, requests: Sequence[Request]) -> Iterator[None]:
        """Finishes the requests, yielding whenever some have grown. The caller holds `lock` while this runs."""
        waiting = collections.deque(request for request in requests if request.running)
        # One size for the whole call: a short last batch is cheaper than another compilation.
        size = self.limits.batch_bucket(len(waiting) or 1)
        while waiting:
            batch = self._admit(waiting)
            yield from self._serve_batch(batch, size, waiting)
            waiting.extendleft(request for request in reversed(batch) if request.running)

    def warmup(self, batch: int, prompt_length: int) -> None:
        size = self.limits.batch_bucket(batch)
        chunks = {self.limits.chunk_bucket(size, length) for length in range(1, prompt_length + 1)}
        self._compile(self._state([], size, self._pools()), [None, *chunks])

    def _admit(self, waiting: collections.deque[Request]) -> list[Request]:
        batch: list[Request] = []
        free = self.limits.pages
        while waiting and len(batch) < self.limits.max_batch:
            free -= pages_needed(len(waiting[0].prompt), waiting[0].params.max_new_tokens, self.limits.page_size)
            if free < 0:
                break
            batch.append(waiting.popleft())
        return batch

    def _serve_batch(self, batch: list[Request], size: int, waiting: Sequence[Request]) -> Iterator[None]:
        """Stops early if another call takes the pools while this one is paused; `serve` then starts it again."""
        self._owner = turn = object()
        state = self._state(batch, size, self._pools())
        longest = max(len(request.prompt) + len(request.output) for request in batch)
        chunk = self.limits.chunk_bucket(size, longest)
        if seconds := self._compile(state, [chunk, None]):
            for request in (*batch, *waiting):
                request.compile_seconds += seconds

        chunks_left = -(-longest // chunk)
        in_flight: collections.deque[Verdict] = collections.deque()
        while self._owner is turn and any(request.running for request in batch):
            while len(in_flight) < self._rounds_ahead:
                state, verdict = self._programs[size, chunk if chunks_left > 0 else None](self.target, self.drafter, state)
                self._caches, chunks_left = (state.target_cache, state.drafter_cache), chunks_left - 1
                in_flight.append(jax.copy_to_host_async(verdict))
            verdict = jax.device_get(in_flight.popleft())
            for request, tokens, count, status in zip(batch, verdict.tokens, verdict.counts, verdict.status, strict=False):
                if request.running:
                    request.record(tokens[:count].tolist(), Status(int(status)))
            if verdict.counts.any():
                yield

    def _pools(self) -> tuple[Any, Any]:
        """The pools from the last batch, or new ones if an interrupt fell between donating and getting them back."""
        if self._caches is None or any(pool.is_deleted() for pool in jax.tree.leaves(self._caches)):
            self._caches = decoding.empty_caches(self.target, self.drafter, self.limits.pages, self.limits.page_size)
        return self._caches

    def _state(self, batch: list[Request], size: int, caches: tuple[Any, Any]) -> DecodeState:
        """Noise goes by position, so a request resumes with its output so far as more prompt."""
        idle = size - len(batch)
        prompts = [request.prompt + request.output for request in batch] + [[0]] * idle
        params = [dataclasses.replace(request.params, max_new_tokens=request.budget) for request in batch]
        settings = self.make_settings(params + [SamplingParams(max_new_tokens=0)] * idle)
        sizes = {"max_context": self.limits.max_context, "page_size": self.limits.page_size}
        return DecodeState.create(self.target, self.drafter, prompts, settings, caches=caches, **sizes)

    def _compile(self, state: DecodeState, chunks: list[int | None]) -> float:
        """Readies prefill for each chunk size, and the round for None. Returns the seconds that took."""
        size, started = len(state.tokens), time.perf_counter()
        if not (missing := [chunk for chunk in chunks if (size, chunk) not in self._programs]):
            return 0.0
        with ThreadPoolExecutor() as pool:
            compiling = [pool.submit(self._lower(state, chunk).compile) for chunk in missing]
            self._programs |= {(size, chunk): done.result() for chunk, done in zip(missing, compiling, strict=True)}
        return time.perf_counter() - started

    def _lower(self, state: DecodeState, chunk: int | None) -> jax.stages.Lowered:
        if chunk is None:
            function = functools.partial(decoding.step, nodes=self.nodes, accept_rule=self.accept_rule)
        else:
            function = functools.partial(decoding.prefill, chunk=chunk)
        return jax.jit(function, donate_argnums=2).lower(self.target, self.drafter, state)
