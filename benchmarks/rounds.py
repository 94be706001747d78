"""Rounds through `Engine.generate` on random weights, host work included."""

import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import forced_engine, random_models

ROUNDS = 50
FILTERED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05, **w.PENALTIES}
OPTIONS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "penalties, top-k, top-p, min-p": FILTERED,
    "the same with logprobs": FILTERED | {"logprobs": True},
    "32,768 allowed ids": {"allowed_ranges": [(100_000, 132_768)]},
    "guidance": {"guidance_scale": 1.5},
}


def round_seconds(engine, batch, context, options):
    """For each of `options`. They take turns, so that a drift in the clock falls on all."""
    prompts = np.random.default_rng(0).integers(len(engine.target.embedding), size=(batch, context))

    def once(each):
        params = dj.SamplingParams(**{"temperature": 0, "max_new_tokens": 1 + ROUNDS * w.ACCEPTED} | each)
        negatives = None if params.guidance_scale == 1 else prompts[:, ::-1]
        out = engine.generate(prompts, params, negative_prompts=negatives)[0]
        assert out.accept_lengths == [w.ACCEPTED] * ROUNDS
        return out.decode_seconds / ROUNDS

    runs = [[once(each) for each in options] for _ in range(6)][1:]
    return np.median(runs, axis=0)


def measure():
    for model, batches in w.BATCHES.items():
        engine, context = forced_engine(*random_models(model)), w.MODELS[model][-1]
        for batch in batches:
            w.report(w.round_label(model, batch), round_seconds(engine, batch, context, [{}])[0] * 1e3)
        if model == "4B":
            for name, seconds in zip(OPTIONS, round_seconds(engine, 1, context, OPTIONS.values()), strict=True):
                w.report(f"round, 4B shape, {name} (ms)", seconds * 1e3)
        del engine


if __name__ == "__main__":
    w.work(measure)
