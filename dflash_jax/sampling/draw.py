"""The token at a position: the argmax of its scores plus noise that depends on nothing but seed and position."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Float32, Int32, UInt32

from dflash_jax.sampling.settings import Settings

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser, a bijection of 32-bit words."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel_noise(
    seed: UInt32[Array, "batch 2"], positions: Int32[Array, "batch rows"], vocab_size: int
) -> Float32[Array, "batch rows vocab"]:
    """Standard Gumbel noise from a counter hash of (seed, position, token id). It is always finite."""
    left, right = seed[:, :1], seed[:, 1:]
    for turn in range(4):  # A Feistel network: at one position, no two seeds share a key.
        left, right = right, left ^ _mix(right + (positions.astype(jnp.uint32) * 4 + turn + 1) * _GOLDEN)
    bits = _mix(_mix(jnp.arange(vocab_size, dtype=jnp.uint32) ^ left[..., None]) + right[..., None])
    # Large noise comes from small uniforms, where float32 keeps all 32 bits, so rare tokens keep their odds.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def draw(
    logits: Float[Array, "batch rows vocab"], positions: Int32[Array, "batch rows"], settings: Settings
) -> tuple[Int32[Array, "batch rows"], Bool[Array, "batch rows"]]:
    """The tokens for `positions`, lowest id first among ties, and whether each row's best score was finite."""
    vocab_size = logits.shape[-1]
    # Scaling the noise rather than the logits makes temperature 0 greedy with no special case.
    noise = settings.temperature[:, None, None] * gumbel_noise(settings.seed, positions, vocab_size)
    scores = jnp.where(jnp.arange(vocab_size) < settings.real_tokens, logits.astype(jnp.float32) + noise, -jnp.inf)
    return best_token(scores)


def best_token(scores: Float32[Array, "*rows vocab"]) -> tuple[Int32[Array, "*rows"], Bool[Array, "*rows"]]:
    """Each row's argmax, and whether that score is finite. On a CPU, two plain reductions beat `argmax` severalfold."""
    # A NaN must spoil the row, whatever the backend's maximum does with one.
    top = jnp.where(jnp.isnan(scores), jnp.inf, scores).max(axis=-1)
    ids = jnp.arange(scores.shape[-1], dtype=jnp.float32)
    return jnp.where(scores < top[..., None], ids[-1], ids).min(axis=-1).astype(jnp.int32), jnp.isfinite(top)
