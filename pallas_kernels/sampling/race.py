"""Inside a kernel, finds the kept token whose score plus noise is the best, with little of the noise computed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import backend
from pallas_kernels.sampling.cut import LOWEST, Quota, search
from pallas_kernels.sampling.noise import GROUP, Noise
from pallas_kernels.sampling.row import Row
from pallas_kernels.sampling.summary import FEW, keeps_few, token_ids

_NO_TOKEN = 2**31 - 1

# Whether each score is still in the race.
type Eligible = Callable[[Array], Array]


class _Winner(NamedTuple):
    noisy: Array
    token: Array
    score: Array

    @classmethod
    def among(cls, groups: Array, scores: Array, noisy: Array, eligible: Eligible) -> "_Winner":
        noisy, ids = jnp.where(eligible(scores), noisy, -jnp.inf), token_ids(groups)
        best = noisy.max()
        token = jnp.where(noisy == best, ids, _NO_TOKEN).min()
        return cls(best, token, jnp.where(ids == token, scores, -jnp.inf).max())

    def against(self, other: "_Winner") -> "_Winner":
        wins = (self.noisy > other.noisy) | ((self.noisy == other.noisy) & (self.token < other.token))
        return jax.tree.map(lambda own, others: jnp.where(wins, own, others), self, other)


def race(row: Row, noise: Noise) -> Array:
    """The token of a row that has a temperature and a finite top score."""

    def few() -> Array:
        # The best of k columns are k scores, so top-k keeps nothing below the least of them.
        columns = row.heads.reshape(-1, min(2 * FEW, len(row.heads))).max(axis=0)
        ranks = (columns[:, None] >= columns[None, :]).astype(jnp.float32).sum(axis=0)
        low = jnp.where(ranks >= row.filters.top_k_quota.number, jnp.maximum(columns, LOWEST), LOWEST).max()
        queued = row.enqueue(row.heads >= low)
        return lax.cond(queued <= row.layout.chunk, lambda: _among_few(row, noise, low, queued), lambda: -queued)

    # A negative token means none yet. Ties can crowd the queue even when k is small.
    token = lax.cond(keeps_few(row.filters), few, lambda: -1 - row.at[0])
    return lax.cond(token >= 0, lambda: token, lambda: _among_all(row, noise))


def _among_few(row: Row, noise: Noise, low: Array, queued: Array) -> Array:
    """The queue holds all that top-k can keep, and fits in registers."""
    groups = row.queued_groups(queued)
    scores = row.gather(groups)
    cut = search(lambda pivot: row.each(scores, pivot).total(), row.filters.top_k_quota, low, row.top)
    quota = row.filters.top_p_quota(row.mass_from(cut, scores).sum())
    noisy = _add_noise(row, noise, groups, scores)
    return _first_kept(
        row,
        cut,
        lambda eligible: _Winner.among(groups, scores, noisy, eligible),
        lambda score: quota.filled_by(row.each(scores, score).total()),
    )


def _among_all(row: Row, noise: Noise) -> Array:
    """Visits only the groups whose ceiling, the head plus a bound on the noise, could beat the winner."""
    filters, temperature = row.filters, row.filters.temperature
    cut, quota = backend.only_if(filters.searches, row.survivors, (LOWEST, Quota._make([1, 1])))
    ceilings = row.heads - row.top + temperature * noise.gumbel_ceiling(row.groups, backend.log)

    def winner(eligible: Eligible) -> _Winner:
        def compete(best: _Winner, groups: Array, scores: Array) -> _Winner:
            return _Winner.among(groups, scores, _add_noise(row, noise, groups, scores), eligible).against(best)

        def visit(carry: tuple[Array, Array, _Winner]) -> tuple[Array, Array, _Winner]:
            bar, visited, best = carry
            queued = row.enqueue(eligible(row.heads) & (ceilings >= bar) & (ceilings < visited))
            best = row.fold(queued, compete, best)
            return best.noisy, bar, best

        # The winner clears this bar 19 times in 20, and about 3 * GROUP ceilings do. Otherwise the bar drops once.
        bar = temperature * jnp.log(jnp.where(eligible(row.heads), row.mass(row.heads), 0.0).sum() / 3)
        nobody = _Winner(jnp.float32(-jnp.inf), jnp.int32(0), row.top)
        return lax.while_loop(lambda carry: carry[0] < carry[1], visit, (bar, jnp.float32(jnp.inf), nobody))[2]

    return _first_kept(row, cut, winner, lambda score: row.drops(quota, score))


def _first_kept(row: Row, cut: Array, winner: Callable[[Eligible], _Winner], drops: Callable[[Array], Array]) -> Array:
    """Top-p's cut is never found. A winner that it drops becomes the floor for another race, with the same noise."""
    filters = row.filters

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, floor, last = carry
        _, token, score = winner(lambda scores: (scores > floor) | ((scores == floor) & (last < 0)))
        return lax.cond(filters.uses_top_p, lambda: drops(score), lambda: filters.uses_top_p), score, token

    start = filters.temperature > 0, jnp.maximum(cut, filters.min_p_cut(row.top)), jnp.int32(-1)
    return lax.while_loop(lambda carry: carry[0], attempt, start)[2]


def _add_noise(row: Row, noise: Noise, groups: Array, scores: Array) -> Array:
    gumbel = noise.gumbel(groups[:, None], jnp.arange(GROUP)[None, :], backend.log)
    return scores - row.top + row.filters.temperature * gumbel
