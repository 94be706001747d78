"""Classifier-free guidance."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32


def guide(
    positive: Float[Array, "batch *rows vocab"],
    negative: Float[Array, "batch *rows vocab"],
    scale: Float[Array, " batch"] | float,
) -> Float32[Array, "batch *rows vocab"]:
    """`negative + scale * (positive - negative)` in float32.

    The positive logit stands unchanged where the scale is 1, and where either branch gives -inf.
    """
    positive, negative = positive.astype(jnp.float32), negative.astype(jnp.float32)
    scale = jnp.reshape(jnp.asarray(scale), (-1,) + (1,) * (positive.ndim - 1))
    unguided = (scale == 1) | (positive == -jnp.inf) | (negative == -jnp.inf)
    return jnp.where(unguided, positive, negative + scale * (positive - negative))
