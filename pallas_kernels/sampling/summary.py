"""A few numbers for each group of tokens, from which a row's draw can skip nearly all of its scores."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.sampling.cut import Filters
from pallas_kernels.sampling.noise import GROUP

# A top-k up to this leaves so few groups in play that their heads are summary enough.
FEW = 64


class Summary(NamedTuple):
    """Arrays over (batch, rows, groups) outside a kernel, references inside. What a row does not need is unwritten."""

    heads: Any  # The largest score.
    seconds: Any  # The next, which equals it in a tie. For rows that need detail.
    masses: Any  # The sum of exp((score - head) / temperature). For those of them that use top-p.
    changed: Any  # Whether the scores may differ from the logits.
    scores: Any  # By token, for the changed groups alone: few are, and writing all would triple the traffic.
    lses: Any  # Of the masked logits. For rows that ask.

    def keep(self, at: tuple[Array, Array, Array], scores: Array, changed: Array) -> None:
        """Stores the scores [rows, groups, GROUP] of the changed groups. `at` is (batch, rows, groups)."""
        batch, rows, groups = at
        wanted = jnp.broadcast_to(changed[:, :, None], scores.shape)
        backend.store(self.scores.at[batch, rows[:, :, None], token_ids(groups)], scores, mask=wanted)

    def write(self, at: tuple[Array, Array, Array], scores: Array, changed: Array, filters: Filters) -> None:
        heads = scores.max(axis=2)
        self.heads[at], self.changed[at] = heads, changed.astype(self.changed.dtype)

        @pl.when(needs_detail(filters))
        def write_seconds() -> None:
            is_head = scores == heads[:, :, None]
            tied = is_head.astype(jnp.float32).sum(axis=2) > 1
            self.seconds[at] = jnp.where(tied, heads, jnp.where(is_head, -jnp.inf, scores).max(axis=2))

        @pl.when(needs_detail(filters) & filters.uses_top_p)
        def write_masses() -> None:
            finite = jnp.where(heads == -jnp.inf, 0.0, heads)
            self.masses[at] = exp_over(filters.temperature, scores - finite[:, :, None]).sum(axis=2)


def keeps_few(filters: Filters) -> Array:
    return filters.uses_top_k & (filters.top_k <= FEW)


def needs_detail(filters: Filters) -> Array:
    return filters.searches & ~keeps_few(filters)


def token_ids(groups: Array) -> Array:
    """On a new last axis."""
    return groups[..., None] * GROUP + jnp.expand_dims(jnp.arange(GROUP), range(groups.ndim))


def exp_over(temperature: Array | float, gaps: Array) -> Array:
    return backend.exp2(gaps * (math.log2(math.e) / temperature))


def log_sum_exp(values: Array) -> Array:
    """Over the last axis."""
    top = values.max(axis=values.ndim - 1)
    top = jnp.where(top == -jnp.inf, 0.0, top)
    return top + jnp.log(exp_over(1.0, values - top[..., None]).sum(axis=values.ndim - 1))
