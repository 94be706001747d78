"""A round on cuBLAS and FlashInfer kernels, as a CUDA graph: no host work and no update of the drafter's context."""

import flashinfer
import torch
from torch.nn.functional import linear

from benchmarks import workloads as w
from benchmarks.peers.attention import Paged, ints, normal
from benchmarks.peers.timing import replay_seconds


def make_pass(config, embedding, layers, batch, context, *, causal, head_norms):
    """A function from a block of tokens to the greedy choice after each."""
    hidden, mlp, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    shapes = ((heads + 2 * kv_heads) * dim, hidden), (hidden, heads * dim), (2 * mlp, hidden), (hidden, mlp)
    weights = [[normal(*shape) * 0.02 for shape in shapes] for _ in range(layers)]
    gain, head_gain = normal(hidden) * 0.02 + 1, normal(dim) * 0.02 + 1
    paged = Paged(layers, batch, w.NODES, context + w.NODES, heads, kv_heads, dim, causal=causal)
    sequences = ints(torch.arange(batch).repeat_interleave(w.NODES))
    positions = ints(torch.arange(w.NODES).repeat(batch) + context)
    table = paged.pages, paged.page_starts, paged.last_lengths

    def forward(tokens):
        residual = embedding[tokens]
        x = flashinfer.rmsnorm(residual, gain)
        for (qkv, out, gate_up, down), pool in zip(weights, paged.pools, strict=True):
            q, k, v = linear(x, qkv).view(len(x), -1, dim).split([heads, kv_heads, kv_heads], dim=1)
            if head_norms:
                q, k = flashinfer.rmsnorm(q, head_gain), flashinfer.rmsnorm(k, head_gain)
            flashinfer.apply_rope_pos_ids_inplace(q, k, positions, rope_theta=config["rope_theta"])
            flashinfer.append_paged_kv_cache(k, v, sequences, positions, pool, *table, kv_layout="HND")
            x = linear(paged.wrapper.run(q, pool).flatten(1), out)
            flashinfer.fused_add_rmsnorm(x, residual, gain)
            x = linear(flashinfer.silu_and_mul(linear(x, gate_up)), down)
            flashinfer.fused_add_rmsnorm(x, residual, gain)
        return linear(x, embedding).argmax(dim=-1)

    return forward


def round_seconds(model, batch, context):
    config, draft_layers, _ = w.MODELS[model]
    embedding = normal(config["vocab_size"], config["hidden_size"]) * 0.02
    draft = make_pass(config, embedding, draft_layers, batch, context, causal=False, head_norms=True)
    layers, head_norms = config["num_hidden_layers"], config["model_type"] == "qwen3"
    verify = make_pass(config, embedding, layers, batch, context, causal=True, head_norms=head_norms)
    tokens = torch.randint(config["vocab_size"], (batch * w.NODES,), device="cuda")
    return replay_seconds(lambda: verify(draft(tokens)))


def measure():
    for case in w.PEER_ROUNDS:
        w.report(case.label, round_seconds(case.model, case.batch, case.context) * 1e3)


if __name__ == "__main__":
    w.work(measure)
