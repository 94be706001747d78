"""The online compressor at head size 512, over many layers in one program, so that no input is still in L2."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads as w
from benchmarks.timing import device_seconds, in_place, median_seconds, noise
from dflash_jax import compression

DIM, LONG, REQUESTS, NODES = 512, 65_536, 256, 8


def make_inputs(layers, batch, new, ratio):
    state = compression.CompressedState.empty(layers=layers, slots=batch, dim=DIM, ratio=ratio, overlap=ratio == 4)
    width, random = DIM * (1 + (ratio == 4)), np.random.default_rng(0)
    rows = [noise(layer, batch, new, 2 * width, dtype="float32") for layer in range(layers)]
    lengths, accepted = random.integers(2**20, size=batch), random.integers(1, new + 1, size=batch)
    return state, rows, noise(layers, ratio, width, dtype="float32"), jnp.array(lengths), jnp.array(accepted)


def extend(state, rows, bias, lengths, _, **options):
    entries = []
    for layer, each in enumerate(rows):
        state, closed = compression.extend(state, each, bias, lengths, layer=layer, **options)
        entries.append(closed)
    return state, entries


def speculate_and_commit(state, rows, bias, lengths, accepted, **options):
    drafts = [compression.speculate(state, each, bias, lengths, layer=i, **options) for i, each in enumerate(rows)]
    return compression.commit(state, drafts, accepted, **options), [each.entries for each in drafts]


def layer_seconds(function, layers, batch, new, ratio, implementation=None):
    function = functools.partial(function, implementation=implementation)
    return device_seconds(in_place(function, *make_inputs(layers, batch, new, ratio))) / layers


def copy_rate():
    """Bytes read and written, each second."""
    block = noise(0, 2**28, dtype="float32")
    return 2 * block.nbytes / median_seconds(jax.jit(jnp.negative), block)


def measure():
    w.report("copy rate (GB/s)", (rate := copy_rate()) / 1e9)
    for ratio in (128, 4):
        for implementation in ("triton", "xla"):
            name, moved = f"ratio {ratio}, {implementation}", LONG * DIM * 4 * (2 + 2 * (ratio == 4) + 1 / ratio)
            seconds = layer_seconds(extend, 4, 1, LONG, ratio, implementation)
            w.report(f"{name}, extend by {LONG} (us)", seconds * 1e6)
            w.report(f"{name}, extend by {LONG} (% of copy rate)", 100 * moved / seconds / rate)
            seconds = layer_seconds(speculate_and_commit, 20, REQUESTS, NODES, ratio, implementation)
            w.report(f"{name}, speculate and commit {REQUESTS} x {NODES} (us a layer)", seconds * 1e6)
        for batch, new in [(1, 3), (37, 29)]:
            seconds = layer_seconds(speculate_and_commit, 20, batch, new, ratio)
            w.report(f"ratio {ratio}, speculate and commit {batch} x {new} (us a layer)", seconds * 1e6)
        w.report(f"ratio {ratio}, extend 5 x 1000 (us)", layer_seconds(extend, 8, 5, 1000, ratio) * 1e6)
        state, _ = in_place(extend, *make_inputs(1, 1, LONG, ratio))()
        w.report(f"ratio {ratio}, state of a request and layer (KiB)", state.pools.nbytes / 1024)


if __name__ == "__main__":
    w.work(measure)
