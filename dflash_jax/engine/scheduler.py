"""Continuous batching over one pool: who is admitted, who is prefilled next, and who gives way when pages run out."""

import collections
import functools
import itertools
from collections.abc import Sequence

from dflash_jax.engine.batch import Batch, Flight, Layout
from dflash_jax.engine.job import Job
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.pacer import Pacer
from dflash_jax.engine.pages import Pages
from dflash_jax.engine.plan import Plan
from dflash_jax.engine.programs import Stage
from dflash_jax.engine.reports import Report
from dflash_jax.engine.request import Request
from dflash_jax.sampling import Status
from pallas_kernels.backend import on_gpu

# Passes over short prompts between two bursts of rounds. A long prompt gives way after each chunk.
_MOST_PREFILLS = 8
# While others queue, prompts wait for company until this share of the batch is idle.
_IDLE_SHARE = 1 / 16
# The most steps that they wait so, and the most passes in a row that the oldest prompt yields to shorter ones.
_PATIENCE = 4
# A batch shrinks once its idle slots have cost as much as rebuilding it, or compiling for it, would.
_REBUILD_SECONDS, _REBUILD_ROW_SECONDS, _COMPILE_SECONDS = 0.01, 1e-4, 10.0


class Scheduler:
    """Admits in order of arrival, and preempts the latest. `overflow` takes a request that outgrows the whole pool."""

    def __init__(self, batch: Batch, plan: Plan, limits: Limits, overflow: "Scheduler | None") -> None:
        self.batch, self._plan, self._limits, self._overflow = batch, plan, limits, overflow
        self._stages = functools.cache(plan.stages)
        self.preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every request and page."""
        self.batch.reset()
        self.pages = Pages(self._limits.pages, self._limits.page_size)
        # A request that moves enters its new place before it leaves the old, so that an interrupt cannot lose it.
        self.waiting: collections.OrderedDict[Request, Job] = collections.OrderedDict()
        self.admitted: dict[Request, Job] = {}
        self._layout, self._grammar, self._wasted_seconds = Layout(1, 1, None), False, 0.0
        self._steps_since_prefill, self._free_homes = 0, list(range(self._limits.max_batch))

    def submit(self, request: Request) -> None:
        # A page from the prefix cache comes without its states.
        job = Job(request, self.pages, shares=self._limits.prefix_cache and not request.recorder)
        if self._overflow and job.outgrows_pool(len(request.output) + 1):
            self._overflow.submit(request)
        else:
            self.waiting[request] = job

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self._release(request)

    def step(self) -> None:
        """Dispatches some prefill and a burst of rounds, and then reads what earlier steps dispatched."""
        if not (self.waiting or self.admitted):
            return
        self._admit()
        earlier = list(self.batch.flights)
        self._prefill()
        # Work dispatched ahead gains nothing on a CPU, nor with offload, whose loops hold the host until they end.
        ahead = on_gpu() and not self._limits.offload_block
        if self._grammar or not ahead:  # A grammar's masks need the last tokens.
            self._read()
        self._decode(ahead)
        self._read((earlier or list(self.batch.flights)[:-1]) if ahead else None)

    def warmup(self, like: Request, batch: int, prompt_length: int) -> None:
        limits, layout = self._limits, Layout.of(1, [like])
        sizes = {limits.batch_bucket(count) for count in range(1, batch + 1)}
        shapes = limits.prefill_shapes(layout.branches, prompt_length, together=max(sizes) > 1)
        wanted = []
        for rows, chunk in shapes:
            contexts = [limits.prefill_context(rows, chunk, longest) for longest in (1, limits.max_context)]
            wanted.append((layout._replace(size=rows), [Stage("prefill", chunk, context=each) for each in contexts]))
        for size in sizes:
            stages = self._stages(size * layout.branches, bool(like.grammar))
            joins = [Stage("join", rows) for rows, _ in shapes if size > 1 or rows == 1]
            wanted.append((layout._replace(size=size), stages + joins))
        self.batch.warmup(wanted)

    @property
    def _decoding(self) -> list[Job]:
        return [job for job in self.admitted.values() if job.decoding]

    def _admit(self) -> None:
        was_idle = not self.admitted
        others = self.admitted.values() if self.waiting and len(self.admitted) < self._limits.max_batch else ()
        growing, taken = sum(job.growing for job in others), {job.slot for job in others}
        free_slots = itertools.filterfalse(taken.__contains__, itertools.count())
        while self.waiting and len(self.admitted) < self._limits.max_batch:
            request, job = next(iter(self.waiting.items()))
            # A spare page for each that may yet need one, or the newcomer would soon be preempted.
            if job.price() + growing > self.pages.free:
                break
            self.admitted[request] = job
            del self.waiting[request]
            job.admit(next(free_slots), self._free_homes.pop())
            growing += job.growing

        self._wanted = Layout.of(self._limits.batch_bucket(len(self.admitted)), list(self.admitted))
        grammar, layout = any(request.grammar for request in self.admitted), self.batch.layout
        if layout and not was_idle and layout.covers(self._wanted):
            self._wanted = self._wanted._replace(ranges=layout.ranges)  # A narrower head is not worth compiling for.
        outdated = layout is None or (layout != self._wanted if was_idle else self._should_replace(layout))
        if outdated:
            self._read()
            for slot, job in enumerate(self.admitted.values()):
                job.slot = slot
                job.catch_up()
            self._layout, self._wasted_seconds = self._wanted, 0.0
            self.batch.build(self._layout, self._decoding)
        if outdated or was_idle or grammar != self._grammar:
            sequences, self._grammar = self._layout.sequences, grammar
            self._pacer = Pacer(self._plan.costs, sequences, self._layout.size, self._stages(sequences, grammar))
            self._pacer.start([job.slot for job in self._decoding], len(self.admitted))

    def _should_replace(self, layout: Layout) -> bool:
        wanted = self._wanted
        ready = all(self.batch.has(stage, wanted) for stage in self._stages(wanted.sequences, self._grammar))
        price = _REBUILD_SECONDS + wanted.size * _REBUILD_ROW_SECONDS + _COMPILE_SECONDS * (not ready)
        return not layout.covers(wanted) or self._wasted_seconds > price

    def _prefill(self) -> None:
        limits = self._limits
        self._steps_since_prefill += 1
        for _ in range(_MOST_PREFILLS):
            readers = [job for job in self.admitted.values() if not job.decoding]
            few = (
                self.waiting
                and self._steps_since_prefill <= _PATIENCE
                and len(readers) < _IDLE_SHARE * len(self.admitted)
            )
            if not readers or (few and sum(max(job.unread) for job in readers) < limits.prefill_chunk):
                return
            jobs, rows, chunk = self._next_pass(readers)
            joining = [job for job in jobs if job.ends_prefill(chunk)]
            needs_rounds = any(job.request.params.max_new_tokens > 1 for job in jobs)
            self.batch.prefill(jobs, rows, chunk, self._pacer.stages if needs_rounds else ())
            self._steps_since_prefill = 0
            readers[0].passed_over += 1
            for job in jobs:
                job.prefilled(chunk)
            self._pacer.start([job.slot for job in joining], len(self.admitted))
            if not joining:
                return

    def _next_pass(self, readers: list[Job]) -> tuple[list[Job], int, int]:
        """The shortest first, in the shape that reads them fastest: the jobs, its rows and its chunk."""
        for job in readers:
            job.adopt()
        readers = readers[:1] if readers[0].passed_over >= _PATIENCE else readers
        queue, claimed = [], set[bytes]()
        unread = {job: max(job.unread) for job in readers}
        for job in sorted(readers, key=unread.__getitem__):
            # One that another's pages will spare the work waits for them.
            if not claimed & (keys := {key for lease in job.leases if (key := lease.next_key)}):
                queue.append(job)
                claimed |= keys

        def speed(shape: tuple[int, int]) -> float:
            rows, chunk = shape
            tokens = sum(min(max(unread[job], 1), chunk) for job in queue[:rows])
            return tokens / self._plan.costs.prefill_seconds(rows * branches, chunk)

        limits, branches = self._limits, self._layout.branches
        shapes = limits.prefill_shapes(branches, max(job.to_read for job in queue), together=len(queue) > 1)
        alone = 1, limits.chunk_bucket(branches, queue[0].to_read)
        rows, chunk = max([alone, *(shape for shape in shapes if shape[0] > 1)], key=speed)
        return queue[:rows], rows, chunk

    def _decode(self, ahead: bool) -> None:
        jobs, costs = self._decoding, self._plan.costs
        if all(job.assured >= job.request.params.max_new_tokens for job in jobs):
            return
        slots, context = [job.slot for job in jobs], sum(job.length for job in jobs)
        stage = self._pacer.choose(slots, context)
        nodes = stage.rows or self._plan.most_nodes
        self._make_room(stage.rounds * nodes)
        if jobs := [job for job in jobs if job.decoding]:
            none_to_join = len(jobs) == len(self.admitted) and not self.waiting
            ahead = ahead and stage.name == "settle" and none_to_join and self._pacer.foresee(slots, context) == stage
            self.batch.decode(stage, jobs, stage.rounds * nodes, ahead=ahead)
            for job in jobs:
                job.assured = max(job.assured, len(job.request.output)) + stage.rounds
            now, ideal = (costs.round_seconds(each.sequences, nodes, 0) for each in (self._layout, self._wanted))
            self._wasted_seconds = self._wasted_seconds + stage.rounds * (now - ideal) if now > ideal else 0.0

    def _make_room(self, tokens: int) -> None:
        """For that many more from each decoding job, beyond all that the dispatches in flight can bring."""

        def needs() -> dict[Job, int]:
            ahead = tokens + sum(flight.most_tokens for flight in self.batch.flights)
            cramped = [job for job in self._decoding if len(job.request.output) + ahead > job.room]
            return {job: min(len(job.request.output) + ahead, job.request.params.max_new_tokens) for job in cramped}

        def short() -> bool:
            return sum(job.lacking(output) for job, output in needed.items()) > self.pages.free

        needed = needs()
        if short():
            self._read()  # Some may have ended, and the others' needs become exact.
            for job, output in needs().items():
                if self._overflow and job.outgrows_pool(output):
                    self._overflow.submit(job.request)
                    self._release(job.request)
            needed = needs()
            while short():
                self._requeue(next(reversed(self.admitted.values())))
                self.preemptions += 1
                needed = needs()
        for job, output in needed.items():
            if job.lacking(output):
                job.cover(output)
                self.batch.reseat(job.slot)

    def _read(self, only: Sequence[Flight] | None = None) -> None:
        flights = self.batch.flights
        while flights and (only is None or flights[0] in only):
            flight = flights.popleft()
            report = Report(flight.report, has_draft=flight.stage.masked)
            if flight.stage.name != "prefill":
                for emitted in report.counts.T:
                    self._pacer.record(flight.stage, emitted)
            for row, job in flight.jobs.items():
                if self.admitted.get(job.request) is job:
                    self._record(job, report, row)

    def _record(self, job: Job, report: Report, row: int) -> None:
        # A NaN spreads to earlier rows of its chunk, so one in a borrowed page may be another text's.
        request, spoilt = job.request, report.endings[row] == Status.NOT_FINITE
        if spoilt and job.borrowed:
            self._requeue(Job(request, self.pages, shares=False), spoilt=True)
            return
        if not request.finish_reason:
            report.tell(row, request)
        if request.finish_reason:
            self._release(request, spoilt=spoilt)

    def _requeue(self, job: Job, *, spoilt: bool = False) -> None:
        self.waiting[job.request] = job
        self.waiting.move_to_end(job.request, last=False)
        self._release(job.request, spoilt=spoilt)

    def _release(self, request: Request, *, spoilt: bool = False) -> None:
        if job := self.admitted.pop(request, None):
            job.release(spoilt=spoilt)
            self._free_homes.append(job.home)
            self.batch.reseat(job.slot)
        if not self.admitted:
            self.batch.abandon()
