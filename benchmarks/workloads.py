"""What both sides run, and how a worker process reports."""

import json
import sys
from typing import NamedTuple

import numpy as np

PAGE_SIZE = 128
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
# Batch, queries, keys. The keys include the queries' own.
ATTENTION = [
    (1, 1, 1024),
    (1, 16, 1024),
    (1, 16, 8192),
    (1, 16, 32768),
    (32, 1, 4096),
    (32, 16, 4096),
    (1, 1024, 16384),
    (1, 8192, 8192),
]

QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
SMOLLM2 = QWEN3_4B | {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "rope_theta": 1e5,
    "max_position_embeddings": 8192,
}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288}
# Target config, draft layers, taps.
MODELS = {
    "4B": (QWEN3_4B, 5, [1, 9, 17, 25, 33]),
    "4B-2507": (QWEN3_4B | {"max_position_embeddings": 262_144, "rope_theta": 5e6}, 5, [1, 9, 17, 25, 33]),
    "8B": (QWEN3_8B, 5, [1, 9, 17, 25, 33]),
    "SmolLM2": (SMOLLM2, 3, [1, 8, 14, 20, 27]),
}
NODES, ACCEPTED = 16, 5
LONG_PROMPTS, RESIDENT_CHUNKS = [32_768, 131_072], [2048, 8192, 16_384]


class Round(NamedTuple):
    model: str = "4B"
    batch: int = 1
    nodes: int = NODES
    context: int = 1024
    weights: str = "bfloat16"

    @property
    def label(self):
        return f"round, {self.model} {self.weights}, {self.batch} x {self.nodes} nodes, context {self.context} (ms)"


PEER_ROUNDS = [
    Round(),
    Round(batch=8),
    Round(batch=32),
    Round(context=32768),
    Round("8B"),
    Round("SmolLM2", context=256),
]
ROUNDS = [
    *(Round(nodes=nodes, weights=weights) for weights in ("packed", "int8") for nodes in (16, 32)),
    Round(nodes=32),
    Round(nodes=64),
    *PEER_ROUNDS,
]


class Training(NamedTuple):
    model: str = "SmolLM2"
    texts: int = 32  # In a step.
    length: int = 272
    anchors: int = 32  # For each text.
    captured: bool = False
    optimizer: str = "muon"
    family: str = "dflash"

    @property
    def label(self):
        return f"step, {self.model}, {self.family}, {self.texts} x {self.length}, {self.optimizer}"


TRAINING = [
    *(Training(family=family) for family in ("dflash", "dflash2", "dspark")),
    *(Training("4B", 1, 3072, 512, True, optimizer) for optimizer in ("adamw", "muon")),
]
TRAINED = {"minutes": 5, "family": "dflash2", "temperature": 0.4, "learning-rate": 3e-3}
TRAINED |= {"cross-entropy": 0.1, "total-variation": 1.8}
CPU_PROMPTS, CPU_TOKENS = 16, 128

# Without a layer schedule: each kind of layer is timed alone.
V4_FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129_280,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2**20,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65_536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
}
V4_NODES = 8
V4_CONTEXT = 2**20 - V4_NODES
V4_LAYERS = {"window": 0, "ratio 4": 4, "ratio 128": 128}

VOCAB = QWEN3_4B["vocab_size"]
SAMPLING_ROWS = 1, 16, 64, 256, 1024
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.2}
_BOTH, _TOP_P = {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}
# The kind of logits, and the filters.
SAMPLING = [
    ("normal", _BOTH),
    ("normal", _TOP_P),
    ("normal", {"top_k": 1000, "top_p": 0.9}),
    *((kind, filters) for kind in ("flat", "nearly flat", "real") for filters in (_BOTH, _TOP_P)),
    ("real", {"top_k": 1000, "top_p": 0.9}),
]


def sampling_inputs(kind, rows, real_logits):
    """Logits [requests, nodes, vocab], and each request's 512 output tokens and 16 biases."""
    random, nodes = np.random.default_rng(0), min(rows, NODES)
    if kind == "real":
        logits = np.load(real_logits, mmap_mode="r")[:rows].astype(np.float32)
    else:
        deviation = {"normal": 3, "nearly flat": 0.01, "flat": 0}[kind]
        logits = random.standard_normal((rows, VOCAB), np.float32) * deviation
    ids = random.integers(logits.shape[-1], size=(rows // nodes, 512 + 16)).tolist()
    # Only downwards, so that a flat row stays flat at the top.
    biases = [dict.fromkeys(each[512:], -1.0) for each in ids]
    return logits.reshape(-1, nodes, logits.shape[-1]), [each[:512] for each in ids], biases


def sampling_cases(real_logits):
    return [(kind, filters) for kind, filters in SAMPLING if real_logits or kind != "real"]


def sampling_label(kind, filters, rows):
    return f"{kind}, {', '.join(f'{name} {value}' for name, value in filters.items())}, {rows} rows (us)"


def attention_label(batch, queries, keys):
    return f"attention {batch} x {queries} x {keys} (us)"


def v4_context_label(kind):
    return f"V4-Flash layer, {kind}, context reached (tokens)"


def v4_layer_label(kind):
    return f"V4-Flash layer, {kind}, {V4_NODES} nodes, context {V4_CONTEXT} (us)"


def rotation(batch, queries, keys):
    """Layers of KV to cycle through, so that none is still in L2 at its next turn, and calls in one launch."""
    layer_bytes = batch * keys * KV_HEADS * HEAD_DIM * 4
    layers = max(2**28 // layer_bytes, 2)
    return layers, max(layers, 8 if queries > NODES else 32)


def report(label, value):
    print(json.dumps([label, value]), flush=True)


def work(measure):
    """Runs a worker with the arguments that `python -m benchmarks` passed it."""
    measure(**json.loads(sys.argv[1]))
