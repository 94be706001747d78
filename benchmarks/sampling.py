"""Penalties, filters and a draw at every node, timed on the device: many dependent calls in one program."""

import functools

import jax
import jax.numpy as jnp

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.timing import device_seconds
from dflash_jax.sampling import Choices, SamplerState

CALLS = 32


def make_inputs(logits, outputs, biases, filters):
    params = [
        dj.SamplingParams(seed=row, max_new_tokens=1024, logit_bias=bias, **w.PENALTIES, **filters)
        for row, bias in enumerate(biases)
    ]
    state = SamplerState.create([[0]] * len(params), params, logits.shape[-1], outputs=outputs)
    logits = jnp.asarray(logits).astype(jnp.bfloat16)
    return logits, logits.argmax(axis=-1), state


@jax.jit
def repeat(logits, tokens, state):
    """Each call drafts the last one's tokens, at a new position, so it has new noise and nothing to reuse."""
    for _ in range(CALLS):
        tokens = Choices(logits, dj.Tree.chain(tokens[:, 0], tokens[:, 1:]), state).tokens
        state = state.replace(
            lengths=state.lengths + 1 + tokens[:, 0] % 2, generated=state.generated + tokens[:, 0] % 2
        )
    return tokens


def measure(real_logits):
    inputs = functools.lru_cache(1)(functools.partial(w.sampling_inputs, real_logits=real_logits))
    for rows in w.SAMPLING_ROWS:
        for kind, filters in w.sampling_cases(real_logits):
            seconds = device_seconds(repeat, *make_inputs(*inputs(kind, rows), filters))
            w.report(w.sampling_label(kind, filters, rows), seconds / CALLS * 1e6)


if __name__ == "__main__":
    w.work(measure)
