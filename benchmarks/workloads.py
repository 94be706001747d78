"""What both sides run, and how a worker process reports."""

import json
import sys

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
# Target config, draft layers, taps, context.
MODELS = {"4B": (QWEN3_4B, 5, [1, 9, 17, 25, 33], 1024), "SmolLM2": (SMOLLM2, 3, [1, 8, 14, 20, 27], 256)}
NODES, ACCEPTED = 16, 5
BATCHES = {"4B": (1, 8), "SmolLM2": (1,)}
CPU_PROMPTS, CPU_TOKENS = 16, 128


def attention_label(batch, queries, keys):
    return f"attention {batch} x {queries} x {keys} (us)"


def round_label(model, batch):
    return f"round, {model} shape, batch {batch} (ms)"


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
