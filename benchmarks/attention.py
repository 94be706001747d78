"""Paged attention, timed without dispatch: many dependent calls in one program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads as w
from benchmarks.timing import median_seconds
from dflash_jax.attention import paged_attention


def make_inputs(batch, queries, keys):
    layers, _ = w.rotation(batch, queries, keys)
    width = keys // w.PAGE_SIZE
    pool, new = (layers, batch * width, w.KV_HEADS, w.PAGE_SIZE, w.HEAD_DIM), (batch, queries, w.KV_HEADS, w.HEAD_DIM)
    shapes = (batch, queries, w.HEADS, w.HEAD_DIM), new, new, pool, pool
    arrays = [jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)]
    pages = np.random.default_rng(0).permutation(batch * width).reshape(batch, width)
    return *arrays, jnp.asarray(pages, jnp.int32), jnp.full(batch, keys - queries, jnp.int32)


def repeat(layers, calls, queries, *rest):
    """Each call's queries are the last one's output, which keeps them in order and stops XLA from merging them."""
    for call in range(calls):
        queries, _ = paged_attention(queries, *rest, layer=call % layers)
    return queries


def measure():
    for shape in w.ATTENTION:
        layers, calls = w.rotation(*shape)
        program = jax.jit(functools.partial(repeat, layers, calls))
        w.report(w.attention_label(*shape), median_seconds(program, *make_inputs(*shape)) / calls * 1e6)


if __name__ == "__main__":
    w.work(measure)
