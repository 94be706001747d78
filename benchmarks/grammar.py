"""Rounds with and without a grammar, on random weights and a real model's tokenizer."""

import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models
from dflash_jax.engine.text import Tokenizer
from dflash_jax.models.checkpoint import Checkpoint

TOKENS, CONTEXT, BATCHES = 50, 256, (1, 8, 32)
JSON_STRING_BODY = r'[^"\\\x00-\x1F\x7F]*'


def make_engine(shape, model):
    tokenizer = Tokenizer.load(Checkpoint(model).folder)
    files = {"tokenizer": tokenizer, "generation_config": {"eos_token_id": tokenizer.wrapped.eos_token_id}}
    return dj.Engine(*random_models(shape), tree=w.NODES, kv_tokens=16 * 1024, **files)


def time_case(shape, engine, batch):
    size = engine.tokenizer.size
    prompts = np.random.default_rng(0).integers(size, size=(batch, CONTEXT))
    # Ids past the tokenizer's would break the grammar, and so spare the host most of its masks.
    options = {"temperature": 0, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "allowed_ranges": [(0, size)]}

    def once(regex):
        out = engine.generate(prompts, dj.SamplingParams(regex=regex, **options))[-1]  # The last to be prefilled.
        assert out.finish_reason == "length"
        return out.decode_seconds / len(out.accept_lengths)

    runs = [[once(None), once(JSON_STRING_BODY)] for _ in range(4)][1:]
    for kind, seconds in zip(("free", "grammar"), np.median(runs, axis=0), strict=True):
        w.report(f"{kind} round, {shape}, batch {batch} (ms)", seconds * 1e3)


def measure(model):
    for shape in ("SmolLM2", "4B"):
        engine = make_engine(shape, model)
        for batch in BATCHES:
            time_case(shape, engine, batch)
        engine.close()


if __name__ == "__main__":
    w.work(measure)
