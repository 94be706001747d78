"""Rounds through `Engine.generate` on random weights, host work included."""

import functools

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
        out = engine.generate(prompts, params, negative_prompts=negatives)[-1]  # The last to be prefilled.
        assert out.accept_lengths == [w.ACCEPTED] * ROUNDS
        return out.decode_seconds / ROUNDS

    runs = [[once(each) for each in options] for _ in range(4)][1:]
    return np.median(runs, axis=0)


def make_engine(models, case):
    form = {"bfloat16": {}, "packed": {"pack": True}, "int8": {"quantize": "int8"}}[case.weights]
    return forced_engine(*models, tree=case.nodes, **form, kv_tokens=48 * 1024)


def time_case(engine, case):
    options = OPTIONS if case == w.Round() else {"greedy": {}}
    greedy, *others = round_seconds(engine, case.batch, case.context, options.values())
    w.report(case.label, greedy * 1e3)
    for name, seconds in zip(list(options)[1:], others, strict=True):
        w.report(f"{name} over greedy (%)", (seconds / greedy - 1) * 100)


def measure():
    models = functools.lru_cache(1)(random_models)
    for case in w.ROUNDS:
        time_case(make_engine(models(case.model), case), case)


if __name__ == "__main__":
    w.work(measure)
