"""Random numbers that are a counter hash of (seed, position, purpose, token id), in kernels and outside them."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32, UInt32

# Consecutive tokens that share a summary. It is part of the noise's definition: changing it changes seeded text.
GROUP = 32

type Log = Callable[[Array], Array]

_GOLDEN = np.uint32(0x9E3779B9)


class Noise(NamedTuple):
    """The key of one position. Its words broadcast against the ids that the methods take.

    A token's Gumbel noise is -log of an exponential. The least of a group's exponentials is drawn first, and the rest
    exceed it by fresh ones. That leaves them independent, and bounds a whole group's noise with one hash.
    """

    left: UInt32[Array, "*rows"]
    right: UInt32[Array, "*rows"]

    @classmethod
    def at(cls, high: Array, low: Array, position: Array, purpose: int = 0) -> Self:
        """From a seed's two words. Purposes 0 to 3 give unrelated keys, and `draw_tokens` uses 0."""
        counter = position.astype(jnp.uint32) * 16 + purpose * 4
        for turn in range(4):  # A Feistel network: at one position, no two seeds share a key.
            high, low = low, high ^ _mix(low + (counter + turn + 1) * _GOLDEN)
        return cls(high, low)

    def uniform(self, counters: Int32[Array, "*ids"]) -> Float32[Array, "*ids"]:
        """Never 0 or 1. Small values keep all 32 bits, and they make the large noise that rare tokens need."""
        return jnp.minimum((self._bits(counters).astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)

    def gumbel(
        self, groups: Int32[Array, "*ids"], lanes: Int32[Array, "*ids"], log: Log = jnp.log
    ) -> Float32[Array, "*ids"]:
        """Finite, standard Gumbel noise for the tokens `groups * GROUP + lanes`."""
        least = -jnp.log1p(-self.uniform(-1 - 2 * groups)) / GROUP
        is_least = lanes == (self._bits(-2 - 2 * groups) & (GROUP - 1)).astype(jnp.int32)
        excess = jnp.abs(log(self.uniform(groups * GROUP + lanes)))
        return -log(jnp.where(is_least, least, least + excess))

    def gumbel_ceiling(self, groups: Int32[Array, "*ids"], log: Log = jnp.log) -> Float32[Array, "*ids"]:
        """Above the noise of every token in each group, with room for rounding."""
        return math.log(GROUP) + 1e-3 - log(self.uniform(-1 - 2 * groups))

    def gumbels(self, vocab_size: int) -> Float32[Array, "*rows vocab"]:
        """Every token's noise, on a new last axis."""
        key = Noise(self.left[..., None, None], self.right[..., None, None])
        noise = key.gumbel(jnp.arange(-(-vocab_size // GROUP))[:, None], jnp.arange(GROUP))
        return noise.reshape(*noise.shape[:-2], -1)[..., :vocab_size]

    def _bits(self, counters: Array) -> Array:
        return _mix(_mix(counters.astype(jnp.uint32) ^ self.left) + self.right)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser, a bijection of 32-bit words."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
