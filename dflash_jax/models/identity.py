"""Tells one model from another of the same shape."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dflash_jax.models.llama import Llama
from dflash_jax.models.target import Target
from pallas_kernels.weights import Weight, form_of, take_rows

_EMBEDDING_ROWS = 16


def fingerprint(target: Target) -> str:
    """A hash of a few rows in bfloat16, so that neither dtype nor packing changes it. Stored files depend on it."""
    return hashlib.sha256(np.asarray(_sample(target)).tobytes()).hexdigest()[:16]


@jax.jit
def _sample(target: Target) -> Array:
    """The embedding's first rows, and the first row of each layer's value and down projections."""
    parts = [target.embedding[:_EMBEDDING_ROWS]]
    if isinstance(target, Llama):
        config = target.decoder.config
        first_value = (config.heads // config.kv_heads + 1) * config.head_dim
        for layer in target.decoder.layers:
            parts += [_row(layer.qkv.weight, first_value), _row(layer.down.weight, 0)]
    return jnp.concatenate([part.astype(jnp.bfloat16).ravel() for part in parts])


def _row(weight: Weight, index: int) -> Array:
    return form_of(take_rows(weight, jnp.array([index]))).matrix(jnp.bfloat16)[0]
