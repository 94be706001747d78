"""A batch together with what the target made of it."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int32

from dflash_jax.capture import dequantize
from dflash_jax.models import Llama
from dflash_jax.models.target import tapped
from dflash_jax.sharding import across
from dflash_jax.training.batches import Batch
from dflash_jax.training.devices import gathered, in_whole
from pallas_kernels import backend, rms_norm, span_attention


class Lesson(struct.PyTreeNode):
    batch: Batch
    taps: Float[Array, "rows taps_times_hidden"]
    labels: Int32[Array, " rows"]  # The token to learn after each row.
    final: Float[Array, "rows hidden"] | None = None  # What the target's head reads.

    def with_every_row(self) -> Self:
        """From one device's part. Its anchors may be on any row, and only they and the taps stay its own."""
        batch = self.batch
        own = batch.tokens, batch.next_tokens, batch.positions, self.labels, self.final
        tokens, next_tokens, positions, labels, final = gathered(own, batch.mesh)
        batch = batch.replace(tokens=tokens, next_tokens=next_tokens, positions=positions)
        return self.replace(batch=batch, labels=labels, final=final)


@jax.jit(static_argnames=("taps", "final_state", "greedy_labels"))
def prepare(
    target: Llama, batch: Batch, taps: tuple[int, ...], *, final_state: bool = False, greedy_labels: bool = False
) -> Lesson:
    """From the batch's captured states, or by a forward pass.

    States whose `layers` the batch does not name are taken to be those of `taps`, and then any final one.
    """
    each = functools.partial(_prepare, taps=taps, final_state=final_state, greedy_labels=greedy_labels)
    return across(batch.mesh, each, (None, 0), 0)(target, batch)


def _prepare(target: Llama, batch: Batch, taps: tuple[int, ...], *, final_state: bool, greedy_labels: bool) -> Lesson:
    (rows, stored, hidden), last = batch.bits.shape, target.layer_count - 1
    layers = (*taps, last) if (final_state or greedy_labels) and last not in taps else taps
    if 0 < stored < len(layers) or (batch.layers and not {*layers} <= {*batch.layers}):
        held = f"layers {list(batch.layers)}" if batch.layers else f"{stored} layers"
        raise ValueError(f"the batch holds the states of {held}, and this needs those of {list(layers)}")
    if stored:
        kept = slice(None) if batch.layers in ((), layers) else [*map(batch.layers.index, layers)]
        states = dequantize(batch.bits[:, kept], batch.scales[:, kept]).astype(target.embedding.dtype).reshape(rows, -1)
    else:
        states = read(target, batch.tokens, batch.positions, layers, batch.mesh)
    batch = batch.replace(bits=None, scales=None, layers=())
    lesson = Lesson(batch, states[:, : len(taps) * hidden], batch.next_tokens)
    if not (final_state or greedy_labels):
        return lesson
    # JAX 0.12.1 would fuse the norm with the joining of the taps, and then fail to tile that for a GPU.
    last_state = lax.optimization_barrier(states[:, -hidden:])
    final = rms_norm(last_state, target.decoder.final_gain, target.decoder.config.eps)
    if greedy_labels:

        def best(row: Array) -> Array:
            return project(row, target.head, jnp.float32).argmax()

        lesson = lesson.replace(labels=lax.map(best, final, batch_size=logit_rows(len(target.embedding))))
    return lesson.replace(final=final)


def read(
    target: Llama,
    tokens: Int32[Array, " rows"],
    positions: Int32[Array, " rows"],
    taps: tuple[int, ...],
    mesh: Mesh | None = None,
) -> Float[Array, "rows taps_times_hidden"]:
    """The taps of texts that lie end to end, each from position 0. On a mesh, one may start on an earlier device."""
    config, ends = target.decoder.config, in_whole(jnp.arange(len(tokens)) + 1, mesh)

    def attend(layer: int, *qkv: Array) -> Array:
        (queries,), (keys,), (values,) = qkv
        keys, values = gathered((keys, values), mesh)
        spans = jnp.array([[ends - jnp.minimum(positions + 1, config.windows[layer] or len(keys)), ends]])
        return span_attention(queries, keys, values, spans, implementation=config.implementation)

    embedded = target.embedding.at[tokens[None]].get(mode="clip")
    return tapped(embedded, target.decoder(embedded, positions[None], attend)[0], taps)[0]


def project(states: Float[Array, "*rows hidden"], table: Any, dtype: Any = None) -> Float[Array, "*rows vocab"]:
    return jnp.inner(states, table, precision=backend.precision(states.dtype), preferred_element_type=dtype)


def logit_rows(vocab_size: int) -> int:
    """The most rows whose logits are held at once."""
    return max((2**28 if backend.on_gpu() else 2**24) // vocab_size, 1)
