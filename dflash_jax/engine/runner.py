"""Runs requests on the device, a batch at a time, dispatching rounds ahead of the results that it reads."""

import collections
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from dflash_jax.decoding import Caches, DecodeState
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.pacer import Pacer
from dflash_jax.engine.plan import Plan, TreeOption
from dflash_jax.engine.programs import Programs, Stage, read_report
from dflash_jax.engine.request import Request
from dflash_jax.sampling import SamplingParams, Status
from pallas_kernels.backend import on_gpu


class Runner:
    """`sampler_options` go to `SamplerState.create`."""

    def __init__(self, programs: Programs, limits: Limits, tree: TreeOption, **sampler_options: Any) -> None:
        self.programs, self.limits, self._sampler_options = programs, limits, sampler_options
        self.lock = threading.RLock()
        self._models = programs.target, programs.drafter
        self._caches: Caches | None = None
        self._owner: object = None
        self._idle = Request([0], SamplingParams(max_new_tokens=0, temperature=0, seed=0))
        # A CPU does the work on the host's own cores, so a round past the end would be pure loss.
        self._dispatch_ahead = 2 if on_gpu() else 1
        caches = jax.eval_shape(lambda: Caches.empty(*self._models, 1, limits.page_size))
        self._plan = Plan.of(*self._models, self._state([], 1, caches), tree)

    def serve(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Finishes the requests, yielding those that took part in each dispatch. The caller holds `lock` meanwhile."""
        batches = self._divide(requests)
        # One size for the whole call: a short batch is cheaper than another compilation.
        size = self.limits.batch_bucket(max(map(len, batches), default=1))
        for batch in batches:
            while unfinished := [request for request in batch if request.running]:
                yield from self._serve_batch(unfinished, size, requests)

    def warmup(self, like: Request, batch: int, prompt_length: int) -> None:
        state = self._state([like], self.limits.batch_bucket(batch), self._pools())
        chunks = {self.limits.chunk_bucket(len(state.table.lengths), n) for n in range(1, prompt_length + 1)}
        rounds = self._plan.stages(len(state.table.lengths), like.params.has_grammar)
        self.programs.compile(state, [Stage("prefill", chunk) for chunk in chunks] + rounds)

    def _divide(self, requests: Sequence[Request]) -> list[list[Request]]:
        """In order, into batches that fit `max_batch` and the pool."""
        batches: list[list[Request]] = []
        free = 0
        for request in filter(lambda request: request.running, requests):
            pages = request.pages(self.limits.page_size)
            if pages > free or len(batches[-1]) == self.limits.max_batch:
                batches.append([])
                free = self.limits.pages
            batches[-1].append(request)
            free -= pages
        return batches

    def _serve_batch(self, batch: list[Request], size: int, call: Sequence[Request]) -> Iterator[list[Request]]:
        """Stops early if another call takes the pools while this one is paused; `serve` then starts it again."""
        self._owner = turn = object()
        state, grammar = self._state(batch, size, self._pools()), any(request.grammar for request in batch)
        chunk = self.limits.chunk_bucket(len(state.table.lengths), max(request.length for request in batch))
        prefill, rounds = Stage("prefill", chunk), self._plan.stages(len(state.table.lengths), grammar)
        if seconds := self.programs.compile(state, [prefill, *rounds]):
            for request in call:
                request.compile_seconds += seconds * request.running

        pacer = Pacer(self._plan.costs, len(state.table.lengths), batch, rounds)
        # A grammar's masks need the last round's tokens.
        schedule, ahead = self._dispatch(batch, state, prefill, pacer), 1 if grammar else self._dispatch_ahead
        in_flight: collections.deque[tuple[Stage, Array]] = collections.deque()
        while self._owner is turn and (running := [request for request in batch if request.running]):
            in_flight.extend(itertools.islice(schedule, ahead - len(in_flight)))
            stage, report = in_flight.popleft()
            for results in read_report(report):
                pacer.record(stage, [len(each.tokens) for each in results[: len(batch)]])
                for request, each in zip(batch, results, strict=False):
                    # The device knows nothing of stop strings.
                    if request.running and (each.tokens or each.status != Status.RUNNING):
                        request.record(*each)
            yield running

    def _dispatch(
        self, batch: list[Request], state: DecodeState, prefill: Stage, pacer: Pacer
    ) -> Iterator[tuple[Stage, Array]]:
        """Each turn dispatches one stage, and yields its report without waiting for it."""

        def advance(stage: Stage, *inputs: Any) -> list[Any]:
            nonlocal state
            state, *results = self.programs.run(stage, state, *inputs)
            self._caches = state.caches
            results[0].copy_to_host_async()
            return results

        size, words = state.sampler.settings.allowed.shape
        # Every round emits a token, so no more than this can be needed.
        left = max(request.budget - (not request.output) for request in batch)
        root = np.zeros((size, 1), int)
        first_mask = _masks(batch, root, root, words)[:, 0]
        for _ in range(0, max(request.length for request in batch), prefill.rows or 1):
            yield prefill, advance(prefill, first_mask)[0]
        tree: Any = None
        proposed = None
        while left > 0:
            stage = pacer.choose()
            left -= stage.rounds
            if stage.name == "rounds":
                yield stage, advance(stage)[0]
                continue
            if stage != proposed:
                tree = self.programs.run(Stage("propose", stage.rows), state)
            tokens, parents = jax.device_get((tree.tokens, tree.parents))
            (report, tree), proposed = advance(stage, tree, _masks(batch, tokens, parents, words)), stage
            yield stage, report

    def _pools(self) -> Caches:
        """The pools from the last batch, or new ones if an interrupt fell between donating and getting them back."""
        if self._caches is None or any(pool.is_deleted() for pool in jax.tree.leaves(self._caches)):
            self._caches = Caches.empty(*self._models, self.limits.pages, self.limits.page_size)
        return self._caches

    def _state(self, batch: list[Request], size: int, caches: Caches) -> DecodeState:
        rows = batch + [self._idle] * (size - len(batch))
        return DecodeState.create(
            *self._models,
            [request.prompt for request in rows],
            [request.params for request in rows],
            negative_prompts=[request.negative for request in rows],
            outputs=[request.output for request in rows],
            max_context=self.limits.max_context,
            caches=caches,
            **self._sampler_options,
        )


def _masks(batch: list[Request], tokens: np.ndarray, parents: np.ndarray, words: int) -> np.ndarray:
    """What each row's grammar allows after each node."""
    masks = np.full((*tokens.shape, words), -1, np.int32)
    for request, mask, *draft in zip(batch, masks, tokens, np.broadcast_to(parents, tokens.shape), strict=False):
        if request.grammar and request.running:
            mask[:] = request.grammar.masks(request.output, *(each.tolist() for each in draft))
    return masks
