# /// script
# requires-python = ">=3.15"
# dependencies = ["torch==2.16.0", "transformers==5.27.1"]
# ///
"""Writes deepseek_v4.npz: what transformers computes on the tiny DeepSeek-V4 checkpoint.

Run it with `uv run tests/golden/make_deepseek_v4.py`, which gives it an environment of its own.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))
from tests import tiny_v4  # noqa: E402

CONFIG, WEIGHTS, TOKENS = tiny_v4.CONFIG, tiny_v4.weights(), torch.tensor(tiny_v4.TOKENS)
# Rounding must not be able to change a choice, or a correct implementation could miss these logits.
MARGIN, TOLERANCE = 1e-4, 2e-5


def assert_no_tie(scores, chosen):
    best = scores.topk(chosen + 1).values
    gaps = (best[..., -2] - best[..., -1])[best[..., -1].isfinite()]
    assert (gaps > MARGIN).all(), f"a choice is {gaps.min():.1e} from a tie: change the seed of TOKENS"


def check_router(router, _, output):
    assert_no_tie(router.score_fn(output[0]) + router.e_score_correction_bias, CONFIG["num_experts_per_tok"])


def check_indexer(_, __, scores):
    queries, entries = scores.shape[1:]
    if queries == len(TOKENS):  # Shorter runs repeat these choices.
        hidden = torch.arange(entries) >= (torch.arange(queries)[:, None] + 1) // 4
        assert_no_tie(scores.masked_fill(hidden, -torch.inf), CONFIG["index_topk"])


def load(config, tensors, dtype=torch.float32):
    options = {"dtype": dtype, "experts_implementation": "eager", "output_loading_info": True}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tiny_v4.write(Path(folder), config, tensors)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    assert not any(report.values()), report
    checks = {"DeepseekV4TopKRouter": check_router, "DeepseekV4IndexerScorer": check_indexer}
    for module in model.modules():
        if check := checks.get(type(module).__name__):
            module.register_forward_hook(check)
    return model.eval()


def check_saved_form():
    """A fresh model shows the names too, as a loaded one may only echo those it was given."""
    loaded = load(tiny_v4.RELEASED_CONFIG, WEIGHTS)
    expected = {name: tensor.shape for name, tensor in WEIGHTS.items() if not name.startswith("mtp.")}
    for model in (loaded, transformers.AutoModelForCausalLM.from_config(loaded.config)):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            tensors, config = load_file(f"{folder}/model.safetensors"), Path(folder, "config.json").read_text()
        assert {name: tensor.shape for name, tensor in tensors.items()} == expected
        assert CONFIG.items() <= json.loads(config).items()


def load_mtp(dtype):
    """transformers has no MTP, but the head's layer, collapse and norm make a model of one layer."""
    tensors = {name: WEIGHTS[name] for name in ("model.embed_tokens.weight", "head.weight")}
    tensors["model.norm.weight"] = WEIGHTS["mtp.0.norm.weight"]
    tensors |= {f"model.hc_head.hc_{name}": WEIGHTS[f"mtp.0.hc_head_{name}"] for name in ("fn", "base", "scale")}
    for name, tensor in WEIGHTS.items():
        if name.startswith(("mtp.0.attn", "mtp.0.ffn", "mtp.0.hc_attn", "mtp.0.hc_ffn")):
            tensors[name.replace("mtp.0.", "model.layers.0.")] = tensor
    schedule = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    return load(CONFIG | schedule, tensors, dtype)


def run(model, tokens):
    """The logits, and the streams before their collapse."""
    streams = []
    with model.model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output[0])):
        return model(tokens[None], use_cache=False).logits[0], streams[0]


def mtp_projection(side, x):
    gain, matrix = (torch.tensor(WEIGHTS[f"mtp.0.{side}{name}.weight"]).to(x) for name in ("norm", "_proj"))
    return torch.nn.functional.rms_norm(x, gain.shape, gain, CONFIG["rms_norm_eps"]) @ matrix.T


def mtp_logits(target, mtp, length):
    """Greedy draft steps. Row i joins the streams at position i with token i + 1."""
    streams, tokens, steps = run(target, TOKENS[:length])[1], TOKENS[1 : length + 1], []
    for _ in range(tiny_v4.MTP_STEPS):
        embeddings = target.model.embed_tokens(tokens)
        embeddings[0] = 0
        rows = mtp_projection("h", streams) + mtp_projection("e", embeddings)[:, None]
        with mtp.model.layers[0].register_forward_pre_hook(lambda *_, rows=rows: rows[None]):
            logits, outputs = run(mtp, tokens)
        assert_no_tie(logits[-1:], 1)
        steps.append(logits[-1])
        streams, tokens = torch.cat([streams, outputs[-1:]]), torch.cat([tokens, logits[-1:].argmax(-1)])
    return torch.stack(steps)


def outputs(dtype):
    target, mtp = load(CONFIG, WEIGHTS, dtype), load_mtp(dtype)
    return {
        "logits": run(target, TOKENS)[0],
        "mtp_logits": mtp_logits(target, mtp, tiny_v4.MTP_AT),
        "mtp_early_logits": mtp_logits(target, mtp, tiny_v4.MTP_EARLY_AT),
    }


def chunked_logits(size):
    target = load(CONFIG, WEIGHTS)
    cache = transformers.DynamicCache(config=target.config)
    return torch.cat([target(chunk[None], cache=cache).logits[0] for chunk in TOKENS.split(size)])


def main():
    check_saved_form()
    found = outputs(torch.float32)
    close = {"rtol": 0, "atol": TOLERANCE, "check_dtype": False}
    torch.testing.assert_close(found, outputs(torch.float64), **close)
    for size in (1, 37):
        torch.testing.assert_close(found["logits"], chunked_logits(size), **close)
    np.savez_compressed(HERE / "deepseek_v4.npz", **{name: value.numpy() for name, value in found.items()})


if __name__ == "__main__":
    with torch.no_grad():
        main()
