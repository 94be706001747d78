"""The stack of pre-norm layers that targets and DFlash drafters share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Float32, Int32

from dflash_jax.attention import KVCache
from dflash_jax.models.rope import Rope
from pallas_kernels import Implementation, linear, rotate_qkv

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
    weight: Float[Array, "fan_out fan_in"]
    bias: Float[Array, " fan_out"] | None = None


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
        rotate = functools.partial(rotate_qkv, eps=config.eps, implementation=config.implementation)
        cos, sin = config.rope(positions)
        for index, layer in enumerate(self.layers):
            qkv = self.project(hidden, layer.qkv, gain=layer.attention_gain)
            qkv = qkv.reshape(*positions.shape, config.kv_heads, -1, config.head_dim)
            queries, keys, values = rotate(qkv, cos, sin, gains=layer.head_gains)
            attended = attend(index, queries, keys, values).reshape(*positions.shape, -1)
            hidden = self.project(attended, layer.out, residual=hidden)
            inner = self.project(hidden, layer.gate_up, gain=layer.mlp_gain, gated=True)
            hidden = self.project(inner, layer.down, residual=hidden)
            outputs.append(hidden)
            new_rows.append((keys, values))
        return outputs, new_rows

    def project(self, inputs: Float[Array, "*rows fan_in"], by: Projection, **fused: Any) -> Float[Array, "*rows size"]:
        """`linear` with this model's epsilon and implementation."""
        config = self.config
        return linear(inputs, by.weight, bias=by.bias, eps=config.eps, implementation=config.implementation, **fused)

    def logits(
        self, hidden: Float[Array, "*rows hidden"], head: Float[Array, "vocab hidden"]
    ) -> Float32[Array, "*rows vocab"]:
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
