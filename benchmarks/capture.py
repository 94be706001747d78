"""What capturing adds to a round on the 4B shape, and to the whole call, which waits for the disk."""

import tempfile
import time

import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models
from benchmarks.rounds import ROUNDS, make_engine

PARAMS = dj.SamplingParams(temperature=0, max_new_tokens=1 + ROUNDS * w.ACCEPTED)


def seconds(engine, case, capturing):
    prompts = np.random.default_rng(0).integers(len(engine.target.embedding), size=(case.batch, case.context))
    engine.clear_prefix_cache()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        out = engine.generate(prompts, PARAMS, capture=folder if capturing else None)[-1]
        assert out.accept_lengths == [w.ACCEPTED] * ROUNDS and not out.capture_error
        return out.decode_seconds / ROUNDS, time.perf_counter() - started


def time_case(engine, case, runs=3):
    without, with_it = np.median([[seconds(engine, case, on) for on in (False, True)] for _ in range(runs)], axis=0)
    w.report(case.label, without[0] * 1e3)
    for name, ratio in zip(("round", "whole call"), with_it / without, strict=True):
        w.report(f"capture, batch {case.batch}, added to the {name} (%)", (ratio - 1) * 100)


def measure():
    engine = make_engine(random_models("4B"), w.Round())
    for case in (w.Round(), w.Round(batch=32)):
        for capturing in (False, True):
            seconds(engine, case, capturing)
        time_case(engine, case)


if __name__ == "__main__":
    w.work(measure)
