"""The softmax that an attention kernel keeps as it goes through the keys."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import backend

# Finite, so that a row which has seen no key subtracts no infinity from itself.
NO_SCORE = -1e30


class RunningSoftmax(NamedTuple):
    """In base 2."""

    top: Array
    total: Array
    weighted: Array

    def absorb(
        self, queries: Array, keys: Array, values: Array, visible: Array | None, scale: float
    ) -> "RunningSoftmax":
        return self.weigh(backend.dot(queries, keys, transpose_b=True), values, visible, scale)

    def weigh(self, scores: Array, values: Array, visible: Array | None, scale: float) -> "RunningSoftmax":
        scale *= math.log2(math.e)
        if visible is not None:
            scores = jnp.where(visible, scores, -jnp.inf)
        top = jnp.maximum(self.top, scores.max(axis=1) * scale)
        weights = backend.exp2(scores * scale - top[:, None])
        decay = backend.exp2(self.top - top)
        weighted = self.weighted * decay[:, None] + backend.dot(weights.astype(values.dtype), values)
        return RunningSoftmax(top, self.total * decay + weights.sum(axis=1), weighted)

    def result(self, empty: Array) -> tuple[Array, Array]:
        """The output and the natural-log LSE, which are (0, -inf) for `empty` rows."""
        output = jnp.where(empty[:, None], 0.0, self.weighted * (1 / self.total)[:, None])
        return output, jnp.where(empty, -jnp.inf, self.top * math.log(2) + jnp.log(self.total))
