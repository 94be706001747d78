"""`dflash-jax train` from scratch with a cold compilation cache, and its drafter served beside another."""

import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads as w
from benchmarks.acceptance import chain_engine, served_tau
from dflash_jax import training
from dflash_jax.capture import Captures
from dflash_jax.training.evaluation import tokens_a_round


def train(folder, **flags):
    """Its report. This process has not touched the GPU yet, so the command has all of it."""
    command = [sys.executable, "-m", "dflash_jax.cli", "train", "--json"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/programs", "CUDA_CACHE_PATH": f"{folder}/cuda"}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def replayed_tau(engine, captures):
    drafter, target, texts = engine.drafter, engine.target, training.Texts.of(Captures(captures), rows=8192)
    lessons = (training.prepare(target, batch, drafter.taps) for batch in texts.in_order(anchors=64))
    return tokens_a_round(drafter, target, lessons)


def train_and_serve(folder, model, train_prompts, prompts, recipe=w.TRAINED):
    out, started = f"{folder}/drafter", time.perf_counter()
    report = train(folder, model=model, out=out, prompts=train_prompts, eval_prompts=prompts, **recipe)
    w.report("train, from launch to exit (s)", time.perf_counter() - started)
    for name in ("training_seconds", "steps", "texts", "passes", "tau"):
        w.report(f"train, {name.replace('_', ' ')}", report[name])
    with chain_engine(model, out) as engine:
        served = served_tau(engine, prompts, capture=f"{folder}/served")
        w.report("trained, served (tokens a round)", served)
        # The report's answers can part from these at a near-tie.
        w.report("trained, replayed on the served texts (tokens a round)", replayed_tau(engine, f"{folder}/served"))
    return served


def measure(model, drafter, train_prompts, prompts):
    with tempfile.TemporaryDirectory() as folder:
        own = train_and_serve(folder, model, train_prompts, prompts)
    other = served_tau(chain_engine(model, drafter), prompts)
    w.report("--drafter, served (tokens a round)", other)
    w.report("trained over --drafter", own / other)


if __name__ == "__main__":
    w.work(measure)
