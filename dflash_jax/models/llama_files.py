"""Loads Llama, Qwen2 and Qwen3 checkpoints."""

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dflash_jax.models.checkpoint import Checkpoint
from dflash_jax.models.decoder_files import attention_biases, read_decoder, read_decoder_config, size, take_table
from dflash_jax.models.llama import Llama
from dflash_jax.sharding import placed
from pallas_kernels import Implementation


def read_llama(checkpoint: Checkpoint, dtype: DTypeLike, implementation: Implementation, mesh: Mesh | None) -> Llama:
    config = checkpoint.config
    family = config["model_type"]
    decoder_config = read_decoder_config(config, implementation)
    decoder_config.on(mesh)  # A mesh that cannot work should not wait for the weights.
    table = size(config, "vocab_size"), decoder_config.hidden_size
    biased = ("q", "k", "v") if family == "qwen2" else attention_biases(config)
    if config.get("mlp_bias"):
        biased += ("gate", "up", "down")

    tensors, tied = checkpoint.tensors(dtype), config.get("tie_word_embeddings", False)
    # A tied checkpoint may keep the matrix under either name.
    only_head = tied and "model.embed_tokens.weight" not in tensors and "lm_head.weight" in tensors
    embedding = take_table(tensors, "lm_head.weight" if only_head else "model.embed_tokens.weight", *table, mesh)
    has_head = not tied or ("lm_head.weight" in tensors and not only_head)
    head = take_table(tensors, "lm_head.weight", *table, mesh) if has_head else None
    # Some tied checkpoints store the matrix twice. As in transformers, a head that differs is used.
    if tied and head is not None and jnp.array_equal(head, embedding):
        head = None
    decoder = read_decoder(tensors, "model.", decoder_config, head_norms=family == "qwen3", biased=biased, mesh=mesh)
    tensors.finish(unused=("rotary_emb.inv_freq",))
    return placed(Llama(embedding, decoder, head), mesh)
