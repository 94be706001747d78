"""Runs requests on the device, a batch at a time, dispatching rounds ahead of the results that it reads."""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import Array

from dflash_jax.decoding import Caches, DecodeState
from dflash_jax.decoding.state import pages_needed
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.programs import Programs, read_report
from dflash_jax.engine.request import Request
from dflash_jax.sampling import SamplingParams, Settings
from pallas_kernels.backend import on_gpu


class Runner:
    def __init__(
        self, programs: Programs, limits: Limits, make_settings: Callable[[Sequence[SamplingParams]], Settings]
    ) -> None:
        self.programs, self.limits, self._make_settings = programs, limits, make_settings
        self.lock = threading.RLock()
        self._models = programs.target, programs.drafter
        self._caches: Caches | None = None
        self._owner: object = None
        # A CPU does the work on the host's own cores, so a round past the end would be pure loss.
        self._dispatch_ahead = 2 if on_gpu() else 1
        caches = jax.eval_shape(lambda: Caches.empty(*self._models, 1, limits.page_size))
        programs.check(self._state([], 1, caches))

    def serve(self, requests: Sequence[Request]) -> Iterator[None]:
        """Finishes the requests, yielding whenever some have grown. The caller holds `lock` while this runs."""
        batches = self._divide(requests)
        # One size for the whole call: a short batch is cheaper than another compilation.
        size = self.limits.batch_bucket(max(map(len, batches), default=1))
        for batch in batches:
            while unfinished := [request for request in batch if request.running]:
                yield from self._serve_batch(unfinished, size, requests)

    def warmup(self, batch: int, prompt_length: int) -> None:
        size = self.limits.batch_bucket(batch)
        chunks = {self.limits.chunk_bucket(size, length) for length in range(1, prompt_length + 1)}
        self.programs.compile(self._state([], size, self._pools()), chunks)

    def _divide(self, requests: Sequence[Request]) -> list[list[Request]]:
        """In order, into batches that fit `max_batch` and the pool."""
        batches: list[list[Request]] = []
        free = 0
        for request in filter(lambda request: request.running, requests):
            pages = pages_needed(len(request.prompt), request.params.max_new_tokens, self.limits.page_size)
            if pages > free or len(batches[-1]) == self.limits.max_batch:
                batches.append([])
                free = self.limits.pages
            batches[-1].append(request)
            free -= pages
        return batches

    def _serve_batch(self, batch: list[Request], size: int, call: Sequence[Request]) -> Iterator[None]:
        """Stops early if another call takes the pools while this one is paused; `serve` then starts it again."""
        self._owner = turn = object()
        state = self._state(batch, size, self._pools())
        longest = max(len(request.prompt) + len(request.output) for request in batch)
        chunk = self.limits.chunk_bucket(size, longest)
        if seconds := self.programs.compile(state, [chunk]):
            for request in call:
                request.compile_seconds += seconds * request.running

        prefills = [self.programs.prefill(size, chunk)] * -(-longest // chunk)
        # Every round emits a token, so no more than this can be needed.
        most_bursts = -(-(max(request.budget for request in batch) - 1) // self.programs.burst)
        schedule = itertools.chain(prefills, itertools.repeat(self.programs.rounds(size), most_bursts))
        in_flight: collections.deque[Array] = collections.deque()
        while self._owner is turn and any(request.running for request in batch):
            for program in itertools.islice(schedule, self._dispatch_ahead - len(in_flight)):
                state, report = program(state)
                self._caches = state.caches
                report.copy_to_host_async()
                in_flight.append(report)
            grew = False
            for row, tokens, status in read_report(in_flight.popleft()):
                batch[row].record(tokens, status)
                grew = True
            if grew:
                yield

    def _pools(self) -> Caches:
        """The pools from the last batch, or new ones if an interrupt fell between donating and getting them back."""
        if self._caches is None or any(pool.is_deleted() for pool in jax.tree.leaves(self._caches)):
            self._caches = Caches.empty(*self._models, self.limits.pages, self.limits.page_size)
        return self._caches

    def _state(self, batch: list[Request], size: int, caches: Caches) -> DecodeState:
        """Noise goes by position, so a request resumes with its output so far as more prompt."""
        idle = size - len(batch)
        prompts = [request.prompt + request.output for request in batch] + [[0]] * idle
        params = [dataclasses.replace(request.params, max_new_tokens=request.budget) for request in batch]
        settings = self._make_settings(params + [SamplingParams(max_new_tokens=0)] * idle)
        return DecodeState.create(*self._models, prompts, settings, max_context=self.limits.max_context, caches=caches)
