"""Hyper-connections: several residual streams, which each sublayer reads and writes through learnt gates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32

from dflash_jax.models.deepseek.config import Config
from pallas_kernels import rms_norm, sinkhorn

type Streams = Float[Array, "batch rows streams hidden"]


class Connection(struct.PyTreeNode):
    """Its gates are those that read the streams, then any that write them, then any that mix them."""

    weight: Float32[Array, "gates streams_times_hidden"]
    bias: Float32[Array, " gates"]
    scales: Float32[Array, " gates"]
    gain: Float32[Array, " hidden"]

    def read(self, streams: Streams, config: Config) -> Float[Array, "batch rows hidden"]:
        """The normed input of a sublayer, or of the head."""
        return self._read(streams, self._gates(streams, config), config)

    def around[Extra](
        self, sublayer: Callable[[Array], tuple[Array, Extra]], streams: Streams, config: Config
    ) -> tuple[Streams, Extra]:
        """The streams after `sublayer`, and whatever else it returns."""
        gates, count = self._gates(streams, config), config.streams
        result, extra = sublayer(self._read(streams, gates, config))
        scores = gates[..., 2 * count :].reshape(*gates.shape[:-1], count, count)
        mix = sinkhorn(scores, config.sinkhorn_rounds, config.stream_eps, implementation=config.implementation)
        written = 2 * jax.nn.sigmoid(gates[..., count : 2 * count, None]) * result[..., None, :]
        mixed = sum((mix[..., each, :, None] * streams[..., each, None, :] for each in range(count)), written)
        return mixed.astype(streams.dtype), extra

    def _gates(self, streams: Streams, config: Config) -> Array:
        flat = streams.reshape(*streams.shape[:-2], -1).astype(jnp.float32)
        products = jnp.einsum("...i,gi->...g", flat, self.weight, precision=lax.Precision.HIGHEST)
        return products * lax.rsqrt((flat * flat).mean(axis=-1, keepdims=True) + config.eps) * self.scales + self.bias

    def _read(self, streams: Streams, gates: Array, config: Config) -> Array:
        shares = jax.nn.sigmoid(gates[..., : config.streams, None]) + config.stream_eps
        return rms_norm((shares * streams).sum(axis=-2), self.gain, config.eps).astype(streams.dtype)
