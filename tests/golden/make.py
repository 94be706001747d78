# /// script
# requires-python = ">=3.15"
# dependencies = ["dflash==0.1.0", "torch==2.16.0", "transformers==5.24.1"]
# ///
"""Writes outputs.npz: what transformers and z-lab's dflash compute on the tiny checkpoints.

Run it with `uv run tests/golden/make.py`, which gives it an environment of its own.
"""

import sys
import tempfile
import time
from pathlib import Path

import dflash.model
import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import tiny  # noqa: E402


def load(kind, config):
    with tempfile.TemporaryDirectory() as folder:
        model, report = kind.from_pretrained(tiny.write(Path(folder), config), output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def load_drafter(config):
    return load(getattr(dflash.model, config["architectures"][0]), config)


def outputs():
    causal_lm = transformers.AutoModelForCausalLM
    tokens = torch.tensor(tiny.TOKENS)[None]
    for name, config in tiny.TARGETS.items():
        yield f"target/{name}", load(causal_lm, config)(tokens).logits[0]

    target = load(causal_lm, tiny.QWEN3)
    for name, options in tiny.GENERATIONS.items():
        given = {key: torch.tensor([value]) if isinstance(value, list) else value for key, value in options.items()}
        yield f"generate/{name}", target.generate(tokens[:, :9], do_sample=False, max_new_tokens=30, **given)[0, 9:]

    states = target(tokens[:, : tiny.ANCHOR_AT], output_hidden_states=True).hidden_states
    for name, config in tiny.DRAFTERS.items():
        drafter = load_drafter(config)
        block = torch.tensor([[tiny.TOKENS[tiny.ANCHOR_AT]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
        hidden = drafter(
            target_hidden=dflash.model.extract_context_feature(states, drafter.target_layer_ids),
            noise_embedding=target.model.embed_tokens(block) * config["dflash_config"].get("input_embedding_scale", 1),
            position_ids=torch.arange(tiny.ANCHOR_AT + drafter.block_size)[None],
        )
        yield f"drafter/{name}", drafter.compute_logits(hidden[0, 1:], target.lm_head)

    dflash.model._cuda_time = time.perf_counter
    target = load(causal_lm, tiny.QWEN3 | tiny.FOUR_TOKENS)
    for family in ("dflash", "dflash2"):
        drafter = load_drafter(tiny.FAMILIES[family] | tiny.FOUR_TOKENS)
        for budget in tiny.BUDGETS:
            prompt = tokens[:, budget : budget + 9] % 4
            result = dflash.model.dflash_generate(drafter, target, prompt, budget, None, return_stats=True)
            yield f"tokens/{family}/{budget}", result.output_ids[0, 9:]
            yield f"accept_lengths/{family}/{budget}", result.acceptance_lengths


with torch.no_grad():
    np.savez_compressed(HERE / "outputs.npz", **{name: np.asarray(value) for name, value in outputs()})
