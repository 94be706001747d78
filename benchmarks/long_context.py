"""Prefill and decoding of long prompts on the 4B shape, with the KV on the device or offloaded."""

import time

import jax
import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import forced_engine, random_models
from dflash_jax.decoding import Caches

CONTEXT = max(w.LONG_PROMPTS) + 1024
ROUNDS = 10


def prompt(length):
    return np.random.default_rng(length).integers(w.QWEN3_4B["vocab_size"], size=length)


def make_engine(models, chunk):
    """With no chunk, it offloads, at the default chunk and block."""
    sizes = {"kv_tokens": CONTEXT, "prefill_chunk": chunk} if chunk else {"kv_tokens": 2048, "offload": True}
    return forced_engine(*models, tree=w.NODES, max_context=CONTEXT, prefix_cache=False, **sizes)


def generate(engine, length, rounds=0):
    return engine.generate([prompt(length)], dj.SamplingParams(temperature=0, max_new_tokens=1 + rounds * w.ACCEPTED))[
        0
    ]


def copy_rate():
    on_device = jax.numpy.zeros(2**30, np.uint8)
    pinned = jax.block_until_ready(jax.device_put(on_device, on_device.sharding.with_memory_kind("pinned_host")))

    def once():
        started = time.perf_counter()
        jax.device_put(pinned, on_device.sharding).block_until_ready()
        return pinned.nbytes / (time.perf_counter() - started)

    return max(once() for _ in range(5))


def time_resident(engine, lengths):
    for length in lengths:
        seconds = np.median([generate(engine, length).first_token_seconds for _ in range(5 if length < 2**14 else 1)])
        w.report(f"resident prefill of {length}, chunk {engine.limits.prefill_chunk} (tokens/s)", length / seconds)


def time_offloaded(engine):
    """The peak can only rise, so the shorter prompt goes first."""
    pools = jax.eval_shape(lambda: Caches.empty(engine.target, engine.drafter, 1, 1))
    token_bytes = sum(pool.size * pool.dtype.itemsize for pool in jax.tree.leaves(pools))
    for length in w.LONG_PROMPTS:
        out = generate(engine, length, ROUNDS)
        w.report(f"offloaded prefill of {length} (tokens/s)", length / out.first_token_seconds)
        w.report(f"offloaded round at {length} (ms)", out.decode_seconds / ROUNDS * 1e3)
        w.report(f"offloaded decoding at {length} (GB/s)", ROUNDS * length * token_bytes / out.decode_seconds / 1e9)
        w.report(
            f"peak device memory after {length} (GiB)", jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30
        )
    w.report("pinned copy (GB/s)", copy_rate() / 1e9)


def measure(chunk):
    engine = make_engine(random_models("4B-2507"), chunk)
    generate(engine, 2**14, 1)
    if chunk:
        time_resident(engine, [8192] * (chunk <= 8192) + w.LONG_PROMPTS)
    else:
        time_offloaded(engine)


if __name__ == "__main__":
    w.work(measure)
