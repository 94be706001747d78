"""The stack of pre-norm layers that targets and DFlash drafters share."""

import dataclasses
import functools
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
from pallas_kernels import Implementation, Weight, add_and_norm, convolve, linear, linear_parts, project_qkv, rms_norm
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


class Convolution(struct.PyTreeNode):
    """DFlash2's pair, one before a sublayer and one after. Each mixes a row with those just above it."""

    base: Float[Array, "2 size hidden"]
    projection: Projection  # From the sublayer's input to what each row adds to `base`, for each group of channels.

    @property
    def sizes(self) -> tuple[int, int]:
        """The rows that are mixed, and the channels in a group."""
        return self.base.shape[1], self.base.size // self.projection.weight.shape[0]


class Layer(struct.PyTreeNode):
    attention_gain: Float[Array, " hidden"]
    qkv: Projection  # For each KV head in turn: its queries, its key, its value.
    head_gains: Float[Array, "2 dim"] | None  # Of the query and key norms.
    out: Projection
    mlp_gain: Float[Array, " hidden"]
    gate_up: Projection
    down: Projection
    convolutions: tuple[Convolution, ...] = ()  # Around attention, and around the MLP.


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
            inputs, gain, after = self._convolve(layer, 0, inputs, gain)
            queries, keys, values = project_qkv(
                inputs, layer.qkv.weight, cos, sin,
                kv_heads=config.kv_heads, gain=gain, head_gains=layer.head_gains, bias=layer.qkv.bias, **options,
            )  # fmt: skip
            attended = attend(index, queries, keys, values).reshape(*positions.shape, -1)
            hidden, inputs, gain = self.add(hidden, attended, layer.out, layer.mlp_gain, after)
            inputs, gain, after = self._convolve(layer, 1, inputs, gain)
            inner = self.project(inputs, layer.gate_up, gain=gain, gated=True)
            hidden, inputs, gain = self.add(hidden, inner, layer.down, gains[index + 1], after)
            outputs.append(hidden)
            new_rows.append((keys, values))
        return outputs, new_rows

    def add(
        self, hidden: Array, inputs: Array, by: Projection, gain: Array, after: Callable[[Array], Array] | None = None
    ) -> tuple[Array, Array, Array | None]:
        """`hidden` plus a projection of `inputs`, then the inputs and gain with which `project` reads its norm.

        A small model leaves the norm to that next product, which saves a launch.
        """
        config = self.config
        if after:
            parts = after(self.project(inputs, by))[None]
        elif launch_bound(math.prod(hidden.shape[:-1]), self.layers[0].gate_up.weight):
            total = self.project(inputs, by, residual=hidden)
            return total, total, gain
        else:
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

    def _convolve(
        self, layer: Layer, sublayer: int, inputs: Array, gain: Array | None
    ) -> tuple[Array, Array | None, Callable[[Array], Array] | None]:
        """The sublayer's inputs and gain, and what must be done to its result."""
        if not layer.convolutions:
            return inputs, gain, None
        convolution, config = layer.convolutions[sublayer], self.config
        normed = inputs if gain is None else rms_norm(inputs, gain, config.eps)
        changes = self.project(normed, convolution.projection).reshape(*inputs.shape[:2], 2, convolution.sizes[0], -1)
        mix = functools.partial(convolve, base=convolution.base, changes=changes, implementation=config.implementation)
        return mix(normed, side=0), None, functools.partial(mix, side=1)
