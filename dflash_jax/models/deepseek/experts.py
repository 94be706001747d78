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
    # A bias for the scores, of which the best are chosen, or else each token id's experts.
    choice: Float32[Array, " routed"] | Int32[Array, "vocab top"]
    # The shared expert is the last.
    gate_up: Float[Array, "experts two_widths hidden"]
    down: Float[Array, "experts hidden width"]
    top: int = struct.field(pytree_node=False)  # The routed experts that a row uses.

    @property
    def routed_weights(self) -> int:
        return (self.gate_up.size + self.down.size) // len(self.down) * len(self.router)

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
        if self.choice.ndim == 1:
            chosen = lax.top_k(scores + self.choice, self.top)[1]
        else:
            chosen = self.choice.at[tokens.ravel()].get(mode="clip")
        weights = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
        weights *= config.routed_scale / (weights.sum(axis=1, keepdims=True) + 1e-20)

        def and_shared(routed: Array, shared: float) -> Array:
            return jnp.pad(routed, ((0, 0), (0, 1)), constant_values=shared)

        chosen, weights = jnp.where(real.reshape(-1, 1), and_shared(chosen, config.experts), -1), and_shared(weights, 1)
        arrays = flat, self.gate_up, self.down, chosen, weights
        return mix_experts(*arrays, limit=config.gate_limit, implementation=implementation).reshape(inputs.shape)
