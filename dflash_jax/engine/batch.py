"""The device's side of one pool: the slots that decode together, and the dispatches that have yet to report."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from flax import struct
from jax import Array

from dflash_jax.attention import PageTable
from dflash_jax.decoding import Caches, DecodeState
from dflash_jax.decoding.state import Negatives
from dflash_jax.engine.job import Job
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.programs import Programs, Seating, Shape, Stage, bare
from dflash_jax.engine.reports import Draft
from dflash_jax.engine.request import Request
from dflash_jax.models import Pending, Shortlist
from dflash_jax.sampling import SamplerState, SamplingParams
from dflash_jax.tree import Tree


class Layout(NamedTuple):
    """What a batch is built for."""

    size: int
    branches: int
    ranges: frozenset[tuple[int, int]] | None  # The only ids that any request may generate.
    taps: tuple[int, ...] = ()  # The layers that any request captures.

    @classmethod
    def of(cls, size: int, requests: Sequence[Request]) -> Self:
        each = {request.params.allowed_ranges for request in requests}
        ranges = None if None in each else frozenset(span for spans in each for span in spans or ())
        recorders = {request.recorder for request in requests}
        taps = tuple(sorted({layer for recorder in recorders if recorder for layer in recorder.header.layers}))
        return cls(size, 1 + any(request.negative is not None for request in requests), ranges, taps)

    @property
    def sequences(self) -> int:
        return self.size * self.branches

    def covers(self, other: Self) -> bool:
        wide_enough = self.ranges is None or (other.ranges is not None and self.ranges >= other.ranges)
        large_enough = self.size >= other.size and self.branches >= other.branches
        return wide_enough and large_enough and {*self.taps} >= {*other.taps}


@dataclasses.dataclass(frozen=True, eq=False)
class Flight:
    stage: Stage
    report: Array
    jobs: dict[int, Job]  # By their rows in the report.
    most_tokens: int  # That it can add to an output.


class Upcoming(struct.PyTreeNode):
    """A grammar's next round, and the target's pass over its draft if that has been dispatched."""

    stage: Stage = struct.field(pytree_node=False)
    draft: Draft
    pending: Pending | None = None


class Batch:
    """Prompts are prefilled in a small state of their own, which shares the pools, and then join the batch."""

    def __init__(self, programs: Programs, limits: Limits, new_pools: Callable[[], Caches], **sampler: Any) -> None:
        self.programs, self._limits, self._new_pools, self._sampler_options = programs, limits, new_pools, sampler
        self._idle = Request(np.zeros(1, np.int32), SamplingParams(max_new_tokens=0, temperature=0, seed=0))
        self.flights: collections.deque[Flight] = collections.deque()
        self.layout: Layout | None = None
        self._caches: Caches | None = None
        self._shortlist: Shortlist | None = None
        self._rows: Any = None
        self._seating: Seating | None = None
        # The host's copy of the batch's page table, and the slots for which it is out of date.
        self._pages, self._moved = np.zeros(0, np.int32), set[int]()
        self._upcoming: Upcoming | None = None

    def build(self, layout: Layout, decoding: Iterable[Job]) -> None:
        """From the host's records, which must be up to date."""
        self.layout = self._rows = self._seating = self._upcoming = None
        self._shortlist = self._head(layout)
        rows = self.rows(layout.size, layout.branches, {job.slot: job for job in decoding})
        self._rows, self._pages, self._moved = jax.device_put(rows), np.array(rows.table.pages), set()
        self.layout = layout._replace(ranges=layout.ranges if self._shortlist else None)

    def reset(self) -> None:
        """Drops all but the pools, and those too if an interrupt fell between donating and getting them back."""
        self.abandon()
        self.layout = self._rows = self._shortlist = self._seating = None
        if any(pool.is_deleted() for pool in jax.tree.leaves(self._caches)):
            self._caches = None

    def abandon(self) -> None:
        """Drops the work that was dispatched ahead."""
        self.flights.clear()
        self._upcoming = None

    def close(self) -> None:
        """Frees the arrays even if a traceback still refers to them."""
        for array in jax.tree.leaves((self._caches, self._rows, self._shortlist, self._upcoming)):
            array.delete()
        self.reset()

    def reseat(self, slot: int) -> None:
        """Notes that the slot's job has come, left, or taken a page."""
        self._moved.add(slot)
        self._seating = None

    def has(self, stage: Stage, layout: Layout) -> bool:
        """Whether the stage is compiled for that layout with the present head."""
        return self.programs.has(
            stage, Shape(layout.size, layout.branches, Shape.of(self._state).head_width, layout.taps)
        )

    def warmup(self, layouts: Iterable[tuple[Layout, list[Stage]]]) -> None:
        def wanted(layout: Layout, stages: list[Stage]) -> list[tuple[Stage, DecodeState]]:
            rows = self.rows(layout.size, layout.branches, {})
            state = rows.replace(caches=self.pools, shortlist=self._head(layout), taps=layout.taps)
            return [(stage, state) for stage in stages]

        self.programs.compile(each for layout, stages in layouts for each in wanted(layout, stages))

    def prefill(self, jobs: Sequence[Job], size: int, chunk: int, rounds: Sequence[Stage]) -> None:
        """One chunk of each job. Those that it finishes join the batch. `rounds` are compiled beside it."""
        context = self._limits.prefill_context(size, chunk, max(job.length for job in jobs))
        stage = Stage("prefill", chunk, context=context)
        join, state, by_row = Stage("join", size), self._state, dict(enumerate(jobs))
        reading = self._with_shared(self.rows(size, state.branches, by_row))
        self.programs.compile([(stage, reading), *((each, state) for each in (join, *rounds))])
        ending = {row: job for row, job in by_row.items() if job.ends_prefill(chunk)}
        root: Any = np.zeros((size, 1), int)
        reading, report = self._run(stage, reading, by_row, self._masks(ending, Tree(root, root))[:, 0])
        report.copy_to_host_async()
        self.flights.append(Flight(stage, report, ending, most_tokens=1))
        if ending:
            slots = np.full(size, len(state.sampler.tokens), np.int32)
            slots[list(ending)] = [job.slot for job in ending.values()]
            self._rows = self.programs.run(join, self._state, slots, reading)
            self._moved.update(job.slot for job in ending.values())
            self._seating = self._upcoming = None

    def decode(self, stage: Stage, jobs: Sequence[Job], most_tokens: int, *, ahead: bool) -> None:
        """Rounds for `jobs`, whose pages must hold what they can emit. Any other slot is stopped.

        With `ahead`, a "settle" also starts the next "forward", which a join or another stage would waste.
        """
        state, by_slot = self._state, {job.slot: job for job in jobs}
        self.programs.compile([(stage, state)])
        if self._seating is None:
            self._seating = self._seat(by_slot, len(state.sampler.tokens), state.branches)
        if stage.masked:
            report = self._masked_round(stage, state, by_slot, ahead)
        else:
            (self._rows, report), self._upcoming = self._run(stage, state, by_slot, self._seating), None
            report.copy_to_host_async()
        self.flights.append(Flight(stage, report, by_slot, most_tokens))

    def rows(self, size: int, branches: int, jobs: dict[int, Job]) -> DecodeState:
        """A state without pools, in which the other rows are idle. A program uploads it faster than `device_put`."""
        requests = [jobs[row].request if row in jobs else self._idle for row in range(size)]
        width, outputs = self._limits.max_context, [request.output for request in requests]
        prompts, params = [request.prompt for request in requests], [request.params for request in requests]
        vocab_size = len(self.programs.target.embedding)
        sampler = SamplerState.on_host(prompts, params, vocab_size, outputs, width, **self._sampler_options)
        negative_prompts = [
            request.prompt[:0] if request.negative is None else request.negative for request in requests
        ]
        negatives = Negatives.of(negative_prompts, outputs, width) if branches == 2 else None
        return DecodeState(sampler, self._table(size, branches, jobs), cast(Caches, None), negatives)

    @property
    def pools(self) -> Caches:
        if self._caches is None:
            self._caches = self._new_pools()
        return self._caches

    @property
    def _state(self) -> DecodeState:
        return self._with_shared(self._rows)

    def _with_shared(self, rows: DecodeState) -> DecodeState:
        return rows.replace(caches=self.pools, shortlist=self._shortlist, taps=self.layout.taps if self.layout else ())

    def _head(self, layout: Layout) -> Shortlist | None:
        return Shortlist.of(self.programs.target, [list(layout.ranges or ())])

    def _run(self, stage: Stage, state: DecodeState, jobs: dict[int, Job], *inputs: Any) -> tuple[DecodeState, Any]:
        state, report, rows = self.programs.run(stage, state, *inputs)
        self._caches, self._shortlist = state.caches, state.shortlist
        for recorder in {job.request.recorder for job in jobs.values()} if rows else ():
            if recorder:
                own = {row: job.request for row, job in jobs.items() if job.request.recorder is recorder}
                recorder.add(rows, state.taps, own)
        return bare(state), report

    def _masked_round(self, stage: Stage, state: DecodeState, jobs: dict[int, Job], ahead: bool) -> Array:
        """It donates the last round's report, which must have been read.

        The target's pass is large, so it is kept in no local, where a traceback could hold it.
        """
        if self._upcoming is None or self._upcoming.stage != stage:
            self._upcoming = Upcoming(stage, self.programs.run(Stage("propose", stage.rows), state))
        draft = self._upcoming.draft
        if stage.name == "settle" and self._upcoming.pending is None:
            draft.report.copy_to_host_async()
            self._upcoming = self._forwarded(self._upcoming)
        masks = self._masks(jobs, draft.replace(report=np.asarray(draft.report)).tree())
        self._rows, draft = self._run(stage, state, jobs, self._seating, draft, self._upcoming.pending, masks)
        draft.report.copy_to_host_async()
        self._upcoming = Upcoming(stage, draft)  # Frees this pass before the next is made.
        if ahead:
            self._upcoming = self._forwarded(self._upcoming)
        return draft.report

    def _forwarded(self, upcoming: Upcoming) -> Upcoming:
        forward = Stage("forward", upcoming.stage.rows)
        return upcoming.replace(pending=self.programs.run(forward, self._state, self._seating, upcoming.draft))

    def _seat(self, jobs: dict[int, Job], size: int, branches: int) -> Seating:
        moved, self._moved = list(self._moved), set()
        present = {row: jobs[slot] for row, slot in enumerate(moved) if slot in jobs}
        sequences = [branch * size + slot for branch in range(branches) for slot in moved]
        self._pages[sequences] = self._table(len(moved), branches, present).pages
        kept = np.zeros(size, bool)
        kept[list(jobs)] = True
        return jax.device_put((kept, self._pages.copy()))

    def _table(self, size: int, branches: int, jobs: dict[int, Job]) -> PageTable:
        """In new arrays, for a CPU's `device_put` may keep using them."""
        zeros: Any = functools.partial(np.zeros, dtype=np.int32)
        pages, lengths = zeros((branches * size, self._limits.context_pages)), zeros(branches * size)
        slots = zeros(branches * size)
        for row, job in jobs.items():
            for slot, lease in enumerate(job.leases, 2 * job.home):
                pages[row, : len(lease.ids)], lengths[row], slots[row] = lease.ids, lease.length, slot
                row += size
        return PageTable(pages, lengths, slots if self._limits.slots else None)

    def _masks(self, jobs: dict[int, Job], tree: Tree) -> np.ndarray:
        """What each row's grammar allows after each node of a tree on the host."""
        masks = np.full((*tree.tokens.shape, self._rows.sampler.settings.allowed.shape[1]), -1, np.int32)
        for row, job in jobs.items():
            if grammar := job.request.grammar:
                masks[row] = grammar.masks(job.request.output, tree.tokens[row].tolist(), tree.parents[row].tolist())
        return masks
