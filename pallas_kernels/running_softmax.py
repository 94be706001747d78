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
        scale *= math.log2(math.e)
        scores = backend.dot(queries, keys, transpose_b=True)
        if visible is not None:
            scores = jnp.where(visible, scores, -jnp.inf)
        top = jnp.maximum(self.top, scores.max(axis=1) * scale)
        weights = backend.exp2(scores * scale - top[:, None])
        decay = backend.exp2(self.top - top)
        weighted = self.weighted * decay[:, None] + backend.dot(weights.astype(values.dtype), values)
        return RunningSoftmax(top, self.total * decay + weights.sum(axis=1), weighted)
