"""A softmax-weighted mean for each channel, which can be merged with another."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# Finite, so that merging two empty pools subtracts no infinity from itself.
_FLOOR = float(np.finfo(np.float32).min)


class Pool(NamedTuple):
    top: Array
    total: Array  # Of exp(score - top).
    mean: Array

    @classmethod
    def of(cls, values: Array, scores: Array) -> Self:
        """Over the first axis. Padding has value 0 and score -inf."""
        top = jnp.maximum(scores.max(axis=0), _FLOOR)
        weights = jnp.exp(scores - top[None])
        total = weights.sum(axis=0)
        return cls(top, total, _ratio((weights * values).sum(axis=0), total))

    def merge(self, other: "Pool") -> "Pool":
        top = jnp.maximum(self.top, other.top)
        own, others = (each.total * jnp.exp(each.top - top) for each in (self, other))
        return Pool(top, own + others, _ratio(own * self.mean + others * other.mean, own + others))

    def where(self, condition: Array, otherwise: "Pool | None" = None) -> "Pool":
        """Selects, because a stale NaN times 0 is NaN. By default the alternative is an empty pool."""
        others: Sequence[ArrayLike] = otherwise or [_FLOOR, 0.0, 0.0]
        return Pool(*(jnp.where(condition, own, other) for own, other in zip(self, others, strict=True)))


def _ratio(weighted: Array, total: Array) -> Array:
    return weighted / jnp.where(total == 0, 1.0, total)
