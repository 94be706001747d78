"""Tiny checkpoints with seeded random weights. The golden script shares them, so this needs only numpy."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
QWEN2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "tie_word_embeddings": True}
QWEN3 = LLAMA | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_STRETCH = {"factor": 8.0, "original_max_position_embeddings": 16}
_LLAMA3 = _STRETCH | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _STRETCH | {"beta_fast": 2.0, "beta_slow": 0.25, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
TARGETS = {
    "llama": LLAMA,
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama3-rope": LLAMA | {"rope_theta": 100.0, "rope_scaling": {"rope_type": "llama3"} | _LLAMA3},
    "qwen2": QWEN2,
    "qwen2-sliding": QWEN2 | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen2-yarn": QWEN2 | {"rope_theta": 100.0, "rope_scaling": {"type": "yarn"} | _STRETCH},
    "qwen3": QWEN3,
    "qwen3-yarn": QWEN3 | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0} | _YARN},
}

DRAFTER = QWEN3 | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 2,
    "num_target_layers": 3,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1]},
}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SCALES = {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 1.5}
DRAFTERS = {
    "full": DRAFTER,
    "sliding": DRAFTER | _SLIDING,
    "sliding-both-ways": DRAFTER | _SLIDING | {"is_causal": False},
    "causal-biased": DRAFTER | {"is_causal": True, "attention_bias": True},
    "scaled": DRAFTER | {"dflash_config": DRAFTER["dflash_config"] | _SCALES},
}
_SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 3}
DFLASH2 = DRAFTER | {"architectures": ["DFlash2DraftModel"], "dflash_config": DRAFTER["dflash_config"] | _SELECTOR}
DRAFTERS["dflash2"] = DFLASH2 | _SLIDING | {"is_causal": False}
MARKOV = {"markov_rank": 6, "enable_confidence_head": True, "confidence_head_with_markov": True}
DSPARK = DRAFTER | {"architectures": ["DSparkDraftModel"], "dflash_config": DRAFTER["dflash_config"] | MARKOV}
FAMILIES = {"dflash": DRAFTER, "dflash2": DFLASH2, "dspark": DSPARK}
# With four tokens, a random drafter is often right.
FOUR_TOKENS = {"vocab_size": 4}
BUDGETS = range(20, 32)
TOKENS = np.random.RandomState(0).randint(48, size=64)
ANCHOR_AT = 21
GENERATIONS = {
    "repetition": {"repetition_penalty": 1.5},
    "short negative": {"guidance_scale": 2.5, "negative_prompt_ids": [4, 2]},
    "long negative": {"guidance_scale": 0.5, "negative_prompt_ids": TOKENS[20:45].tolist()},
}


def shapes(config):
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim, is_drafter = config.get("head_dim", hidden // heads), "dflash_config" in config
    keys, prefix = config["num_key_value_heads"] * dim, "" if is_drafter else "model."
    attention = {"q": (heads * dim, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, heads * dim)}
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape in attention.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (config["model_type"] == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (dim,), "self_attn.k_norm.weight": (dim,)}
    own, heads, vocab = config.get("dflash_config", {}), {}, config["vocab_size"]
    if rank := own.get("selector_rank"):
        size, groups = own["conv_kernel_size"], hidden // own["conv_group_size"]
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = 2, size, hidden
            layer[f"{name}.kernel_projection.weight"] = 2 * size * groups, hidden
        heads = {f"candidate_selector.{side}_codebook": (vocab, rank) for side in ("predecessor", "successor")}
        heads["candidate_selector.hidden_projection.weight"] = rank, hidden
    if rank := own.get("markov_rank"):
        heads = {f"markov_head.markov_w{side}.weight": (vocab, rank) for side in (1, 2)}
        heads |= {"confidence_head.proj.weight": (1, hidden + rank), "confidence_head.proj.bias": (1,)}

    found = {f"{prefix}layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    found[f"{prefix}norm.weight"] = (hidden,)
    if is_drafter:
        return found | heads | {"fc.weight": (hidden, 2 * hidden), "hidden_norm.weight": (hidden,)}
    tables = ["model.embed_tokens.weight"] + ([] if config["tie_word_embeddings"] else ["lm_head.weight"])
    return found | dict.fromkeys(tables, (config["vocab_size"], hidden))


def weights(config):
    def tensor(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)
        return (noise * (0.2 if len(shape) == 1 else shape[1] ** -0.5) + ("norm" in name)).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes(config).items()}


def write(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights(config) if tensors is None else tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
