"""Loads DFlash drafters in z-lab's layout."""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array

from dflash_jax import checks
from dflash_jax.drafters.dflash import DFlash, DFlashConfig, context_projection
from dflash_jax.models import Target
from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.models.decoder import Projection
from dflash_jax.models.decoder_files import attention_biases, read_decoder, read_decoder_config, size, sliding_layers
from pallas_kernels import Implementation

_FLAGS = "is_causal", "causal", "use_swa", "sample_from_anchor"
_DFLASH_KEYS = {
    *_FLAGS,
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "swa_window_size"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("draft_vocab_size", "target_hidden_size"),
}


def load_drafter(source: Source | Checkpoint, target: Target, *, implementation: Implementation = None) -> DFlash:
    """Loads a hub id or folder in the target's dtype, and refuses a drafter made for another model."""
    checkpoint = Checkpoint.of(source)
    options = _read_options(checkpoint.config)
    decoder_config = read_decoder_config(options, implementation)
    causal = sliding_layers(options)
    if options.get("use_swa"):
        window = size(options, "sliding_window")
        decoder_config = dataclasses.replace(decoder_config, windows=(window,) * len(causal))
        causal = [False] * len(causal)
    config = _read_config(options, target, causal)
    config.check(target)

    tensors, hidden, vocab = checkpoint.tensors(target.embedding.dtype), decoder_config.hidden_size, config.vocab_size
    decoder = read_decoder(tensors, "", decoder_config, head_norms=True, biased=attention_biases(options))
    fc = Projection(tensors.take("fc.weight", hidden, len(config.taps) * config.target_hidden_size))
    drafter = DFlash(decoder, fc, tensors.take("hidden_norm.weight", hidden), context_projection(decoder), config)
    draft_vocab, own_width = size(options, "draft_vocab_size", vocab), hidden != config.target_hidden_size
    if own_width:
        drafter = drafter.replace(embedding=tensors.take("embed_tokens.weight", vocab, hidden))
    if own_width or draft_vocab != vocab:
        drafter = drafter.replace(head=tensors.take("lm_head.weight", draft_vocab, hidden))
    if draft_vocab != vocab:
        offsets = tensors.take("d2t", draft_vocab, integer=True)
        drafter = drafter.replace(head_token_ids=offsets + jnp.arange(draft_vocab))
    # Trainers often save frozen copies of the target's tensors.
    tensors.finish(unused=("embed_tokens.weight", "lm_head.weight", "verifier_norm.weight", "t2d"))
    if (path := checkpoint.folder / "mask_embedding.pt").exists():
        drafter = drafter.replace(mask_embedding=_read_mask_embedding(path, drafter))
    return drafter


def _read_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with `dflash_config` laid over it."""
    if not isinstance(nested := config.get("dflash_config") or {}, dict):
        raise ValueError(f"dflash_config must be an object, not {nested!r}")
    options = {name: value for part in (config, nested) for name, value in part.items() if value is not None}
    _refuse_other_layouts(options)
    if unknown := sorted(name for name in nested.keys() - _DFLASH_KEYS if nested[name] is not None):
        raise ValueError(f"dflash_config has unknown options: {', '.join(unknown)}")
    for name in _FLAGS:
        checks.flag(name, options.get(name, False))
    return options | ({"sliding_window": options["swa_window_size"]} if "swa_window_size" in options else {})


def _refuse_other_layouts(options: Mapping[str, Any]) -> None:
    """Several families share DFlash's tensors but read them differently."""
    markers = [name for name in ("speculators_model_type", "projector_type", "markov_head_type") if name in options]
    if options.get("architectures") != ["DFlashDraftModel"]:
        markers.append("architectures")
    if markers:
        found = ", ".join(f"{name} {options.get(name)!r}" for name in markers)
        raise ValueError(f"a drafter with {found} is not supported; only z-lab's DFlashDraftModel layout is")


def _read_config(options: Mapping[str, Any], target: Target, causal: list[bool]) -> DFlashConfig:
    target_layers, vocab_size = size(options, "num_target_layers", target.layer_count), size(options, "vocab_size")
    taps = options.get("target_layer_ids", default_taps(target_layers, len(causal)))
    if not isinstance(taps, list) or not taps:
        raise ValueError(f"target_layer_ids must be a list of layers, not {taps!r}")
    taps = [checks.integer("each of target_layer_ids", tap, 0, target_layers - 1) for tap in taps]
    if taps != sorted(set(taps)):
        raise ValueError(f"target_layer_ids must increase, not {taps}")
    forced = options.get("is_causal", options.get("causal"))
    return DFlashConfig(
        block_size=checks.integer("block_size", options.get("block_size", 16), 2),
        mask_token_id=checks.integer("mask_token_id", options.get("mask_token_id"), 0, vocab_size - 1),
        taps=tuple(taps),
        causal=tuple(default if forced is None else bool(forced) for default in causal),
        target_layers=target_layers,
        target_hidden_size=size(options, "target_hidden_size", options["hidden_size"]),
        vocab_size=vocab_size,
        shifted=bool(options.get("sample_from_anchor")),
        embedding_scale=checks.number("input_embedding_scale", options.get("input_embedding_scale", 1), 0),
        logit_scale=checks.number("output_multiplier", options.get("output_multiplier", 1), 0),
        logit_cap=checks.number("final_logit_softcapping", options.get("final_logit_softcapping", 0), 0) or None,
    )


def default_taps(target_layers: int, draft_layers: int) -> list[int]:
    """One tap for each draft layer, spread evenly from layer 1 to the third from last."""
    if draft_layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (draft_layers - 1)) for index in range(draft_layers)]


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
