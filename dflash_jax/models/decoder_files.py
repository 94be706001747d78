"""A decoder from and to Hugging Face's config keys and tensor names."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dflash_jax import checks
from dflash_jax.models.checkpoint import Tensors
from dflash_jax.models.decoder import Convolution, Decoder, DecoderConfig, Layer, Projection, table_mesh
from dflash_jax.models.rope import Rope
from dflash_jax.sharding import across, device_count
from pallas_kernels import Implementation

_CONVOLUTIONS = "attention_conv", "mlp_conv"


def size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = config.get(name)
    return checks.integer(f"{name} in config.json", default if value is None else value, 1)


def sliding_layers(config: Mapping[str, Any]) -> list[bool]:
    layers = size(config, "num_hidden_layers")
    if (kinds := config.get("layer_types")) is None:
        slides = config.get("use_sliding_window") and config.get("sliding_window")
        first = checks.integer("max_window_layers", config.get("max_window_layers", 28), 0) if slides else layers
        return [layer >= first for layer in range(layers)]
    known = "full_attention", "sliding_attention"
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise ValueError(f"layer_types must give {' or '.join(known)} for each of {layers} layers, not {kinds}")
    return [kind == "sliding_attention" for kind in kinds]


def read_decoder_config(config: Mapping[str, Any], implementation: Implementation) -> DecoderConfig:
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {config['hidden_act']!r} is not supported; only silu is")
    if config.get("quantization_config"):
        raise ValueError("quantized checkpoints (quantization_config) are not supported")
    hidden_size, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    kv_heads, head_dim = size(config, "num_key_value_heads", heads), size(config, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    windowed = config.get("use_sliding_window", True)
    return DecoderConfig(
        hidden_size=hidden_size,
        mlp_size=size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=checks.number("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0),
        rope=Rope.from_config(config, head_dim),
        windows=tuple(size(config, "sliding_window") if on and windowed else None for on in sliding_layers(config)),
        implementation=implementation,
    )


def take(tensors: Tensors, name: str, *shape: int, mesh: Mesh | None, axis: int = 0, parts: int | None = None) -> Array:
    """With an axis divided among the devices, if there is a mesh."""
    if mesh is None:
        return tensors.take(name, *shape)
    return tensors.take_parts(name, *shape, mesh=mesh, axis=axis, parts=min(parts or mesh.size, mesh.size))


def take_table(tensors: Tensors, name: str, rows: int, hidden: int, mesh: Mesh | None) -> Array:
    """An embedding or a head."""
    return take(tensors, name, rows, hidden, mesh=table_mesh(mesh, rows))


def read_decoder(
    tensors: Tensors,
    prefix: str,
    config: DecoderConfig,
    *,
    head_norms: bool,
    biased: tuple[str, ...],
    convolved: tuple[int, int] | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """`biased` names the projections that have a bias, such as "q" or "down". `convolved` is `Convolution.sizes`."""
    hidden, mlp, dim = config.hidden_size, config.mlp_size, config.head_dim
    queries, keys = config.heads * dim, config.kv_heads * dim
    most_parts, config = dict.fromkeys("kv", config.kv_heads), config.on(mesh)

    def fuse(module: str, groups: int, **fan_outs: int) -> Projection:
        def join(kind: str, *rest: int) -> Array:
            parts = [
                take(tensors, f"{module}.{name}_proj.{kind}", n, *rest, mesh=mesh, parts=most_parts.get(name))
                for name, n in fan_outs.items()
            ]
            return _interleave(parts, groups, mesh)

        return Projection(join("weight", hidden), join("bias") if set(fan_outs) & set(biased) else None)

    def closing(module: str, name: str, fan_in: int) -> Projection:
        weight = take(tensors, f"{module}.{name}_proj.weight", hidden, fan_in, mesh=mesh, axis=1)
        return Projection(weight, tensors.take(f"{module}.{name}_proj.bias", hidden) if name in biased else None)

    def read_convolution(name: str, rows: int, group: int) -> Convolution:
        projection = tensors.take(f"{name}.kernel_projection.weight", 2 * rows * (hidden // group), hidden)
        return Convolution(tensors.take(f"{name}.base_kernel", 2, rows, hidden), Projection(projection))

    def read_layer(name: str, qkv: Projection, gate_up: Projection) -> Layer:
        attention = f"{name}.self_attn"
        gains = [tensors.take(f"{attention}.{side}_norm.weight", dim) for side in "qk" if head_norms]
        return Layer(
            attention_gain=tensors.take(f"{name}.input_layernorm.weight", hidden),
            qkv=qkv,
            head_gains=jnp.stack(gains) if gains else None,
            out=closing(attention, "o", queries),
            mlp_gain=tensors.take(f"{name}.post_attention_layernorm.weight", hidden),
            gate_up=gate_up,
            down=closing(f"{name}.mlp", "down", mlp),
            convolutions=tuple(read_convolution(f"{name}.{each}", *convolved) for each in _CONVOLUTIONS if convolved),
        )

    # A kind at a time, so that parts reuse the last parts' memory. A GPU would give such a gap whole to another matrix.
    names = [f"{prefix}layers.{index}" for index in range(len(config.windows))]
    qkvs = [fuse(f"{name}.self_attn", config.kv_heads, q=queries, k=keys, v=keys) for name in names]
    gate_ups = [fuse(f"{name}.mlp", device_count(mesh), gate=mlp, up=mlp) for name in names]
    layers = tuple(map(read_layer, names, qkvs, gate_ups))
    return Decoder(layers, tensors.take(f"{prefix}norm.weight", hidden), config)


@jax.jit(static_argnums=(1, 2))
def _interleave(parts: list[Array], groups: int, mesh: Mesh | None) -> Array:
    """The first of each part's `groups` of rows, then the second of each, and so on. No rows leave their device."""

    def join(parts: list[Array]) -> Array:
        own, rest = groups // device_count(mesh), parts[0].shape[1:]
        return jnp.concatenate([part.reshape(own, -1, *rest) for part in parts], axis=1).reshape(-1, *rest)

    return across(mesh, join, 0, 0)(parts)


def decoder_options(config: DecoderConfig) -> dict[str, Any]:
    """The reverse of `read_decoder_config`."""
    return {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": len(config.windows),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads // config.kv_copies,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        **config.rope.config,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in config.windows],
        "use_sliding_window": any(config.windows),
        "sliding_window": next(filter(None, config.windows), None),
    }


def decoder_tensors(decoder: Decoder) -> dict[str, Array]:
    """The reverse of `read_decoder`, with no prefix."""
    config, tensors = decoder.config, {"norm.weight": decoder.final_gain}

    def unfuse(module: str, fused: Any, groups: int = 1, **shares: int) -> None:
        for kind in ("weight", "bias")[: 1 + (fused.bias is not None)]:
            rest = (rows := getattr(fused, kind)).shape[1:]
            cuts = list(itertools.accumulate(shares.values()))
            parts = jnp.split(rows.reshape(groups, cuts.pop(), -1, *rest), cuts, axis=1)
            for name, part in zip(shares, parts, strict=True):
                copies = config.kv_copies if name in ("k", "v") else 1
                tensors[f"{module}.{name}_proj.{kind}"] = part[::copies].reshape(-1, *rest)

    for index, layer in enumerate(decoder.layers):
        name = f"layers.{index}"
        tensors[f"{name}.input_layernorm.weight"] = layer.attention_gain
        tensors[f"{name}.post_attention_layernorm.weight"] = layer.mlp_gain
        if layer.head_gains is not None:
            tensors.update(
                zip((f"{name}.self_attn.{side}_norm.weight" for side in "qk"), layer.head_gains, strict=True)
            )
        unfuse(f"{name}.self_attn", layer.qkv, config.kv_heads, q=config.heads // config.kv_heads, k=1, v=1)
        unfuse(f"{name}.self_attn", layer.out, o=1)
        unfuse(f"{name}.mlp", layer.gate_up, device_count(config.mesh), gate=1, up=1)
        unfuse(f"{name}.mlp", layer.down, down=1)
        for each, convolution in zip(_CONVOLUTIONS, layer.convolutions, strict=False):
            tensors[f"{name}.{each}.base_kernel"] = convolution.base
            tensors[f"{name}.{each}.kernel_projection.weight"] = cast(Array, convolution.projection.weight)
    return tensors


def attention_biases(config: Mapping[str, Any]) -> tuple[str, ...]:
    return ("q", "k", "v", "o") if config.get("attention_bias") else ()
