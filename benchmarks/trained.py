"""`dflash-jax train` from scratch with a cold compilation cache, and its drafter served beside another."""

import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads as w
from benchmarks.acceptance import served_taus


def train(folder, **flags):
    """Its report. This process has not touched the GPU yet, so the command has all of it."""
    command = [sys.executable, "-m", "dflash_jax.cli", "train", "--json"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/programs", "CUDA_CACHE_PATH": f"{folder}/cuda"}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def measure(model, drafter, train_prompts, prompts, recipe=w.TRAINED):
    with tempfile.TemporaryDirectory() as folder:
        out, started = f"{folder}/drafter", time.perf_counter()
        report = train(folder, model=model, out=out, prompts=train_prompts, eval_prompts=prompts, **recipe)
        w.report("train, from launch to exit (s)", time.perf_counter() - started)
        for name in ("training_seconds", "steps", "texts", "passes"):
            w.report(f"train, {name.replace('_', ' ')}", report[name])
        [own], [other] = (served_taus(model, each, [prompts]) for each in (out, drafter))
    w.report("trained, replayed (tokens a round)", report["tau"])
    w.report("trained, served (tokens a round)", own)
    w.report("--drafter, served (tokens a round)", other)
    w.report("trained over --drafter", own / other)


if __name__ == "__main__":
    w.work(measure)
