"""Runs a prompt through an engine's prefill, and keeps what each layer's attention saw and what the pool then held."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array

from dflash_jax.decoding.state import pages_needed
from dflash_jax.engine import Engine
from dflash_jax.engine.limits import Limits
from dflash_jax.models import Target
from dflash_jax.models.decoder import Attend, Decoder
from dflash_jax.sampling import SamplingParams
from dflash_jax.sharding import kept_whole


class Chunk(NamedTuple):
    """One call of one layer's attention, as [rows, heads, dim]. The last chunk has rows of padding."""

    queries: Any
    keys: Any
    values: Any
    output: Any


class Run(NamedTuple):
    """Of a prefill."""

    stored: list[tuple[np.ndarray, np.ndarray]]  # Each layer's keys and values, as [tokens, kv_heads, dim].
    token: int
    logprob: float


class _Recorder(Decoder):
    keep: Callable[..., None] = struct.field(pytree_node=False)

    def __call__(self, hidden: Array, positions: Array, attend: Attend) -> Any:
        def recorded(layer: int, *qkv: Array) -> Array:
            output = attend(layer, *qkv)
            jax.debug.callback(functools.partial(self.keep, layer), *kept_whole((*qkv, output), self.config.mesh))
            return output

        return super().__call__(hidden, positions, recorded)


def record(target: Any, limits: Limits, prompt: Sequence[int]) -> dict[int, list[Chunk]]:
    """Each layer's chunks, in order."""
    chunks, decoder = collections.defaultdict(list), target.decoder

    def keep(layer: int, *arrays: Array) -> None:
        chunks[layer].append(Chunk(*(np.array(array)[0] for array in arrays)))

    recorder = _Recorder(decoder.layers, decoder.final_gain, decoder.config, keep)
    try:
        prefill(target.replace(decoder=recorder), limits, prompt)
        jax.effects_barrier()
        return dict(chunks)
    finally:
        chunks.clear()  # JAX's caches hold on to `keep`.


def offloads(limits: Limits, prompt: Sequence[int]) -> bool:
    return pages_needed(len(prompt), 1, limits.page_size) > limits.pages


def prefill(target: Target, limits: Limits, prompt: Sequence[int]) -> Run:
    """In an engine that treats the prompt as one with `limits` would, but has no more room than it needs."""
    far = limits.offload if offloads(limits, prompt) else None
    sizes: dict[str, Any] = {
        "prefill_chunk": (far or limits).chunk_bucket(1, len(prompt)),
        "page_size": limits.page_size,
    }
    sizes |= {"offload": True, "offload_block": far.offload_block, "kv_tokens": 1} if far else {}
    context = min(max(len(prompt) + 1, sizes["prefill_chunk"]), limits.max_context)
    with Engine(target, tree=None, max_batch=1, max_context=context, **sizes) as engine:
        request = engine.submit(prompt, SamplingParams(temperature=0, max_new_tokens=1, logprobs=True))
        scheduler = engine._runner.schedulers[-1]
        pages = scheduler.waiting[request].leases[0].ids  # This list grows, and outlives the lease.
        while engine.busy:
            engine.step()

        def rows(layer: Array) -> np.ndarray:
            by_page = np.asarray(layer).reshape(layer.shape[-4:])[pages].swapaxes(1, 2)
            return by_page.reshape(-1, *by_page.shape[2:])[: len(prompt)]

        pool = scheduler.batch.pools.target
        stored = [(rows(keys), rows(values)) for keys, values in zip(pool.keys, pool.values, strict=True)]
    return Run(stored, *(request.output or [0]), *(request.logprobs or [np.nan]))
