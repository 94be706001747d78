"""Loads Llama, Qwen2 and Qwen3 checkpoints."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.models.decoder_files import attention_biases, read_decoder, read_decoder_config, size
from dflash_jax.models.llama import Llama
from pallas_kernels import Implementation, backend

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def load_target(
    source: Source | Checkpoint, *, dtype: DTypeLike | None = None, implementation: Implementation = None
) -> Llama:
    """Loads a hub id or folder. `dtype` defaults to bfloat16 on a GPU and float32 elsewhere."""
    if dtype is None:
        dtype = "bfloat16" if backend.on_gpu() else "float32"
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise ValueError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}")
    backend.uses_triton(implementation)
    checkpoint = Checkpoint.of(source)
    config = checkpoint.config
    family = str(config.get("model_type"))
    architectures = config.get("architectures") or [_ARCHITECTURES.get(family)]
    if family not in _ARCHITECTURES or architectures != [_ARCHITECTURES[family]]:
        raise ValueError(
            f"architecture {config.get('architectures')} (model_type {family!r}) is not supported as a target; "
            f"use one of {', '.join(_ARCHITECTURES.values())}"
        )
    decoder_config = read_decoder_config(config, implementation)
    table = size(config, "vocab_size"), decoder_config.hidden_size
    biased = ("q", "k", "v") if family == "qwen2" else attention_biases(config)
    if config.get("mlp_bias"):
        biased += ("gate", "up", "down")

    tensors, tied = checkpoint.tensors(jnp.dtype(dtype)), config.get("tie_word_embeddings", False)
    embedding = tensors.take("model.embed_tokens.weight", *table)
    head = tensors.take("lm_head.weight", *table) if not tied or "lm_head.weight" in tensors else None
    # Some tied checkpoints store the matrix twice. As in transformers, a head that differs is used.
    if tied and head is not None and jnp.array_equal(head, embedding):
        head = None
    decoder = read_decoder(tensors, "model.", decoder_config, head_norms=family == "qwen3", biased=biased)
    tensors.finish(unused=("rotary_emb.inv_freq",))
    return Llama(embedding, decoder, head)
