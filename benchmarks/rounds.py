"""Rounds through `Engine.generate` on random weights, host work included."""

import statistics

import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import forced_engine, random_models

ROUNDS = 50


def round_seconds(engine, batch, context):
    prompts = np.random.default_rng(0).integers(len(engine.target.embedding), size=(batch, context))
    params = dj.SamplingParams(temperature=0, max_new_tokens=1 + ROUNDS * w.ACCEPTED)
    runs = [engine.generate(prompts, params)[0] for _ in range(6)][1:]
    assert all(run.accept_lengths == [w.ACCEPTED] * ROUNDS for run in runs)
    return statistics.median(run.decode_seconds for run in runs) / ROUNDS


def measure():
    for model, batches in w.BATCHES.items():
        engine = forced_engine(*random_models(model))
        for batch in batches:
            w.report(w.round_label(model, batch), round_seconds(engine, batch, w.MODELS[model][-1]) * 1e3)
        del engine


if __name__ == "__main__":
    w.work(measure)
