"""One row of scores inside a kernel: its summary in registers, and its groups read from memory only on demand."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.sampling.cut import LOWEST, Filters, Quota, Tally, search
from pallas_kernels.sampling.noise import GROUP, Noise
from pallas_kernels.sampling.summary import Summary, exp_over


class Layout(NamedTuple):
    warps: int
    tally_chunk: int  # Groups read at a time.
    draw_chunk: int


class Row:
    """The program's row. A group whose second score is below a pivot counts through its head alone, as most do."""

    def __init__(self, logits: Ref, summary: Summary, filters: Filters, queue: Ref, layout: Layout) -> None:
        self.at = pl.program_id(1), pl.program_id(0)
        self._logits, self._summary, self._queue, self._layout = logits, summary, queue, layout
        self._group_count = pl.cdiv(logits.shape[-1], GROUP)
        self._groups = jnp.arange(pl.next_power_of_2(self._group_count))
        self.filters = Filters(*(ref[self.at[0]] for ref in filters))
        self._heads = self.read(summary.heads)
        self.top = self._heads.max()

    def read(self, ref: Ref, other: float = -jnp.inf) -> Array:
        return backend.load(ref.at[*self.at, self._groups], self._groups < self._group_count, other)

    def survivors(self) -> tuple[Array, Quota]:
        """The top-k cut, and top-p's quota of what it leaves."""

        def top_k() -> tuple[Array, Array]:
            cut, heads, queued = self.cut(Quota(filters.top_k.astype(jnp.float32)), jnp.float32(LOWEST))

            def mass_kept(scores: Array) -> Array:
                return jnp.where(scores >= cut, self._mass(scores), 0.0)

            none = jnp.zeros((self._layout.tally_chunk, GROUP))
            rest = self._fold(queued, self._layout.tally_chunk, lambda sums, _, scores: sums + mass_kept(scores), none)
            return cut, mass_kept(heads).sum() + rest.sum()

        def whole_mass() -> Array:
            return (self._mass(self._heads) * self.read(self._summary.masses, 0)).sum()

        filters = self.filters
        cut, mass = backend.only_if(filters.uses_top_k, top_k, (LOWEST, 0))
        mass = backend.only_if(~filters.uses_top_k, whole_mass, mass)
        return cut, Quota(filters.min_keep.astype(jnp.float32), filters.top_p * mass)

    def cut(self, quota: Quota, low: Array) -> tuple[Array, Array, Array]:
        """The quota's cut. Also the heads and the queue's length, which between them hold every score that it keeps."""
        low = search(lambda pivot: self._tally(self._heads, pivot), quota, low, self.top)
        heads, queued = self._open((self.read(self._summary.seconds) >= low) & (low < self.top))
        return search(lambda pivot: self._tally(heads, pivot, queued), quota, low, self.top), heads, queued

    def drops(self, quota: Quota, score: Array) -> Array:
        """Whether the quota drops a token with this score. Bounds from the summary nearly always tell."""
        seconds, masses = self.read(self._summary.seconds), self.read(self._summary.masses, 0)
        crowded = seconds > score
        at_most = jnp.where(self._heads > score, self._mass(self._heads) * jnp.where(crowded, masses, 1.0), 0.0)

        def exactly() -> Array:
            heads, queued = self._open(crowded)
            return quota.filled_by(self._tally(heads, score, queued))

        def closer() -> Array:
            at_least = self._each(self._heads, score).join(self._each(seconds, score)).total()
            return lax.cond(quota.filled_by(at_least), lambda: score < self.top, exactly)

        surely_kept = ~quota.filled_by(Tally(quota.number, at_most.sum(), score, score)) | (score == self.top)
        return lax.cond(surely_kept, lambda: score > self.top, closer)

    def first_best(self) -> Array:
        """The lowest id that has the top score."""
        group = jnp.where(self._heads == self.top, self._groups, len(self._groups)).min()
        ids, scores = self._gather(jnp.full(1, group))
        return jnp.where(scores == self.top, ids, self._logits.shape[-1] - 1).min()

    def ceilings(self, noise: Noise) -> Array:
        """For each group, a value that none of its scores reaches once its noise is added."""
        return self._heads - self.top + self.filters.temperature * noise.gumbel_ceiling(self._groups, backend.log)

    def draw(self, noise: Noise, ceilings: Array, floor: Array, inclusive: Array) -> tuple[Array, Array]:
        """The token above `floor` whose score plus noise is the best, and that score."""
        temperature, vocab_size = self.filters.temperature, self._logits.shape[-1]

        def eligible(scores: Array) -> Array:
            return (scores > floor) | ((scores == floor) & inclusive)

        def compete(best: tuple[Array, Array, Array], groups: Array, scores: Array) -> tuple[Array, Array, Array]:
            lanes = jnp.arange(GROUP)[None, :]
            noisy = scores - self.top + temperature * noise.gumbel(groups[:, None], lanes, backend.log)
            noisy, ids = jnp.where(eligible(scores), noisy, -jnp.inf), groups[:, None] * GROUP + lanes
            value = noisy.max()
            token = jnp.where(noisy == value, ids, vocab_size).min()
            score = jnp.where(ids == token, scores, -jnp.inf).max()
            wins = (value > best[0]) | ((value == best[0]) & (token < best[1]))
            return jnp.where(wins, value, best[0]), jnp.where(wins, token, best[1]), jnp.where(wins, score, best[2])

        def visit(carry: tuple) -> tuple:
            bar, visited, best = carry
            queued = self._enqueue(eligible(self._heads) & (ceilings >= bar) & (ceilings < visited))
            best = self._fold(queued, self._layout.draw_chunk, compete, best)
            return best[0], bar, best

        # The winner clears this bar 19 times in 20, and about 3 * GROUP ceilings do. Otherwise the bar drops once.
        bar = temperature * jnp.log(jnp.where(eligible(self._heads), self._mass(self._heads), 0.0).sum() / 3)
        nothing = jnp.float32(-jnp.inf), jnp.int32(0), self.top
        _, _, (_, token, score) = lax.while_loop(lambda c: c[0] < c[1], visit, (bar, jnp.float32(jnp.inf), nothing))
        return token, score

    def _mass(self, scores: Array) -> Array:
        return exp_over(self.filters.temperature, scores - self.top)

    def _each(self, scores: Array, pivot: Array) -> Tally:
        return Tally.each(scores, self._mass(scores), pivot)

    def _tally(self, heads: Array, pivot: Array, queued: Array | None = None) -> Tally:
        found = self._each(heads, pivot).total()
        if queued is None:
            return found
        none = self._each(jnp.full((self._layout.tally_chunk, GROUP), -jnp.inf), pivot)
        rest = self._fold(
            queued, self._layout.tally_chunk, lambda sums, _, scores: sums.join(self._each(scores, pivot)), none
        )
        return found.join(rest.total())

    def _open(self, chosen: Array) -> tuple[Array, Array]:
        """Queues the chosen groups. Returns the other groups' heads, and the queue's length."""
        return jnp.where(chosen, -jnp.inf, self._heads), self._enqueue(chosen)

    def _enqueue(self, chosen: Array) -> Array:
        # A column for each thread, so that only the columns' totals cross threads.
        shape = -1, min(self._layout.warps * 32, len(chosen))
        chosen, groups = chosen.reshape(shape), self._groups.reshape(shape)
        counts = chosen.astype(jnp.int32).sum(axis=0)
        places = (jnp.cumsum(counts) - counts)[None, :] + jnp.cumsum(chosen.astype(jnp.int32), axis=0)
        backend.barrier()
        # Place 0 is spare, because the interpreter writes even where the mask is false.
        backend.store(self._queue.at[*self.at, jnp.where(chosen, places, 0)], groups, mask=chosen)
        backend.barrier()
        return counts.sum()

    def _fold[Carry](
        self, queued: Array, size: int, step: Callable[[Carry, Array, Array], Carry], carry: Carry
    ) -> Carry:
        """Runs `step(carry, groups, scores)` over the queue, `size` groups at a time."""

        def groups_of(chunk: Array | int) -> Array:
            places = chunk * size + 1 + jnp.arange(size)
            return backend.load(self._queue.at[*self.at, places], places <= queued, len(self._groups))

        def turn(chunk: Array, both: tuple[Array, Carry]) -> tuple[Array, Carry]:
            groups, carry = both
            return groups_of(chunk + 1), step(carry, groups, self._gather(groups)[1])

        return lax.fori_loop(0, pl.cdiv(queued, size), turn, (groups_of(0), carry))[1]

    def _gather(self, groups: Array) -> tuple[Array, Array]:
        """The groups' ids and scores, which are -inf past the vocabulary."""
        ids = groups[:, None] * GROUP + jnp.arange(GROUP)[None, :]
        present = ids < self._logits.shape[-1]
        changed = backend.load(self._summary.changed.at[*self.at, groups], groups < self._group_count)
        logits = backend.load(self._logits.at[*self.at, ids], present, -jnp.inf).astype(jnp.float32)
        scores = backend.load(self._summary.scores.at[*self.at, ids], present, -jnp.inf)
        return ids, jnp.where(changed[:, None] != 0, scores, logits)
