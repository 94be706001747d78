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
    banned = (positive == -jnp.inf) | (negative == -jnp.inf)
    gap = jnp.where(banned, 0, positive - negative)
    unchanged = positive + (scale - 1) * jnp.nan_to_num(gap)  # Where it is taken this adds 0, and the scale's gradient.
    return jnp.where(banned | (scale == 1), unchanged, negative + scale * gap)
