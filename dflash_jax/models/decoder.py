"""The stack of pre-norm layers that targets and DFlash drafters share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Float32, Int32

from dflash_jax.attention import KVCache
from dflash_jax.models.rope import Rope
from pallas_kernels import Implementation, Weight, add_and_norm, linear, linear_parts, project_qkv
from pallas_kernels.tiles import launch_bound

# (layer, queries, keys, values) -> output. The caller decides what the rows see: pages, a mask, a window.
type Attend = Callable[[int, Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # One for each layer.
    implementation: Implementation = None


class Projection(struct.PyTreeNode):
    weight: Weight
    bias: Float[Array, " fan_out"] | None = None


def convert_weights[Module](module: Module, convert: Callable[[Weight], Weight], least_size: int = 0) -> Module:
    """`module`, with the weight of each `Projection` of at least that size in another form."""

    def visit(node: Any) -> Any:
        if isinstance(node, Projection) and math.prod(node.weight.shape) >= least_size:
            return node.replace(weight=convert(node.weight))
        return node

    return jax.tree.map(visit, module, is_leaf=lambda node: isinstance(node, Projection))


class Layer(struct.PyTreeNode):
    attention_gain: Float[Array, " hidden"]
    qkv: Projection  # For each KV head in turn: its queries, its key, its value.
    head_gains: Float[Array, "2 dim"] | None  # Of the query and key norms.
    out: Projection
    mlp_gain: Float[Array, " hidden"]
    gate_up: Projection
    down: Projection


class Decoder(struct.PyTreeNode):
    layers: tuple[Layer, ...]
    final_gain: Float[Array, " hidden"]
    config: DecoderConfig = struct.field(pytree_node=False)

    def __call__(
        self, hidden: Float[Array, "batch rows hidden"], positions: Int32[Array, "batch rows"], attend: Attend
    ) -> tuple[list[Float[Array, "batch rows hidden"]], list[tuple[Array, Array]]]:
        """Each layer's output, and each layer's keys and values."""
        config, outputs, new_rows = self.config, [], []
        options: dict[str, Any] = {"eps": config.eps, "implementation": config.implementation}
        cos, sin = config.rope(positions)

        gains = [layer.attention_gain for layer in self.layers] + [self.final_gain]
        gain: Array | None
        inputs, gain = hidden, gains[0]
        for index, layer in enumerate(self.layers):
            queries, keys, values = project_qkv(
                inputs, layer.qkv.weight, cos, sin,
                kv_heads=config.kv_heads, gain=gain, head_gains=layer.head_gains, bias=layer.qkv.bias, **options,
            )  # fmt: skip
            attended = attend(index, queries, keys, values).reshape(*positions.shape, -1)
            hidden, inputs, gain = self.add(hidden, attended, layer.out, layer.mlp_gain)
            inner = self.project(inputs, layer.gate_up, gain=gain, gated=True)
            hidden, inputs, gain = self.add(hidden, inner, layer.down, gains[index + 1])
            outputs.append(hidden)
            new_rows.append((keys, values))
        return outputs, new_rows

    def add(self, hidden: Array, inputs: Array, by: Projection, gain: Array) -> tuple[Array, Array, Array | None]:
        """`hidden` plus a projection of `inputs`, then the inputs and gain with which `project` reads its norm.

        A small model leaves the norm to that next product, which saves a launch.
        """
        config = self.config
        if launch_bound(math.prod(hidden.shape[:-1]), self.layers[0].gate_up.weight):
            total = self.project(inputs, by, residual=hidden)
            return total, total, gain
        parts = linear_parts(inputs, by.weight, bias=by.bias, implementation=config.implementation)
        return *add_and_norm(hidden, parts, gain, eps=config.eps, implementation=config.implementation), None

    def project(self, inputs: Float[Array, "*rows fan_in"], by: Projection, **fused: Any) -> Float[Array, "*rows size"]:
        """`linear` with this model's epsilon and implementation."""
        config = self.config
        return linear(inputs, by.weight, bias=by.bias, eps=config.eps, implementation=config.implementation, **fused)

    def logits(self, hidden: Float[Array, "*rows hidden"], head: Weight) -> Float32[Array, "*rows vocab"]:
        return self.project(hidden, Projection(head), gain=self.final_gain, out_dtype=jnp.float32)

    def empty_cache(self, pages: int, page_size: int) -> KVCache:
        return KVCache.empty(
            layers=len(self.layers),
            pages=pages,
            kv_heads=self.config.kv_heads,
            head_dim=self.config.head_dim,
            dtype=self.final_gain.dtype,
            page_size=page_size,
        )
