"""What `tree="auto"` costs at its worst: random weights sampled at temperature 1, so that no draft is accepted."""

import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models

BATCHES, CONTEXT, TOKENS = (1, 8, 32, 128), 128, 256


def make_engines(target, drafter, batch):
    sizes = {"max_batch": batch, "kv_tokens": batch * (CONTEXT + TOKENS)}
    return dj.Engine(target, None, **sizes), dj.Engine(target, drafter, **sizes)


def compare(model, engines, batch):
    prompts = np.random.default_rng(0).integers(len(engines[0].target.embedding), size=(batch, CONTEXT))
    params = [dj.SamplingParams(seed=seed, max_new_tokens=TOKENS) for seed in range(batch)]

    def once(engine):
        outs = engine.generate(prompts, params)
        assert np.mean([length for out in outs for length in out.accept_lengths]) < 1.01
        return outs[-1].decode_seconds  # The others' times include the prefill of later prompts.

    plain, auto = np.min([[once(engine) for engine in engines] for _ in range(2)], axis=0)
    w.report(f"plain round, {model} shape, batch {batch} (ms)", plain / (TOKENS - 1) * 1e3)
    w.report(f"useless drafter over plain, {model} shape, batch {batch} (%)", (auto / plain - 1) * 100)


def measure():
    for model in ("4B", "SmolLM2"):
        models = random_models(model)
        for batch in BATCHES:
            compare(model, make_engines(*models, batch), batch)


if __name__ == "__main__":
    w.work(measure)
