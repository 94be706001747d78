"""The engine's schedulers, one for each pool, behind one lock and safe to interrupt."""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal

import jax

from dflash_jax.decoding import Caches
from dflash_jax.decoding.state import pages_needed
from dflash_jax.drafters import Drafter
from dflash_jax.engine.batch import Batch
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.plan import Plan, TreeOption
from dflash_jax.engine.programs import Programs
from dflash_jax.engine.request import Request
from dflash_jax.engine.scheduler import Scheduler
from dflash_jax.models import Target
from dflash_jax.sampling import AcceptRule


@dataclasses.dataclass(frozen=True)
class Stats:
    """An engine's load, over both of its pools.

    Attributes:
        waiting: Requests in the queue.
        running: Requests that hold pages.
        pages: All that there are.
        free_pages: Those that no request holds, whether or not they keep a prefix.
        preemptions: How often a request has given up its pages, to resume later.
    """

    waiting: int
    running: int
    pages: int
    free_pages: int
    preemptions: int


def _changing[**P, R](method: Callable[Concatenate["Runner", P], R]) -> Callable[Concatenate["Runner", P], R]:
    """Not a context manager, whose own entry and exit an interrupt could split."""

    @functools.wraps(method)
    def change(runner: "Runner", /, *arguments: P.args, **options: P.kwargs) -> R:
        with runner.lock:
            runner._open()
            if (before := runner._books) == "changing":
                raise RuntimeError("inside a step, as from a signal handler, an engine can only cancel or give stats")
            try:
                runner._books = "changing"
                runner._catch_up(before == "interrupted")
                result = method(runner, *arguments, **options)
                runner._books = "sound"
            except BaseException:
                runner._books = "interrupted"
                raise
        return result

    return change


class Runner:
    """`sampler` options go to `SamplerState.on_host`."""

    def __init__(
        self, target: Target, drafter: Drafter, rule: AcceptRule, limits: Limits, tree: TreeOption, **sampler: Any
    ) -> None:
        self.lock = threading.RLock()
        # The garbage collector adds to these, at any moment.
        self.abandoned: collections.deque[Request] = collections.deque()
        self.schedulers: list[Scheduler] = []
        self._books: Literal["sound", "changing", "interrupted"] = "sound"
        self._rescued: list[Request] = []
        # The parts must not refer back to the runner, or dropping an engine would not free its pools at once.
        waits = functools.partial(_charge_compilation, weakref.ref(self))

        def batch(limits: Limits) -> Batch:
            sizes = target, drafter, limits.pages, limits.page_size
            pools = functools.partial(Caches.empty, *sizes, slots=limits.slots)
            if block := limits.offload_block:
                pools = functools.partial(Caches.on_host, *sizes, block=block)
            return Batch(Programs(target, drafter, rule, waits), limits, pools, **sampler)

        resident = batch(limits)
        caches = jax.eval_shape(lambda: Caches.empty(target, drafter, 1, limits.page_size))
        plan = Plan.of(target, drafter, resident.rows(1, 1, {}).replace(caches=caches), tree)
        if limits.offload:
            far = plan.offloaded(limits.pages * limits.page_size)
            self.schedulers.append(Scheduler(batch(limits.offload), far, limits.offload, overflow=None))
        self.schedulers.insert(0, Scheduler(resident, plan, limits, overflow=next(iter(self.schedulers), None)))

    @property
    def requests(self) -> list[Request]:
        """Every one that has not ended, the oldest of each pool first."""
        return [request for each in self.schedulers for request in (*each.admitted, *each.waiting) if request.running]

    @_changing
    def submit(self, requests: Sequence[Request], news: dict[Request, None]) -> None:
        """Each will enter itself in `news` when it grows or ends."""
        for request in requests:
            request.news = news
            if request.running:
                self.schedulers[0].submit(request)
            else:
                news[request] = None

    @_changing
    def step(self, news: dict[Request, None]) -> list[Request]:
        """Advances every request, and takes those that are in `news`."""
        for scheduler in self.schedulers:
            scheduler.step()
        for request in (changed := list(news)):
            del news[request]  # Not `clear`, for a signal handler's cancel may have just added one.
        return changed

    def cancel(self, requests: Sequence[Request]) -> None:
        """From a finalizer or a signal handler that runs inside a step, the pages return at the next change."""
        with self.lock:
            self.abandoned.extend(requests)
            for request in requests:
                request.mark_cancelled()
            if self.schedulers and self._books != "changing":
                self._settle()

    def warmup(self, like: Request, batch: int, prompt_length: int, budget: int) -> None:
        with self.lock:
            resident, *offloaded = self._open()
            capacity = resident.pages.count * resident.pages.size
            resident.warmup(like, batch, min(prompt_length, capacity))
            if pages_needed(prompt_length, budget, resident.pages.size) * len(like.branches) > resident.pages.count:
                for scheduler in offloaded:
                    scheduler.warmup(like, batch, prompt_length)

    def allocate(self) -> None:
        """Makes the device's pool now rather than at its first use."""
        with self.lock:
            jax.block_until_ready(self._open()[0].batch.pools)

    def stats(self) -> Stats:
        with self.lock:
            if self._books != "changing":
                self._settle()
            counts = [
                (len(each.waiting), len(each.admitted), each.pages.count, each.pages.free, each.preemptions)
                for each in self.schedulers
            ]
        return Stats(*map(sum, zip(*counts, strict=True)))

    @_changing
    def clear_prefix_cache(self) -> None:
        for scheduler in self.schedulers:
            scheduler.pages.forget_all()

    def close(self) -> None:
        with self.lock:
            for request in self._rescued + self.requests:
                request.mark_cancelled()
            closing, self.schedulers = self.schedulers, []
            for scheduler in closing:
                scheduler.batch.close()

    def _open(self) -> list[Scheduler]:
        if not self.schedulers:
            raise RuntimeError("this engine is closed")
        return self.schedulers

    @_changing
    def _settle(self) -> None:
        """Like any change, this first applies those that were put off."""

    def _catch_up(self, interrupted: bool) -> None:
        """An exception can leave the books half written, so the next change starts from the requests alone."""
        if interrupted:
            self._rescued = list(dict.fromkeys(self._rescued + self.requests))
            for scheduler in self.schedulers:
                scheduler.reset()
            for request in filter(lambda request: request.running, self._rescued):
                if request.transcript:
                    request.transcript.restart()  # It may have read tokens that were never recorded.
                self.schedulers[0].submit(request)
            self._rescued = []
        while self.abandoned:
            self.abandoned[0].mark_cancelled()
            for scheduler in self.schedulers:
                scheduler.remove(self.abandoned[0])
            self.abandoned.popleft()


def _charge_compilation(runner: "weakref.ref[Runner]", seconds: float) -> None:
    for request in owner.requests if (owner := runner()) else ():
        request.compile_seconds += seconds
