"""Writes DFlash-family drafters for other programs, and for `load_drafter`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dflash_jax import files
from dflash_jax.drafters.dflash import DFlash
from dflash_jax.drafters.layouts import Layout, write_config
from dflash_jax.models.checkpoint import Source
from dflash_jax.models.decoder_files import decoder_options, decoder_tensors

FILES = "config.json", "model.safetensors", "mask_embedding.pt"


def save_drafter(
    drafter: DFlash,
    folder: Source,
    *,
    layout: Layout = "z-lab",
    dtype: DTypeLike = "bfloat16",
    target_name: Source | None = None,
) -> None:
    """Into a folder that holds no model yet. Speculators' layout needs `target_name`, the target's hub id or folder."""
    if not isinstance(drafter, DFlash):
        raise ValueError(f"only a DFlash, DFlash2 or DSpark drafter can be saved, not {type(drafter).__name__}")
    if (dtype := dtype if isinstance(dtype, str) else np.dtype(dtype).name) not in ("bfloat16", "float32"):
        raise ValueError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}")
    folder, config = Path(folder).expanduser(), drafter_config(drafter, layout, target_name) | {"dtype": dtype}
    if taken := [path.name for path in (*map(folder.joinpath, FILES), *folder.glob("*.safetensors")) if path.exists()]:
        raise FileExistsError(f"{folder} already holds {taken[0]}; remove it or choose another folder")
    tensors = {name: np.asarray(array).astype(dtype, order="C") for name, array in drafter_tensors(drafter).items()}
    if drafter.head_token_ids is not None:
        ids = np.asarray(drafter.head_token_ids, np.int64)
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(drafter.config.vocab_size), ids)}
    folder.mkdir(parents=True, exist_ok=True)
    files.write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    if drafter.mask_embedding is not None:
        import torch  # type: ignore[import-not-found]

        with files.whole(folder / "mask_embedding.pt") as partial:
            torch.save(torch.tensor(np.asarray(drafter.mask_embedding, np.float32)), partial)
    files.write_json(folder / "config.json", config)  # Last, because nothing loads without it.


def drafter_config(drafter: DFlash, layout: Layout, target_name: Source | None) -> dict[str, Any]:
    """Raises if the layout cannot hold this drafter."""
    if layout == "speculators" and drafter.mask_embedding is not None:
        raise ValueError("speculators' layout cannot express this drafter's mask_embedding.pt; use z-lab's")
    return write_config(drafter_options(drafter), layout, os.path.expanduser(target_name) if target_name else None)


def drafter_options(drafter: DFlash) -> dict[str, Any]:
    """As `read_options` gives them."""
    config, transitions, layer = drafter.config, drafter.transitions, drafter.decoder.layers[0]
    options = decoder_options(drafter.decoder.config) | {
        "family": config.family,
        "model_type": "qwen3",
        "attention_bias": layer.qkv.bias is not None,
        "vocab_size": config.vocab_size,
        "num_target_layers": config.target_layers,
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": list(config.taps),
    }
    if len(set(config.causal)) == 1:
        options["is_causal"] = config.causal[0]
    else:
        options["layer_types"] = ["sliding_attention" if causal else "full_attention" for causal in config.causal]
    # Each with the value at which it is left out.
    optional = {
        "sample_from_anchor": (config.shifted, None if config.family == "dspark" else False),
        "input_embedding_scale": (config.embedding_scale, 1),
        "output_multiplier": (config.logit_scale, 1),
        "final_logit_softcapping": (config.logit_cap, None),
        "target_hidden_size": (config.target_hidden_size, options["hidden_size"]),
        "draft_vocab_size": (None if drafter.head is None else len(drafter.head), None),
    }
    options |= {name: value for name, (value, usual) in optional.items() if value != usual}
    rank = transitions.successors.shape[1] if transitions else 0
    if layer.convolutions and transitions:
        size, group = layer.convolutions[0].sizes
        options |= {"conv_kernel_size": size, "conv_group_size": group}
        options |= {"selector_rank": rank, "selector_top_k": transitions.top_k}
    if config.family == "dspark":
        options |= {"markov_rank": rank, "markov_head_type": "vanilla"}
        options["enable_confidence_head"] = drafter.confidence is not None
        options["confidence_head_with_markov"] = drafter.confidence_sees_previous
    return options


def drafter_tensors(drafter: DFlash) -> dict[str, Array]:
    """Its floating-point tensors, by their names in a file."""
    tensors: dict[str, Any] = decoder_tensors(drafter.decoder) | {
        "fc.weight": drafter.fc.weight,
        "hidden_norm.weight": drafter.context_gain,
        "embed_tokens.weight": drafter.embedding,
        "lm_head.weight": drafter.head,
    }
    if transitions := drafter.transitions:
        ids = drafter.head_token_ids
        books = transitions.predecessors, transitions.successors if ids is None else transitions.successors[ids]
        if transitions.gate is None:
            tensors |= zip(("markov_head.markov_w1.weight", "markov_head.markov_w2.weight"), books, strict=True)
        else:
            parts = "predecessor_codebook", "successor_codebook", "hidden_projection.weight"
            tensors |= zip((f"candidate_selector.{part}" for part in parts), (*books, transitions.gate), strict=True)
    if confidence := drafter.confidence:
        tensors |= {"confidence_head.proj.weight": confidence.weight, "confidence_head.proj.bias": confidence.bias}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
