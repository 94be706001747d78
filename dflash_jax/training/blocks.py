"""Runs many blocks of one batch at once, each as it would run alone when drafting."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int32

from dflash_jax.drafters import DFlash
from dflash_jax.models import Llama
from dflash_jax.training.batches import Batch
from dflash_jax.training.devices import gathered
from dflash_jax.training.lessons import Lesson
from pallas_kernels import span_attention

# Each layer's keys and values, [rows, kv_heads, dim].
type Context = list[tuple[Array, Array]]


def context_of(drafter: DFlash, lesson: Lesson) -> Context:
    """Of the whole batch. On a mesh, each device makes that of its own rows."""
    keys, values = drafter.context(lesson.taps[None], lesson.batch.positions[None])
    return gathered(list(zip(jnp.unstack(keys[:, 0]), jnp.unstack(values[:, 0]), strict=True)), lesson.batch.mesh)


def run_blocks(drafter: DFlash, target: Llama, batch: Batch, context: Context) -> Float[Array, "blocks slots hidden"]:
    """A block sees itself, and its own text up to the anchor, whose state would give away the first draft."""
    config, rows = drafter.config, len(batch.tokens)
    anchors, slots = batch.anchors[:, None], jnp.arange(config.block_size)
    positions = batch.positions[anchors] + slots
    own = rows + jnp.arange(positions.size).reshape(positions.shape)

    def attend(layer: int, *qkv: Array) -> Array:
        window = min(drafter.decoder.config.windows[layer] or 2**30, 2**30)
        after = 1 if config.causal[layer] else jnp.minimum(config.block_size - slots, window)
        text = anchors + slots - jnp.minimum(positions, window - 1), anchors + 0 * slots
        block = own - jnp.minimum(slots, window - 1), own + after
        queries, *new = (each.reshape(-1, *each.shape[2:]) for each in qkv)
        keys, values = (jnp.concatenate(both) for both in zip(context[layer], new, strict=True))
        spans = jnp.array([text, block]).reshape(2, 2, -1)
        return span_attention(queries, keys, values, spans, implementation=target.decoder.config.implementation)

    return drafter.block(target, batch.tokens[batch.anchors], positions, attend)


def draft_rows(drafter: DFlash, batch: Batch) -> tuple[Int32[Array, "blocks drafts"], Array]:
    """The row that each draft follows, and whether the text goes on that far."""
    drafts = jnp.arange(drafter.config.block_size - (not drafter.config.shifted))
    return jnp.minimum(batch.anchors[:, None] + drafts, len(batch.tokens) - 1), drafts < batch.remaining[:, None]
