"""Top-k, top-p and min-p each keep the scores from some cut upwards. This finds the cut by counting, not sorting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from pallas_kernels import backend
from pallas_kernels.sampling.noise import GROUP

# The cut that keeps every finite score.
LOWEST: Any = np.finfo(np.float32).min
# XLA's CPU code makes one function of a loop over arrays this small, and gives a larger one a pass for each sum.
_CPU_STRIP = 128


class Filters(NamedTuple):
    temperature: Float32[Array, " batch"]  # 0 is greedy, and turns the rest off.
    top_k: Int32[Array, " batch"]  # 0 is off.
    top_p: Float32[Array, " batch"]
    min_keep: Int32[Array, " batch"]
    min_p: Float32[Array, " batch"]

    @property
    def uses_top_k(self) -> Array:
        return (self.temperature > 0) & (self.top_k > 0)

    @property
    def uses_top_p(self) -> Array:
        return (self.temperature > 0) & (self.top_p < 1)

    @property
    def searches(self) -> Array:
        return self.uses_top_k | self.uses_top_p

    @property
    def top_k_quota(self) -> "Quota":
        return Quota(self.top_k.astype(jnp.float32))

    def top_p_quota(self, mass: Array) -> "Quota":
        """Given the mass that top-k leaves."""
        return Quota(self.min_keep.astype(jnp.float32), self.top_p * mass)

    def min_p_cut(self, top: Array) -> Array:
        """For a greedy row, the top score itself."""
        return jnp.maximum(top + self.temperature * jnp.maximum(jnp.log(self.min_p), LOWEST), LOWEST)


class Tally(NamedTuple):
    """Of the scores strictly above a pivot, and the nearest score on each side of it."""

    number: Array
    mass: Array
    next_up: Array
    next_down: Array

    @classmethod
    def each(cls, scores: Array, masses: Array, pivot: Array) -> "Tally":
        above = scores > pivot
        up, down = jnp.where(above, scores, jnp.inf), jnp.where(above, -jnp.inf, scores)
        return cls(above.astype(jnp.float32), jnp.where(above, masses, 0.0), up, down)

    def join(self, other: "Tally") -> "Tally":
        up, down = jnp.minimum(self.next_up, other.next_up), jnp.maximum(self.next_down, other.next_down)
        return Tally(self.number + other.number, self.mass + other.mass, up, down)

    def total(self) -> "Tally":
        return Tally(self.number.sum(), self.mass.sum(), self.next_up.min(), self.next_down.max())


class Quota(NamedTuple):
    """A token is dropped once the scores strictly above its own fill the quota, in number and in mass."""

    number: Array
    mass: Array | None = None

    def filled_by(self, tally: Tally) -> Array:
        enough = tally.number >= self.number
        return enough if self.mass is None else enough & (tally.mass >= self.mass)

    def log_share(self, tally: Tally) -> Array:
        """Positive if filled. Tails decay about exponentially, so this is nearly linear in the pivot."""
        share = (tally.number + 0.5) / self.number
        return jnp.log(share if self.mass is None else jnp.minimum(share, tally.mass / self.mass + 0.1))


def search(tally: Callable[[Array], Tally], quota: Quota, low: Array, top: Array) -> Array:
    """The lowest score from `low` to `top` that the quota keeps, or `low` if it keeps them all.

    Each step moves one end onto a real score past the pivot, so ties cost nothing and the result is exact.
    """

    def narrow(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, low_share, high_share, step = bounds
        # The first pivot is `low` itself. Later ones interpolate, and tend to the middle if that is slow to close in.
        margin = jnp.clip((step - 7) / 8, 0.0, 0.5)
        part = jnp.clip(low_share / (low_share - high_share), margin, 1 - margin)
        pivot = low * (1 - part) + high * part
        found = tally(jnp.where((low <= pivot) & (pivot < high), pivot, low))
        dropped, share = quota.filled_by(found), quota.log_share(found)
        high = jnp.where(dropped, high, jnp.maximum(found.next_down, low))
        low = jnp.where(dropped, found.next_up, low)
        high = jnp.where(dropped & (found.number == quota.number), low, high)
        return low, high, jnp.where(dropped, share, low_share), jnp.where(dropped, high_share, share), step + 1

    zero = jnp.float32(0)
    start: tuple[Array, ...] = low, top, zero, quota.log_share(Tally(zero, zero, top, top)), zero
    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, start)[0]


def reference_cuts(scores: Float32[Array, "batch rows vocab"], filters: Filters) -> Float32[Array, "batch rows"]:
    def cut(scores: Array, top: Array, filters: Filters) -> Array:
        def start(used: Array, low: Array) -> Array:
            return jnp.where(used & jnp.isfinite(top), low, top)

        masses = jnp.exp((scores - top) / filters.temperature)
        # The groups' maxima give a close lower bound for a fraction of the work.
        every, heads = _tallier(scores, masses), _in_strips(scores, GROUP, -jnp.inf).max(axis=1)
        low = search(_tallier(heads, heads), filters.top_k_quota, start(filters.uses_top_k, LOWEST), top)
        low = jnp.where(filters.uses_top_k, search(every, filters.top_k_quota, low, top), LOWEST)
        top_p = filters.top_p_quota(jnp.where(scores >= low, masses, 0).sum())
        return jnp.where(filters.uses_top_p, search(every, top_p, start(filters.uses_top_p, low), top), low)

    def searched() -> Array:
        each_row = jax.tree.map(lambda each: each.repeat(tops.shape[1]), filters)
        rows = scores.reshape(tops.size, -1), tops.ravel(), each_row
        # In turn, a row stays in a CPU's cache and takes only its own steps.
        cuts = jax.vmap(cut)(*rows) if backend.on_gpu() else lax.map(lambda row: cut(*row), rows)
        return jnp.maximum(cuts.reshape(tops.shape), floors)

    tops = scores.max(axis=-1)
    floors = jax.vmap(Filters.min_p_cut)(filters, tops)
    return lax.cond(filters.searches.any(), searched, lambda: floors)


def _tallier(scores: Array, masses: Array) -> Callable[[Array], Tally]:
    if backend.on_gpu():
        return lambda pivot: Tally.each(scores, masses, pivot).total()
    strips = _in_strips(scores, _CPU_STRIP, -jnp.inf), _in_strips(masses, _CPU_STRIP, 0)

    def tally(pivot: Array) -> Tally:
        def add(found: Tally, strip: tuple[Array, Array]) -> tuple[Tally, None]:
            return found.join(Tally.each(*strip, pivot)), None

        nothing = Tally._make(np.full(_CPU_STRIP, each, np.float32) for each in (0, 0, np.inf, -np.inf))
        return lax.scan(add, nothing, strips)[0].total()

    return tally


def _in_strips(values: Array, size: int, filler: float) -> Array:
    return jnp.pad(values, (0, -len(values) % size), constant_values=filler).reshape(-1, size)
