"""Tells one model from another of the same shape."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dflash_jax.models.llama import Llama
from dflash_jax.models.target import Target
from pallas_kernels.weights import form_of, take_rows

_EMBEDDING_ROWS = 16


def fingerprint(target: Target) -> str:
    """A hash of a few rows in bfloat16, so that neither dtype nor packing changes it. Stored files depend on it."""
    return hashlib.sha256(np.asarray(_sample(target)).tobytes()).hexdigest()[:16]


@jax.jit
def _sample(target: Target) -> Array:
    """The embedding's first rows, and the first row of each layer's down projection."""
    layers = target.decoder.layers if isinstance(target, Llama) else ()
    firsts = [form_of(take_rows(layer.down.weight, jnp.arange(1))).matrix(jnp.bfloat16)[0] for layer in layers]
    return jnp.concatenate(
        [rows.astype(jnp.bfloat16).ravel() for rows in (target.embedding[:_EMBEDDING_ROWS], *firsts)]
    )
