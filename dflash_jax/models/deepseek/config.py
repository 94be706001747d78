"""DeepSeek-V4's sizes, from a config.json as transformers writes it or as the released checkpoints have it."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, Self

from dflash_jax import checks
from dflash_jax.models.decoder_files import size
from dflash_jax.models.rope import Rope
from pallas_kernels import Implementation

# The only value of each that is supported.
_FIXED = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "n_shared_experts": 1}
_FIXED |= {"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False}


class Kind(enum.StrEnum):
    """What a layer attends to besides its window: nothing, the entries that its indexer chooses, or every entry."""

    WINDOW = "sliding_attention"
    SPARSE = "compressed_sparse_attention"
    DENSE = "heavily_compressed_attention"


_KINDS_BY_RATIO = {0: Kind.WINDOW, 4: Kind.SPARSE, 128: Kind.DENSE}


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    max_context: int
    eps: float
    kinds: tuple[Kind, ...]
    hashed: tuple[bool, ...]  # Whether each layer's experts are chosen by token id.

    heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    output_rank: int
    window: int
    window_rope: Rope
    compressed_rope: Rope
    sparse_ratio: int
    dense_ratio: int

    index_heads: int
    index_dim: int
    index_top: int

    experts: int
    experts_top: int
    expert_width: int
    routed_scale: float
    gate_limit: float

    streams: int
    sinkhorn_rounds: int
    stream_eps: float

    implementation: Implementation = None

    @classmethod
    def read(cls, config: Mapping[str, Any], implementation: Implementation) -> Self:
        """A key that is absent takes transformers' default."""

        def number(name: str, default: float) -> float:
            return checks.number(f"{name} in config.json", config.get(name, default), 0)

        for name, value in _FIXED.items():
            if config.get(name, value) != value:
                raise ValueError(f"{name}={config[name]!r} is not supported for DeepSeek-V4; only {value!r} is")
        layers, head_dim = size(config, "num_hidden_layers", 43), size(config, "head_dim", 512)
        if not isinstance(rates := config.get("compress_rates") or {}, dict):
            raise ValueError(f"compress_rates must map layer types to ratios, not {rates!r}")
        window_rope, compressed_rope = _ropes(config, head_dim)
        return cls(
            vocab_size=size(config, "vocab_size", 129_280),
            hidden_size=size(config, "hidden_size", 4096),
            max_context=window_rope.max_context,
            eps=number("rms_norm_eps", 1e-6),
            kinds=_kinds(config, layers),
            hashed=_hashed(config, layers),
            heads=size(config, "num_attention_heads", 64),
            head_dim=head_dim,
            query_rank=size(config, "q_lora_rank", 1024),
            output_groups=size(config, "o_groups", 8),
            output_rank=size(config, "o_lora_rank", 1024),
            window=size(config, "sliding_window", 128),
            window_rope=window_rope,
            compressed_rope=compressed_rope,
            sparse_ratio=size(config, "compress_rate_csa", rates.get(Kind.SPARSE, 4)),
            dense_ratio=size(config, "compress_rate_hca", rates.get(Kind.DENSE, 128)),
            index_heads=size(config, "index_n_heads", 64),
            index_dim=size(config, "index_head_dim", 128),
            index_top=size(config, "index_topk", 512),
            experts=size(config, "n_routed_experts", 256),
            experts_top=size(config, "num_experts_per_tok", 6),
            expert_width=size(config, "moe_intermediate_size", 2048),
            routed_scale=number("routed_scaling_factor", 1.5),
            gate_limit=number("swiglu_limit", 10),
            streams=size(config, "hc_mult", 4),
            sinkhorn_rounds=size(config, "hc_sinkhorn_iters", 20),
            stream_eps=number("hc_eps", 1e-6),
            implementation=implementation,
        )

    def __post_init__(self) -> None:
        checks.integer("num_experts_per_tok", self.experts_top, 1, self.experts)
        if self.heads * self.head_dim % self.output_groups:
            raise ValueError(f"o_groups={self.output_groups} does not divide the heads' channels")
        if Kind.SPARSE in self.kinds:
            checks.integer("index_head_dim", self.index_dim, 2 * len(self.compressed_rope.frequencies))


def _schedule(config: Mapping[str, Any], name: str, known: Mapping[Any, Any], layers: int) -> tuple[Any, ...]:
    """It may run on past the last layer, for the MTP head."""
    given = config[name]
    if not isinstance(given, list) or len(given) < layers or any(each not in list(known) for each in given):
        raise ValueError(f"{name} must give one of {list(known)} for each of {layers} layers, not {given}")
    return tuple(known[each] for each in given[:layers])


def _kinds(config: Mapping[str, Any], layers: int) -> tuple[Kind, ...]:
    if config.get("layer_types") is not None:
        return _schedule(config, "layer_types", {kind.value: kind for kind in Kind}, layers)
    if config.get("compress_ratios") is None:
        raise ValueError("config.json must give layer_types or compress_ratios")
    return _schedule(config, "compress_ratios", _KINDS_BY_RATIO, layers)


def _hashed(config: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if config.get("mlp_layer_types") is not None:
        return _schedule(config, "mlp_layer_types", {"hash_moe": True, "moe": False}, layers)
    count = checks.integer("num_hash_layers", config.get("num_hash_layers", 3), 0)
    return tuple(layer < count for layer in range(layers))


def _ropes(config: Mapping[str, Any], head_dim: int) -> tuple[Rope, Rope]:
    """For window-only layers and for the others. Flat settings are the others' alone."""
    share = config.get("partial_rotary_factor") or size(config, "qk_rope_head_dim", head_dim // 8) / head_dim
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError(f"RoPE settings must be an object, not {given!r}")
    if not all(isinstance(given.get(name), dict) for name in ("main", "compress")):
        thetas = config.get("rope_theta", 10_000), config.get("compress_rope_theta", 160_000)
        main, compress = ({"rope_theta": theta, "partial_rotary_factor": share} for theta in thetas)
        given = {"main": main, "compress": {"attention_factor": 1} | given | compress}

    def rope(settings: dict[str, Any]) -> Rope:
        factor = checks.number("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1)
        if (channels := math.floor(head_dim * factor)) % 2 or not channels:
            raise ValueError(f"RoPE needs an even number of channels, not {channels}")
        limit = size(config, "max_position_embeddings", 2**20)
        flat = {"max_position_embeddings": limit, "rope_parameters": settings | {"partial_rotary_factor": 1}}
        return dataclasses.replace(Rope.from_config(flat, channels), max_context=limit)

    return rope(given["main"]), rope(given["compress"])
