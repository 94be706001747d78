"""Loads DeepSeek-V4 checkpoints."""

import re

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dflash_jax import checks
from dflash_jax.models.checkpoint import Checkpoint, Tensors
from dflash_jax.models.deepseek.attention import Attention, Compressor
from dflash_jax.models.deepseek.cache import compressors
from dflash_jax.models.deepseek.config import Config, Kind
from dflash_jax.models.deepseek.experts import Experts
from dflash_jax.models.deepseek.model import DeepseekV4, Layer
from dflash_jax.models.deepseek.streams import Connection
from pallas_kernels import Implementation

MTP_PREFIX = "mtp.0."
# From the spellings of transformers' save_pretrained to those of the released checkpoints.
_SPELLINGS = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}
_NARROW = "F8", "F4", "I8", "U8"  # Pairs of FP4 weights are stored as bytes.
_REFUSAL = "DeepSeek-V4's FP8 and FP4 weights are not supported; convert them to bfloat16"


def read_deepseek(checkpoint: Checkpoint, dtype: DTypeLike, implementation: Implementation) -> DeepseekV4:
    if quantization := checkpoint.config.get("quantization_config"):
        raise ValueError(f"{checkpoint.name} has quantization_config={quantization}. {_REFUSAL} and drop that key")
    config = Config.read(checkpoint.config, implementation)
    tensors, table = open_tensors(checkpoint, dtype, mtp=False), (config.vocab_size, config.hidden_size)
    embedding = tensors.take("embed.weight", *table)
    tied = checkpoint.config.get("tie_word_embeddings") and "head.weight" not in tensors
    head = None if tied else tensors.take("head.weight", *table)
    layers = tuple(
        read_layer(tensors, f"layers.{index}.", config, kind, hashed=config.hashed[index])
        for index, kind in enumerate(config.kinds)
    )
    target = DeepseekV4(embedding, layers, read_head_connection(tensors, "", config), head, config)
    tensors.finish()
    return target


def open_tensors(checkpoint: Checkpoint, dtype: DTypeLike, *, mtp: bool) -> Tensors:
    """Either the MTP head's or the target's, under their released names."""

    def released(name: str) -> str | None:
        for pattern, replacement in _SPELLINGS.items():
            name = re.sub(pattern, replacement, name)
        return name if name.startswith(MTP_PREFIX if mtp else "mtp.") == mtp else None

    tensors = checkpoint.tensors(dtype)
    tensors.rename(released)
    for name, stored in tensors.stored_types().items():
        if stored.startswith(_NARROW):
            raise ValueError(f"{name} in {checkpoint.name} is stored as {stored}. {_REFUSAL}")
    return tensors


def read_layer(tensors: Tensors, prefix: str, config: Config, kind: Kind, *, hashed: bool) -> Layer:
    gates = config.streams, config.streams, config.streams**2
    return Layer(
        _connection(tensors, f"{prefix}hc_attn", f"{prefix}attn_norm", config, gates),
        _attention(tensors, f"{prefix}attn", config, kind),
        _connection(tensors, f"{prefix}hc_ffn", f"{prefix}ffn_norm", config, gates),
        _experts(tensors, f"{prefix}ffn", config, hashed),
    )


def read_head_connection(tensors: Tensors, prefix: str, config: Config) -> Connection:
    return _connection(tensors, f"{prefix}hc_head", f"{prefix}norm", config, (config.streams,))


def _exact(tensors: Tensors, name: str, *shape: int) -> Array:
    return tensors.take(name, *shape, dtype=jnp.float32)


def _connection(tensors: Tensors, name: str, norm: str, config: Config, gates: tuple[int, ...]) -> Connection:
    return Connection(
        weight=_exact(tensors, f"{name}_fn", sum(gates), config.streams * config.hidden_size),
        bias=_exact(tensors, f"{name}_base", sum(gates)),
        scales=_exact(tensors, f"{name}_scale", len(gates)).repeat(np.array(gates)),
        gain=_exact(tensors, f"{norm}.weight", config.hidden_size),
    )


def _attention(tensors: Tensors, name: str, config: Config, kind: Kind) -> Attention:
    hidden, rank, channels = config.hidden_size, config.query_rank, config.heads * config.head_dim
    groups, joined = config.output_groups, config.output_groups * config.output_rank

    def matrix(module: str, *shape: int) -> Array:
        return tensors.take(f"{name}.{module}.weight", *shape)

    inputs, own, index_queries = [matrix("wq_a", rank, hidden), matrix("wkv", config.head_dim, hidden)], {}, None
    for each, sizes in compressors(config, kind).items():
        module = "indexer.compressor" if each == "index" else "compressor"
        inputs += [matrix(f"{module}.{part}", sizes.width, hidden) for part in ("wkv", "wgate")]
        bias = _exact(tensors, f"{name}.{module}.ape", sizes.ratio, sizes.width)
        own[each] = Compressor(bias, _exact(tensors, f"{name}.{module}.norm.weight", sizes.dim))
    if kind == Kind.SPARSE:
        inputs.append(matrix("indexer.weights_proj", config.index_heads, hidden))
        index_queries = matrix("indexer.wq_b", config.index_heads * config.index_dim, rank)
    return Attention(
        inputs=jnp.concatenate(inputs),
        query_gain=_exact(tensors, f"{name}.q_norm.weight", rank),
        key_gain=_exact(tensors, f"{name}.kv_norm.weight", config.head_dim),
        queries=matrix("wq_b", channels, rank),
        index_queries=index_queries,
        compressors=own,
        sinks=_exact(tensors, f"{name}.attn_sink", config.heads),
        grouped_out=matrix("wo_a", joined, channels // groups).reshape(groups, config.output_rank, -1),
        out=matrix("wo_b", hidden, joined),
        kind=kind,
    )


def _experts(tensors: Tensors, name: str, config: Config, hashed: bool) -> Experts:
    hidden, width, count = config.hidden_size, config.expert_width, config.experts
    modules = [*(f"{name}.experts.{index}" for index in range(count)), f"{name}.shared_experts"]

    def stack(parts: tuple[str, ...], *shape: int) -> Array:
        each = [tensors.take(f"{module}.{part}.weight", *shape) for module in modules for part in parts]
        return jnp.concatenate(each).reshape(len(modules), -1, shape[1])

    if hashed:
        choice = tensors.take(f"{name}.gate.tid2eid", config.vocab_size, config.experts_top, dtype=jnp.int32)
        for extreme in (choice.min(), choice.max()):
            checks.integer(f"an expert in {name}.gate.tid2eid", int(extreme), 0, count - 1)
    else:
        choice = _exact(tensors, f"{name}.gate.bias", count)
    router = tensors.take(f"{name}.gate.weight", count, hidden)
    gate_up, down = stack(("w1", "w3"), width, hidden), stack(("w2",), hidden, width)
    return Experts(router, choice, gate_up, down, config.experts_top)
