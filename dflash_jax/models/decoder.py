"""The stack of pre-norm layers that targets and DFlash drafters share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Float32, Int32

from dflash_jax.attention import KVCache
from dflash_jax.models.rope import Rope
from dflash_jax.sharding import AXIS, across, device_count
from pallas_kernels import (
    Implementation,
    Weight,
    add_and_norm,
    add_linear,
    convolve,
    linear,
    linear_parts,
    project_qkv,
    rms_norm,
)
from pallas_kernels.tiles import launch_bound

# (layer, queries, keys, values) -> output. The caller decides what the rows see: pages, a mask, a window.
type Attend = Callable[[int, Array, Array, Array], Array]
type Convert = Callable[[list[Weight]], Iterable[Weight]]
# A convolution's base, and what each row adds to it.
type Mix = tuple[Array, Array]

# Rounding the residual stream is bfloat16's largest error, so it is float32 while its bytes take no time.
_MOST_FLOAT32_ROWS = 256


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
    mesh: Mesh | None = None  # Its devices divide the heads, the MLP's width and the vocabulary among them.
    kv_copies: int = 1  # How many of `kv_heads` stand for each of the checkpoint's.

    def on(self, mesh: Mesh | None) -> Self:
        """Where the devices outnumber the KV heads, each keeps a copy of the one that it needs."""

        def divides(count: int) -> bool:
            sizes_divide = not any(size % count for size in (self.heads, self.mlp_size, self.hidden_size))
            return sizes_divide and not max(count, self.kv_heads) % min(count, self.kv_heads)

        if not divides(count := device_count(mesh)):
            raise ValueError(
                f"{count} devices cannot divide {self.heads} heads, {self.kv_heads} KV heads, a hidden size of "
                f"{self.hidden_size} and an MLP of {self.mlp_size}; "
                f"the mesh can have {', '.join(map(str, filter(divides, range(1, self.heads + 1))))}"
            )
        copies = max(count // self.kv_heads, 1)
        return dataclasses.replace(self, kv_heads=self.kv_heads * copies, kv_copies=copies, mesh=mesh)


class Projection(struct.PyTreeNode):
    weight: Weight
    bias: Float[Array, " fan_out"] | None = None


def convert_weights[Module](module: Module, convert: Convert, least_size: int = 0) -> Module:
    """`module`, with the weight of each `Projection` of at least that size in another form."""

    def chosen(node: Any) -> bool:
        return isinstance(node, Projection) and math.prod(node.weight.shape) >= least_size

    new = iter(convert([node.weight for node in jax.tree.leaves(module, is_leaf=chosen) if chosen(node)]))
    return jax.tree.map(lambda node: node.replace(weight=next(new)) if chosen(node) else node, module, is_leaf=chosen)


def table_mesh(mesh: Mesh | None, rows: int) -> Mesh | None:
    """The mesh that divides an embedding or a head. One whose rows do not divide evenly stays whole."""
    return None if rows % device_count(mesh) else mesh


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
    gate_up: Projection  # For each device in turn: its gates, then its ups.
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
        outputs, new_rows, (cos, sin) = [], [], self.config.rope(positions)
        gains = [layer.attention_gain for layer in self.layers] + [self.final_gain]
        inputs, gain = hidden, gains[0]
        hidden = hidden.astype(jnp.float32) if positions.size <= _MOST_FLOAT32_ROWS else hidden
        for index, layer in enumerate(self.layers):
            alone = self.replace(layers=(layer,))  # Its halves are jitted, so that all layers share one trace.
            (queries, keys, values), mix = alone._before_attention(inputs, gain, cos, sin)
            attended = attend(index, queries, keys, values)
            hidden, inputs, gain = alone._after_attention(hidden, attended, mix, gains[index + 1])
            outputs.append(hidden.astype(inputs.dtype))
            new_rows.append((keys, values))
        return outputs, new_rows

    def add(
        self, hidden: Array, inputs: Array, by: Projection, gain: Array, mix: Mix | None = None
    ) -> tuple[Array, Array, Array | None]:
        """`hidden` plus a projection of `inputs`, then the inputs and gain with which `project` reads its norm.

        A small model leaves the norm to that next product, which saves a launch.
        """
        config = self.config
        if mix or config.mesh:
            whole = self._sum_across(inputs, by) if config.mesh else self.project(inputs, by)
            parts = (convolve(whole, *mix, side=1, implementation=config.implementation) if mix else whole)[None]
        elif launch_bound(math.prod(hidden.shape[:-1]), self.layers[0].gate_up.weight):
            return *add_linear(hidden, inputs, by.weight, bias=by.bias, implementation=config.implementation), gain
        else:
            parts = linear_parts(inputs, by.weight, bias=by.bias, implementation=config.implementation)
        return *add_and_norm(hidden, parts, gain, eps=config.eps, implementation=config.implementation), None

    def project(self, inputs: Float[Array, "*rows fan_in"], by: Projection, **fused: Any) -> Float[Array, "*rows size"]:
        """`linear` with this model's epsilon and implementation."""
        config = self.config
        return linear(inputs, by.weight, bias=by.bias, eps=config.eps, implementation=config.implementation, **fused)

    def embed(self, table: Float[Array, "vocab hidden"], ids: Int32[Array, "*rows"]) -> Float[Array, "*rows hidden"]:
        """`table[ids]`. Left to itself on a mesh, XLA would gather the whole table to look up a single id."""
        if not (mesh := table_mesh(self.config.mesh, len(table))):
            return table.at[ids].get(mode="clip")

        def total(own: Array, ids: Array) -> Array:
            rows = own.at[ids - lax.axis_index(AXIS) * len(own)]
            return lax.psum(rows.get(mode="fill", fill_value=0, wrap_negative_indices=False), AXIS)

        return across(mesh, total, (0, None), None)(table, jnp.clip(ids, 0, len(table) - 1))

    def logits(self, hidden: Float[Array, "*rows hidden"], head: Weight) -> Float32[Array, "*rows vocab"]:
        mesh = table_mesh(self.config.mesh, head.shape[0])

        def gathered(hidden: Array, own: Projection, gain: Array) -> Array:
            logits = self.project(hidden, own, gain=gain, out_dtype=jnp.float32)
            return lax.all_gather(logits, AXIS, axis=-1, tiled=True) if mesh else logits

        return across(mesh, gathered, (None, 0, None), None)(hidden, Projection(head), self.final_gain)

    def empty_cache(self, pages: int, page_size: int) -> KVCache:
        return KVCache.empty(
            layers=len(self.layers),
            pages=pages,
            kv_heads=self.config.kv_heads,
            head_dim=self.config.head_dim,
            dtype=self.final_gain.dtype,
            page_size=page_size,
            mesh=self.config.mesh,
        )

    def _sum_across(self, inputs: Array, by: Projection) -> Array:
        """A projection whose columns are divided among the devices."""

        def total(inputs: Array, weight: Weight) -> Array:
            parts = linear_parts(inputs, weight, implementation=self.config.implementation)
            return lax.psum(parts.sum(axis=0).astype(inputs.dtype), AXIS)

        whole = across(self.config.mesh, total, (inputs.ndim - 1, 1), None)(inputs, by.weight)
        return whole if by.bias is None else whole + by.bias

    @jax.jit
    def _before_attention(
        self, inputs: Array, gain: Array | None, cos: Array, sin: Array
    ) -> tuple[tuple[Array, Array, Array], Mix | None]:
        [layer], config = self.layers, self.config
        options: dict[str, Any] = {"eps": config.eps, "implementation": config.implementation}

        def heads(qkv: Projection, inputs: Array, **arrays: Any) -> tuple[Array, Array, Array]:
            own = config.kv_heads // device_count(config.mesh)
            return project_qkv(inputs, qkv.weight, kv_heads=own, bias=qkv.bias, **arrays, **options)

        inputs, gain, mix = self._convolve(layer, 0, inputs, gain)
        project = across(config.mesh, heads, (0, None), 2)
        return project(layer.qkv, inputs, cos=cos, sin=sin, gain=gain, head_gains=layer.head_gains), mix

    @jax.jit
    def _after_attention(
        self, hidden: Array, attended: Array, mix: Mix | None, next_gain: Array
    ) -> tuple[Array, Array, Array | None]:
        [layer], attended = self.layers, attended.reshape(*hidden.shape[:-1], -1)
        open_mlp = across(self.config.mesh, functools.partial(self.project, gated=True), (None, 0), 2)
        hidden, inputs, gain = self.add(hidden, attended, layer.out, layer.mlp_gain, mix)
        inputs, gain, mix = self._convolve(layer, 1, inputs, gain)
        return self.add(hidden, open_mlp(inputs, layer.gate_up, gain=gain), layer.down, next_gain, mix)

    def _convolve(
        self, layer: Layer, sublayer: int, inputs: Array, gain: Array | None
    ) -> tuple[Array, Array | None, Mix | None]:
        """The sublayer's inputs and gain, and what its result is to be convolved with."""
        if not layer.convolutions:
            return inputs, gain, None
        convolution, config = layer.convolutions[sublayer], self.config
        normed = inputs if gain is None else rms_norm(inputs, gain, config.eps)
        changes = self.project(normed, convolution.projection).reshape(*inputs.shape[:2], 2, convolution.sizes[0], -1)
        mix = convolution.base, changes
        return convolve(normed, *mix, side=0, implementation=config.implementation), None, mix
