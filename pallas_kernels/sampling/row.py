"""One row of scores inside a kernel: its summary in registers, and its groups read from memory only on demand."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.sampling.cut import LOWEST, Filters, Quota, Tally, search
from pallas_kernels.sampling.noise import GROUP
from pallas_kernels.sampling.summary import Summary, exp_over, needs_detail, token_ids

_CHUNKS_BETWEEN_CHECKS = 6


class Layout(NamedTuple):
    warps: int
    chunk: int  # Groups read at a time.


class Row:
    """The program's row. A group whose second score is below a pivot counts through its head alone, as most do."""

    def __init__(self, logits: Ref, summary: Summary, filters: Filters, queue: Ref, layout: Layout) -> None:
        self.at, self.layout = (pl.program_id(1), pl.program_id(0)), layout
        self._logits, self._summary, self._queue = logits, summary, queue
        self._group_count = pl.cdiv(logits.shape[-1], GROUP)
        # Swapped in pairs, which stops wide loads. Threads then hold single groups, which they can scatter directly.
        self.groups = jnp.arange(pl.next_power_of_2(max(self._group_count, 2))) ^ 1
        self.filters = Filters(*(ref[self.at[0]] for ref in filters))
        self.heads = self.read(summary.heads)
        self.top = self.heads.max()

    def read(self, ref: Ref, other: float = -jnp.inf, written: Array | bool = True) -> Array:
        return backend.load(ref.at[*self.at, self.groups], (self.groups < self._group_count) & written, other)

    def mass(self, scores: Array) -> Array:
        return exp_over(self.filters.temperature, scores - self.top)

    def mass_from(self, cut: Array, scores: Array) -> Array:
        return jnp.where(scores >= cut, self.mass(scores), 0.0)

    def each(self, scores: Array, pivot: Array) -> Tally:
        return Tally.each(scores, self.mass(scores), pivot)

    def survivors(self) -> tuple[Array, Quota]:
        """The top-k cut, and top-p's quota of what it leaves."""

        def top_k() -> tuple[Array, Array]:
            cut, heads, queued = self.cut(filters.top_k_quota, jnp.float32(LOWEST))
            none = jnp.zeros((self.layout.chunk, GROUP))
            rest = self.fold(queued, lambda sums, _, scores: sums + self.mass_from(cut, scores), none)
            return cut, self.mass_from(cut, heads).sum() + rest.sum()

        def whole_mass() -> Array:
            return (self.mass(self.heads) * self.read(self._summary.masses, 0)).sum()

        filters = self.filters
        cut, mass = backend.only_if(filters.uses_top_k, top_k, (LOWEST, 0))
        return cut, filters.top_p_quota(backend.only_if(~filters.uses_top_k, whole_mass, mass))

    def cut(self, quota: Quota, low: Array) -> tuple[Array, Array, Array]:
        """The quota's cut. Also the heads and the queue's length, which between them hold every score that it keeps."""
        seconds, seconds_at_most = self._seconds()
        low = search(lambda pivot: self._at_least(seconds, pivot), quota, low, self.top)
        heads, queued = self._open((seconds_at_most >= low) & (low < self.top))

        def tally(pivot: Array) -> Tally:
            return self.each(heads, pivot).total().join(self._tally_queue(pivot, queued)[0])

        return search(tally, quota, low, self.top), heads, queued

    def drops(self, quota: Quota, score: Array) -> Array:
        """Whether the quota drops a token with this score. Bounds from the summary nearly always tell."""
        seconds, seconds_at_most = self._seconds()
        crowded, masses = seconds_at_most > score, self.read(self._summary.masses, GROUP, needs_detail(self.filters))
        bound = jnp.where(self.heads > score, self.mass(self.heads) * jnp.where(crowded, masses, 1.0), 0.0).sum()

        def could_fill(mass: Array) -> Array:
            return quota.filled_by(Tally(quota.number, mass, score, score))

        def exactly() -> Array:
            heads, queued = self._open(crowded)

            def read_on(carry: tuple[Array, Tally, Array]) -> tuple[Array, Tally, Array]:
                start, found, bound = carry
                end = jnp.minimum(start + _CHUNKS_BETWEEN_CHECKS * self.layout.chunk, queued)
                more, mass_read = self._tally_queue(score, end, start)
                return end, found.join(more), bound - (mass_read - more.mass)

            # In a flat row the queue is the whole vocabulary, and the bound usually settles it after a part.
            start = jnp.int32(0), self.each(heads, score).total(), bound
            _, found, _ = lax.while_loop(lambda carry: (carry[0] < queued) & could_fill(carry[2]), read_on, start)
            return quota.filled_by(found)

        def closer() -> Array:
            return lax.cond(quota.filled_by(self._at_least(seconds, score)), lambda: score < self.top, exactly)

        return lax.cond(could_fill(bound) & (score < self.top), closer, lambda: score > self.top)

    def first_best(self) -> Array:
        """The lowest id that has the top score."""
        group = jnp.full(1, jnp.where(self.heads == self.top, self.groups, len(self.groups)).min())
        return jnp.where(self.gather(group) == self.top, token_ids(group), self._logits.shape[-1] - 1).min()

    def enqueue(self, chosen: Array) -> Array:
        """Makes the chosen groups the queue, and returns its length."""
        # A column for each thread, so that only the columns' totals cross threads.
        shape = -1, min(self.layout.warps * 32, len(chosen))
        chosen, groups = chosen.reshape(shape), self.groups.reshape(shape)
        counts = chosen.astype(jnp.int32).sum(axis=0)
        places = (jnp.cumsum(counts) - counts)[None, :] + jnp.cumsum(chosen.astype(jnp.int32), axis=0)
        backend.barrier()
        # Place 0 is spare, because the interpreter writes even where the mask is false.
        backend.store(self._queue.at[*self.at, jnp.where(chosen, places, 0)], groups, mask=chosen)
        backend.barrier()
        return counts.sum()

    def queued_groups(self, end: Array, start: Array | int = 0) -> Array:
        """A chunk of the queue. From `end` on, a group that does not exist."""
        places = start + jnp.arange(self.layout.chunk)
        return backend.load(self._queue.at[*self.at, places + 1], places < end, len(self.groups))

    def fold[Carry](
        self, end: Array, step: Callable[[Carry, Array, Array], Carry], carry: Carry, start: Array | int = 0
    ) -> Carry:
        """Runs `step(carry, groups, scores)` over the queue, a chunk at a time."""

        def turn(chunk: Array, both: tuple[Array, Carry]) -> tuple[Array, Carry]:
            groups, carry = both
            following = self.queued_groups(end, start + (chunk + 1) * self.layout.chunk)
            return following, step(carry, groups, self.gather(groups))

        chunks = pl.cdiv(end - start, self.layout.chunk)
        return lax.fori_loop(0, chunks, turn, (self.queued_groups(end, start), carry))[1]

    def gather(self, groups: Array) -> Array:
        """The groups' scores, which are -inf past the vocabulary."""
        ids = token_ids(groups)
        present = ids < self._logits.shape[-1]
        logits = backend.load(self._logits.at[*self.at, ids], present, -jnp.inf).astype(jnp.float32)
        changed = backend.load(self._summary.changed.at[*self.at, groups], groups < self._group_count)[:, None] != 0
        return jnp.where(
            changed, backend.load(self._summary.scores.at[*self.at, ids], present & changed, -jnp.inf), logits
        )

    def _seconds(self) -> tuple[Array, Array]:
        """A lower and an upper bound, which meet if the summary has detail."""
        detailed = needs_detail(self.filters)
        seconds = self.read(self._summary.seconds, written=detailed)
        return seconds, jnp.where(detailed, seconds, self.heads)

    def _at_least(self, seconds: Array, pivot: Array) -> Tally:
        return self.each(self.heads, pivot).join(self.each(seconds, pivot)).total()

    def _tally_queue(self, pivot: Array, end: Array, start: Array | int = 0) -> tuple[Tally, Array]:
        """Also the whole mass of what it read."""

        def add(sums: tuple[Tally, Array], _: Array, scores: Array) -> tuple[Tally, Array]:
            return sums[0].join(self.each(scores, pivot)), sums[1] + self.mass(scores)

        nothing = jnp.full((self.layout.chunk, GROUP), -jnp.inf)
        tally, masses = self.fold(end, add, (self.each(nothing, pivot), jnp.zeros_like(nothing)), start)
        return tally.total(), masses.sum()

    def _open(self, chosen: Array) -> tuple[Array, Array]:
        """Queues the chosen groups. Returns the other groups' heads, and the queue's length."""
        return jnp.where(chosen, -jnp.inf, self.heads), self.enqueue(chosen)
