"""Loads DFlash, DFlash2 and DSpark drafters."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array

from dflash_jax import checks
from dflash_jax.drafters.dflash import DFlash, DFlashConfig, context_projection
from dflash_jax.drafters.layouts import read_options
from dflash_jax.drafters.transitions import Transitions
from dflash_jax.models import Target, mesh_of
from dflash_jax.models.checkpoint import Checkpoint, Source, Tensors
from dflash_jax.models.decoder import Projection
from dflash_jax.models.decoder_files import (
    attention_biases,
    read_decoder,
    read_decoder_config,
    size,
    sliding_layers,
    take,
    take_table,
)
from dflash_jax.sharding import placed
from pallas_kernels import Implementation


def load_drafter(source: Source | Checkpoint, target: Target, *, implementation: Implementation = None) -> DFlash:
    """Loads a hub id or folder in the target's dtype and on its mesh. Refuses a drafter made for another model."""
    checkpoint = Checkpoint.of(source)
    drafter = assemble(read_options(checkpoint.config), checkpoint.tensors, target, implementation)
    if (path := checkpoint.folder / "mask_embedding.pt").exists():
        drafter = drafter.replace(mask_embedding=_read_mask_embedding(path, drafter))
    return placed(drafter, mesh_of(target))


def assemble(
    options: Mapping[str, Any], open_tensors: Callable[[Any], Tensors], target: Target, implementation: Implementation
) -> DFlash:
    """Opens the tensors, in the target's dtype, only once the options are known to fit."""
    decoder_config = read_decoder_config(options, implementation)
    causal = sliding_layers(options)
    if options.get("use_swa"):
        window = size(options, "sliding_window")
        decoder_config = dataclasses.replace(decoder_config, windows=(window,) * len(causal))
        causal = [False] * len(causal)
    config = _read_config(options, target, causal)
    config.check(target)
    hidden, vocab, convolved = decoder_config.hidden_size, config.vocab_size, None
    draft_vocab, own_width = size(options, "draft_vocab_size", vocab), hidden != config.target_hidden_size
    if config.family == "dflash2":
        convolved = size(options, "conv_kernel_size"), size(options, "conv_group_size")
        if hidden % convolved[1]:
            raise ValueError(f"conv_group_size ({convolved[1]}) must divide hidden_size ({hidden})")
        if config.shifted or draft_vocab != vocab:
            raise ValueError("a DFlash2 drafter with sample_from_anchor or a smaller draft_vocab_size is not supported")

    tensors, biased, mesh = open_tensors(target.embedding.dtype), attention_biases(options), mesh_of(target)
    with checks.about("the drafter: "):
        decoder_config.on(mesh)
    decoder = read_decoder(tensors, "", decoder_config, head_norms=True, biased=biased, convolved=convolved, mesh=mesh)
    fc = Projection(take(tensors, "fc.weight", hidden, len(config.taps) * config.target_hidden_size, mesh=mesh, axis=1))
    drafter = DFlash(decoder, fc, tensors.take("hidden_norm.weight", hidden), context_projection(decoder), config)
    if own_width:
        drafter = drafter.replace(embedding=take_table(tensors, "embed_tokens.weight", vocab, hidden, mesh))
    if own_width or draft_vocab != vocab:
        drafter = drafter.replace(head=take_table(tensors, "lm_head.weight", draft_vocab, hidden, mesh))
    if draft_vocab != vocab:
        offsets = tensors.take("d2t", draft_vocab, dtype=jnp.int32)
        drafter = drafter.replace(head_token_ids=offsets + jnp.arange(draft_vocab))
    if config.family != "dflash":
        drafter = (_with_selector if config.family == "dflash2" else _with_dspark_heads)(drafter, options, tensors)
    # Trainers often save frozen copies of the target's tensors.
    tensors.finish(unused=("embed_tokens.weight", "lm_head.weight", "verifier_norm.weight", "t2d"))
    return drafter


def _with_selector(drafter: DFlash, options: Mapping[str, Any], tensors: Tensors) -> DFlash:
    vocab, rank = drafter.config.vocab_size, size(options, "selector_rank")
    names = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]
    books = [tensors.take(f"{name}.weight" if f"{name}.weight" in tensors else name, vocab, rank) for name in names]
    gate = tensors.take("candidate_selector.hidden_projection.weight", rank, len(drafter.context_gain))
    return drafter.replace(transitions=Transitions(books[0], books[1], gate, size(options, "selector_top_k")))


def _with_dspark_heads(drafter: DFlash, options: Mapping[str, Any], tensors: Tensors) -> DFlash:
    vocab, ids = drafter.config.vocab_size, drafter.head_token_ids
    if rank := checks.integer("markov_rank", options.get("markov_rank", 0), 0):
        predecessors = tensors.take("markov_head.markov_w1.weight", vocab, rank)
        successors = tensors.take("markov_head.markov_w2.weight", vocab if ids is None else len(ids), rank)
        successors = successors if ids is None else jnp.zeros_like(predecessors).at[ids].set(successors)
        drafter = drafter.replace(transitions=Transitions(predecessors, successors))
    if options.get("enable_confidence_head"):
        width = len(drafter.context_gain) + rank * options.get("confidence_head_with_markov", False)
        weight, bias = (
            tensors.take("confidence_head.proj.weight", 1, width),
            tensors.take("confidence_head.proj.bias", 1),
        )
        drafter = drafter.replace(confidence=Projection(weight, bias))
    return drafter


def _read_config(options: Mapping[str, Any], target: Target, causal: list[bool]) -> DFlashConfig:
    target_layers, vocab_size = size(options, "num_target_layers", target.layer_count), size(options, "vocab_size")
    taps = options.get("target_layer_ids", default_taps(target_layers, len(causal)))
    forced = options.get("is_causal", options.get("causal"))
    return DFlashConfig(
        block_size=checks.integer("block_size", options.get("block_size", 16), 2),
        mask_token_id=checks.integer("mask_token_id", options.get("mask_token_id"), 0, vocab_size - 1),
        taps=checks.taps("target_layer_ids", taps, target_layers),
        causal=tuple(default if forced is None else bool(forced) for default in causal),
        target_layers=target_layers,
        target_hidden_size=size(options, "target_hidden_size", options["hidden_size"]),
        vocab_size=vocab_size,
        family=options["family"],
        shifted=bool(options.get("sample_from_anchor")),
        embedding_scale=checks.number("input_embedding_scale", options.get("input_embedding_scale", 1), 0),
        logit_scale=checks.number("output_multiplier", options.get("output_multiplier", 1), 0),
        logit_cap=checks.number("final_logit_softcapping", options.get("final_logit_softcapping", 0), 0) or None,
    )


def default_taps(target_layers: int, draft_layers: int = 5) -> list[int]:
    """One tap for each draft layer, spread evenly from layer 1 to the third from last."""
    if draft_layers == 1:
        return [target_layers // 2]
    spread = (round(1 + index * (target_layers - 4) / (draft_layers - 1)) for index in range(draft_layers))
    return sorted({min(max(layer, 0), target_layers - 1) for layer in spread})  # A shallow target has fewer.


def _read_mask_embedding(path: Path, drafter: DFlash) -> Array:
    try:
        import torch  # type: ignore[import-not-found]
    except ImportError:
        raise ValueError(f"{path} is a PyTorch file; install torch to load this drafter") from None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    row, like = saved.get("embedding") if isinstance(saved, dict) else saved, drafter.context_gain
    if row is None or not torch.is_tensor(row) or row.numel() != like.size:
        raise ValueError(f"{path} must hold an embedding of {like.size} values")
    return jnp.asarray(row.detach().float().numpy().reshape(-1), like.dtype)
