"""From the start of a process to the first token on the 4B shape, and the memory that it takes."""

import subprocess
import time

import jax

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models
from dflash_jax.cli import enable_compilation_cache
from dflash_jax.decoding import Caches
from dflash_jax.engine.text import Tokenizer
from dflash_jax.models.checkpoint import Checkpoint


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
    engine.generate([list(range(1024))], dj.SamplingParams(max_new_tokens=1))
    w.report(f"first token, {cache} cache (s)", time.time() - launched - weights_seconds)

    engine.generate([list(range(8192))], dj.SamplingParams(max_new_tokens=100))
    pools = jax.eval_shape(lambda: Caches.empty(*models, engine.limits.pages))
    stats = device.memory_stats()
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    outside_allocator = int(subprocess.check_output(query).split()[0]) * 2**20 - stats["pool_bytes"]
    extra = stats["peak_bytes_in_use"] - nbytes((models, pools))  # The 8-bit copies count as extra.
    w.report(f"peak arrays beyond weights and pool, {cache} cache (GiB)", extra / 2**30)
    w.report(f"CUDA context and programs, {cache} cache (GiB)", outside_allocator / 2**30)


if __name__ == "__main__":
    w.work(measure)
