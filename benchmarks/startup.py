"""From the start of a process to the first token on the 4B shape, and the memory that it takes.

`python -m benchmarks.startup` times only the import, which needs no GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models
from dflash_jax.cli import enable_compilation_cache
from dflash_jax.decoding import Caches
from dflash_jax.engine.text import Tokenizer
from dflash_jax.models.checkpoint import Checkpoint

# Pallas counts as ours. Optax and Orbax are imported only once they are used.
IMPORTS = """
import time
import flax.struct, jax.numpy, jaxtyping
before = time.process_time()
import dflash_jax
print(before, time.process_time() - before)
"""


def measure_import():
    """From bytecode, as an installed package is. The first run writes it."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        _, *runs = (subprocess.check_output([sys.executable, "-c", IMPORTS], env=env).split() for _ in range(8))
    dependencies, ours = (statistics.median(map(float, seconds)) for seconds in zip(*runs, strict=True))
    w.report("importing JAX, flax and jaxtyping (CPU s)", dependencies)
    w.report("importing dflash_jax after them (CPU s)", ours)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure(model, cache, launched):
    enable_compilation_cache()
    [device] = jax.local_devices()
    Tokenizer.load(Checkpoint(model).folder)  # Unused, but a real start pays for one.
    started = time.time()
    models = random_models("4B")
    weights_seconds = time.time() - started
    engine = dj.Engine(*models)
    engine.generate([list(range(1024))], dj.SamplingParams(max_new_tokens=2))  # One would need no rounds compiled.
    w.report(f"first token, {cache} cache (s)", time.time() - launched - weights_seconds)

    [long] = engine.generate([list(range(8192))], dj.SamplingParams(max_new_tokens=100))
    w.report(f"compiling for a long prompt after that, {cache} cache (s)", long.compile_seconds)
    pools = jax.eval_shape(lambda: Caches.empty(*models, engine.limits.pages))
    stats = device.memory_stats()
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    outside_allocator = int(subprocess.check_output(query).split()[0]) * 2**20 - stats["pool_bytes"]
    extra = stats["peak_bytes_in_use"] - nbytes((models, pools))  # The 8-bit copies count as extra.
    w.report(f"peak arrays beyond weights and pool, {cache} cache (GiB)", extra / 2**30)
    w.report(f"CUDA context and programs, {cache} cache (GiB)", outside_allocator / 2**30)
    if cache == "warm":
        measure_import()


if __name__ == "__main__":
    if sys.argv[1:]:
        w.work(measure)
    else:
        measure_import()
