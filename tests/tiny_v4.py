"""A tiny DeepSeek-V4 checkpoint with seeded random weights. The golden script shares it, so this needs only numpy."""

import zlib

import numpy as np

from tests import tiny

_SHARED = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 128,
    "index_n_heads": 32,  # With few heads, the ReLU makes scores tie at zero.
    "index_head_dim": 16,
    "index_topk": 8,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,  # About one standard deviation, so that the clamps bite.
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
_CSA, _HCA, _PARTIAL = "compressed_sparse_attention", "heavily_compressed_attention", {"partial_rotary_factor": 0.25}
# As transformers saves it.
CONFIG = _SHARED | {
    "layer_types": ["sliding_attention", _CSA, _HCA, _CSA],
    "compress_rates": {_CSA: 4, _HCA: 128},
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    **_PARTIAL,
    "rope_parameters": {
        "main": {"rope_type": "default", "rope_theta": 10000.0} | _PARTIAL,
        "compress": {"rope_type": "yarn", "rope_theta": 160000.0, "attention_factor": 1.0} | _YARN | _PARTIAL,
    },
}
# The same model as DeepSeek describes it. The last ratio is the MTP layer's.
RELEASED_CONFIG = _SHARED | {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1, "rope_scaling": _YARN}

# The golden script checks that this seed keeps every choice of entries and experts clear of a tie.
TOKENS = np.random.RandomState(9).randint(CONFIG["vocab_size"], size=300)
# Tokens that the target has run when drafting starts. Only the early drafts have position 0 in their window.
MTP_AT, MTP_EARLY_AT, MTP_STEPS = 200, 5, 3


def _prefixed(prefix, named):
    return {prefix + name: value for name, value in named.items()}


def _gate_shapes(prefix, outputs, scales):
    inputs = CONFIG["hc_mult"] * CONFIG["hidden_size"]
    return _prefixed(prefix, {"fn": (outputs, inputs), "base": (outputs,), "scale": (scales,)})


def _compressor_shapes(ratio, dim):
    width = 2 * dim if ratio == 4 else dim
    projections = dict.fromkeys(("wkv.weight", "wgate.weight"), (width, CONFIG["hidden_size"]))
    return projections | {"ape": (ratio, width), "norm.weight": (dim,)}


def _layer_shapes(ratio, *, hashed=False, kv_norm="norm"):
    hidden, heads, dim = CONFIG["hidden_size"], CONFIG["num_attention_heads"], CONFIG["head_dim"]
    rank, groups, streams = CONFIG["q_lora_rank"], CONFIG["o_groups"], CONFIG["hc_mult"]
    mlp, experts = CONFIG["moe_intermediate_size"], CONFIG["n_routed_experts"]
    found = {
        "attn_norm.weight": (hidden,),
        "attn.wq_a.weight": (rank, hidden),
        "attn.q_norm.weight": (rank,),
        "attn.wq_b.weight": (heads * dim, rank),
        "attn.wkv.weight": (dim, hidden),
        f"attn.{kv_norm}.weight": (dim,),
        "attn.attn_sink": (heads,),
        "attn.wo_a.weight": (groups * CONFIG["o_lora_rank"], heads * dim // groups),
        "attn.wo_b.weight": (hidden, groups * CONFIG["o_lora_rank"]),
        "ffn_norm.weight": (hidden,),
        "ffn.gate.weight": (experts, hidden),
    }
    if hashed:
        found["ffn.gate.tid2eid"] = CONFIG["vocab_size"], CONFIG["num_experts_per_tok"]
    else:
        found["ffn.gate.bias"] = (experts,)
    expert = {"w1.weight": (mlp, hidden), "w2.weight": (hidden, mlp), "w3.weight": (mlp, hidden)}
    for name in ("shared_experts", *(f"experts.{i}" for i in range(experts))):
        found |= _prefixed(f"ffn.{name}.", expert)
    for name in ("hc_attn_", "hc_ffn_"):
        found |= _gate_shapes(name, (2 + streams) * streams, 3)
    if ratio:
        found |= _prefixed("attn.compressor.", _compressor_shapes(ratio, dim))
    if ratio == 4:
        index_heads, index_dim = CONFIG["index_n_heads"], CONFIG["index_head_dim"]
        found |= _prefixed("attn.indexer.compressor.", _compressor_shapes(ratio, index_dim))
        found["attn.indexer.wq_b.weight"] = index_heads * index_dim, rank
        found["attn.indexer.weights_proj.weight"] = index_heads, hidden
    return found


def shapes():
    """The target under the names that transformers saves, and the MTP head, which it drops, under DeepSeek's."""
    hidden, streams = CONFIG["hidden_size"], CONFIG["hc_mult"]
    found = dict.fromkeys(("model.embed_tokens.weight", "head.weight"), (CONFIG["vocab_size"], hidden))
    found |= {"model.norm.weight": (hidden,)} | _gate_shapes("model.hc_head.hc_", streams, 1)
    for i, ratio in enumerate(RELEASED_CONFIG["compress_ratios"][:-1]):
        found |= _prefixed(f"model.layers.{i}.", _layer_shapes(ratio, hashed=i < RELEASED_CONFIG["num_hash_layers"]))
    head = _layer_shapes(0, kv_norm="kv_norm") | _gate_shapes("hc_head_", streams, 1)
    head |= dict.fromkeys(("e_proj.weight", "h_proj.weight"), (hidden, hidden))
    head |= dict.fromkeys(("enorm.weight", "hnorm.weight", "norm.weight"), (hidden,))
    return found | _prefixed("mtp.0.", head)


def weights():
    def tensor(name, shape):
        random = np.random.RandomState(zlib.crc32(name.encode()))
        if name.endswith("tid2eid"):  # A token's experts are distinct.
            return random.rand(shape[0], CONFIG["n_routed_experts"]).argsort()[:, : shape[1]].astype(np.int64)
        deviation = 0.2 if len(shape) == 1 else shape[1] ** -0.5
        if name.endswith(("ape", "sink", "base", "embed_tokens.weight")):
            deviation = 1
        return (random.randn(*shape) * deviation + name.endswith(("norm.weight", "scale"))).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes().items()}


def write(folder, config=CONFIG, tensors=None):
    return tiny.write(folder, config, weights() if tensors is None else tensors)
