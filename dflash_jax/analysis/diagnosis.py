"""Finds the first layer and chunk at which a chunked, or offloaded, prefill goes wrong."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dflash_jax import checks
from dflash_jax.analysis.recording import Chunk, offloads, prefill, record
from dflash_jax.engine import Engine
from dflash_jax.engine.intake import Prompt
from dflash_jax.engine.text import Conversation
from dflash_jax.models.llama import Llama
from pallas_kernels.merge import merge_pair

# For one layer's rounding, and for all that the layers before it add up to.
_TOLERANCES = {"float32": (1e-4, 2e-3), "bfloat16": (2e-2, 0.25)}
_QUERIES_AT_ONCE = 256


class Comparison(NamedTuple):
    """One layer on one chunk. Each figure is the relative error of the chunk's worst token.

    Attributes:
        merged: The output, against attention to each recorded chunk in turn, merged by LSE.
        dense: The output, against one pass over all the recorded keys.
        stored: The keys and values in the pool after a run with no recording, against those recorded.
        unchunked: The recorded keys, against those of the model run on the whole prompt with no cache.
    """

    layer: int
    chunk: int
    merged: float
    dense: float
    stored: float
    unchunked: float


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`comparisons` are in the order of the run. `logprob_error` is the first token's, against the unchunked model."""

    comparisons: list[Comparison]
    logprob_error: float
    chunk_size: int
    offloaded: bool
    dtype: str

    def faults(self, comparison: Comparison) -> list[str]:
        """The names of its figures that are too large, or NaN."""
        own, accumulated = _TOLERANCES[self.dtype]
        # The run with no recording is another program, which may round in other places.
        limits = {"merged": own, "dense": own, "stored": accumulated, "unchunked": accumulated}
        return [name for name, limit in limits.items() if not getattr(comparison, name) <= limit]

    @property
    def first_fault(self) -> Comparison | None:
        return next(filter(self.faults, self.comparisons), None)

    @property
    def passed(self) -> bool:
        return bool(self.comparisons) and not self.first_fault and self.logprob_error <= _TOLERANCES[self.dtype][1]

    def __str__(self) -> str:
        where = "offloaded" if self.offloaded else "resident"
        lines = [
            f"{'Passed' if self.passed else 'FAILED'}: {len(self.comparisons)} comparisons, {where}, "
            f"{self.dtype}, chunks of {self.chunk_size}"
        ]
        if first := self.first_fault:
            lines.append(f"first fault: layer {first.layer}, chunk {first.chunk} ({', '.join(self.faults(first))})")
        for name in Comparison._fields[2:] if self.comparisons else ():
            worst = self.comparisons[np.argmax([getattr(each, name) for each in self.comparisons])]
            lines.append(f"worst {name}: {getattr(worst, name):.1e} at layer {worst.layer}, chunk {worst.chunk}")
        return "\n".join([*lines, f"first token's logprob: off by {self.logprob_error:.1e}"])


def diagnose(engine: Engine, prompt: Prompt | Conversation) -> Diagnosis:
    """Prefills the prompt as `engine` would, and checks every layer on every chunk. Print the result for a summary.

    The host keeps every layer's queries, keys, values and output meanwhile. The references are float32.
    """
    target, limits = engine.target, engine.limits
    if not isinstance(target, Llama):
        raise ValueError(f"diagnose needs a Llama, Qwen2 or Qwen3 target, not {type(target).__name__}")
    ids = checks.prompt(engine.encode(prompt), 1, len(target.embedding)).tolist()
    limits.check_room(len(ids), 1)
    if limits.offload and offloads(limits, ids) and len(ids) <= (chunk := limits.offload.prefill_chunk):
        raise ValueError(
            f"the prompt's {len(ids)} tokens are one chunk of {chunk}, which reads nothing back from the host; "
            "diagnose a longer prompt, or an engine with a smaller prefill_chunk"
        )

    recorded = record(target, limits, ids)
    size = len(recorded[0][0].queries) if 0 in recorded else 0
    counts = [len(recorded.get(layer, ())) for layer in range(target.layer_count)]
    if not size or set(counts) != {-(-len(ids) // size)}:
        raise RuntimeError(f"the run did not record every chunk of every layer, but {counts}, so nothing was compared")
    run, (unchunked_keys, logprobs) = prefill(target, limits, ids), _unchunked(target, ids)

    def compare(layer: int) -> Iterator[Comparison]:
        # The padding may hold anything.
        whole = Chunk(*(np.concatenate(arrays)[: len(ids)] for arrays in zip(*recorded.pop(layer), strict=True)))
        window = target.decoder.config.windows[layer]
        errors = np.asarray(_errors(whole, run.stored[layer], unchunked_keys[layer], size, window))
        for chunk, start in enumerate(range(0, len(ids), size)):
            yield Comparison(layer, chunk, *errors[:, start : start + size].max(axis=1).tolist())

    comparisons = [each for layer in range(target.layer_count) for each in compare(layer)]
    return Diagnosis(
        sorted(comparisons, key=lambda each: (each.chunk, each.layer)),
        abs(run.logprob - float(logprobs[run.token])),
        size,
        offloads(limits, ids),
        target.embedding.dtype.name,
    )


def _unchunked(target: Llama, ids: list[int]) -> tuple[list[Array], np.ndarray]:
    """Each layer's keys, and the next token's logprobs."""

    def attend(layer: int, queries: Array, keys: Array, values: Array) -> Array:
        output, _ = _attention(queries[0], keys[0], values[0], 0, target.decoder.config.windows[layer])
        return output[None].astype(queries.dtype)

    outputs, rows = target.decoder(target.embedding[np.array([ids])], jnp.arange(len(ids))[None], attend)
    return [keys[0] for keys, _ in rows], np.asarray(jax.nn.log_softmax(target.logits(outputs[-1][:, -1])[0]))


@jax.jit(static_argnames="window")
def _attention(queries: Array, keys: Array, values: Array, first_key: Any, window: int | None) -> tuple[Array, Array]:
    """Causal attention of a whole text's queries to the keys from position `first_key`, and its LSE."""
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    queries, keys, values = (array.astype(jnp.float32) for array in (queries, keys, values))
    _, heads, dim = queries.shape

    def one(row: tuple[Array, Array]) -> tuple[Array, Array]:
        distance = row[0] - first_key - jnp.arange(len(keys))
        visible = (distance >= 0) & (distance < (window or len(queries)))
        scores = einsum("hgd,khd->hgk", row[1].reshape(keys.shape[1], -1, dim), keys) * dim**-0.5
        lse = jax.nn.logsumexp(scores, axis=-1, where=visible)
        weights = jnp.where(visible, jnp.exp(scores - lse[..., None]), 0)
        # A weight of 0 would pass a NaN on to earlier tokens, and hide where it arose.
        return einsum("hgk,khd->hgd", weights, jnp.nan_to_num(values)).reshape(heads, dim), lse.reshape(heads)

    return lax.map(one, (jnp.arange(len(queries)), queries), batch_size=_QUERIES_AT_ONCE)


@jax.jit(static_argnames=("size", "window"))
def _errors(whole: Chunk, stored: tuple[Array, Array], unchunked_keys: Array, size: int, window: int | None) -> Array:
    """The figures of a `Comparison`, for each token."""

    def error(actual: Array, expected: Array) -> Array:
        actual, expected = (array.astype(jnp.float32).reshape(len(array), -1) for array in (actual, expected))
        return jnp.linalg.norm(actual - expected, axis=1) / jnp.maximum(jnp.linalg.norm(expected, axis=1), 1e-30)

    def absorb(merged: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        keys, values = (jnp.take(rows, start + jnp.arange(size), axis=0, mode="clip") for rows in whole[1:3])
        return merge_pair(merged, _attention(whole.queries, keys, values, start, window)), None

    dense, lse = _attention(*whole[:3], 0, window)
    empty = jnp.zeros_like(dense), jnp.full_like(lse, -jnp.inf)
    (merged, _), _ = lax.scan(absorb, empty, jnp.arange(0, len(dense), size))
    in_pool = jnp.maximum(error(stored[0], whole.keys), error(stored[1], whole.values))
    return jnp.stack(
        [error(whole.output, merged), error(whole.output, dense), in_pool, error(whole.keys, unchunked_keys)]
    )
