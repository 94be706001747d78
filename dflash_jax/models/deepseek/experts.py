"""The MLP of a layer: a few of many routed experts, and a shared one."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax.models.deepseek.config import Config
from pallas_kernels import linear, mix_experts


class Experts(struct.PyTreeNode):
    router: Float[Array, "routed hidden"]
    # One of these chooses the experts: a bias that is added to their scores, or a table by token id.
    bias: Float32[Array, " routed"] | None
    by_token: Int32[Array, "vocab top"] | None
    # The shared expert is the last.
    gate_up: Float[Array, "experts two_widths hidden"]
    down: Float[Array, "experts hidden width"]

    def __call__(
        self,
        inputs: Float[Array, "batch rows hidden"],
        tokens: Int32[Array, "batch rows"],
        real: Bool[Array, "batch rows"],
        config: Config,
    ) -> Float32[Array, "batch rows hidden"]:
        """A row that is not `real` wakes no expert."""
        flat, implementation = inputs.reshape(tokens.size, -1), config.implementation
        logits = linear(flat, self.router, out_dtype=jnp.float32, implementation=implementation)
        scores = jnp.sqrt(jax.nn.softplus(logits))
        if self.by_token is None:
            chosen = lax.top_k(scores + self.bias, config.experts_top)[1]
        else:
            chosen = self.by_token.at[tokens.ravel()].get(mode="clip")
        weights = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
        weights *= config.routed_scale / (weights.sum(axis=1, keepdims=True) + 1e-20)

        def and_shared(routed: Array, shared: float) -> Array:
            return jnp.pad(routed, ((0, 0), (0, 1)), constant_values=shared)

        chosen, weights = jnp.where(real.reshape(-1, 1), and_shared(chosen, config.experts), -1), and_shared(weights, 1)
        options = {"limit": config.gate_limit, "implementation": implementation}
        return mix_experts(flat, self.gate_up, self.down, chosen, weights, **options).reshape(inputs.shape)  # type: ignore[arg-type]
