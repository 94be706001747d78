"""Training steps on random weights and texts, batches and the target's part included."""

import functools
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import workloads as w
from benchmarks.random_models import random_models
from dflash_jax import training
from dflash_jax.capture import Captures, Header, Record, ShardWriter

TEXTS, PROMPT = 8, 90


def random_texts(case, target, taps, folder):
    """With states only if the case trains from captures."""
    header, random = Header.of(target, case.model, "", taps if case.captured else ()), np.random.default_rng(0)
    shape = case.length, len(header.layers), header.hidden_size
    writer = ShardWriter(Path(folder), header)
    for index in range(TEXTS * case.texts):
        tokens = random.integers(header.vocab_size, size=case.length + 1, dtype=np.int32)
        bits = random.integers(256, size=shape, dtype=np.uint8) & 0xF7  # Never NaN.
        writer.add(index, Record(tokens, PROMPT, bits, np.full(shape[:2], 0.01, np.float32)))
    writer.close()
    records = Captures(folder)
    return training.Texts.of(records if case.captured else list(records), case.texts * case.length)


def model_flops(drafter, target, batch):
    """Of the drafter's forward and backward passes, without the optimiser's or anything computed twice."""
    config, size = drafter.decoder.config, drafter.config.block_size
    layers = sum(each.size for each in jax.tree.leaves(drafter.decoder.layers))
    pairs = size * float((np.asarray(batch.positions)[np.asarray(batch.anchors)] + size).sum())
    blocks = len(batch.anchors) * (6 * size * layers + 4 * (size - 1) * target.head.size)
    context = len(batch.tokens) * (6 * drafter.context_kv.weight.size + 4 * drafter.fc.weight.size)
    return blocks + context + 12 * pairs * config.heads * config.head_dim * len(config.windows)


class Trainer:
    def __init__(self, case, target, folder):
        recipe = training.Recipe(family=case.family)
        drafter = training.starting_drafter(target, recipe)
        self.case, self.target, objective = case, target, recipe.objective(drafter, has_final_state=not case.captured)
        batches = random_texts(case, target, drafter.taps, folder).shuffled(case.texts * case.anchors)
        self.lessons = (training.prepare(target, each, drafter.taps, final_state=objective.soft) for each, _ in batches)
        first = next(self.lessons)
        self.flops = model_flops(drafter, target, first.batch)
        self.state = training.TrainState.create(drafter, first, fine_tuning=False, optimizer=case.optimizer)
        self.step = jax.jit(functools.partial(training.train_step, objective=objective), donate_argnums=0)
        self.seconds(2)

    def seconds(self, steps):
        started, flights = time.perf_counter(), []
        for lesson in itertools.islice(self.lessons, steps):
            self.state, results = self.step(self.state, self.target, lesson, 1e-4)
            flights.append(results)
            jax.block_until_ready(flights[-4:-3])
        assert np.isfinite(jax.device_get(flights)).all()
        return (time.perf_counter() - started) / steps

    def report(self):
        case, seconds = self.case, self.seconds(max(int(2 / self.seconds(3)), 20))
        w.report(f"{case.label} (ms)", seconds * 1e3)
        w.report(f"{case.label} (slots/s)", case.texts * case.anchors * 16 / seconds)
        w.report(f"{case.label} (model TFLOP/s)", self.flops / seconds / 1e12)
        w.report(f"{case.label} (peak GiB)", jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30)


def measure(index):
    case = w.TRAINING[index]
    with tempfile.TemporaryDirectory() as folder:
        Trainer(case, random_models(case.model)[0], folder).report()


if __name__ == "__main__":
    w.work(measure)
