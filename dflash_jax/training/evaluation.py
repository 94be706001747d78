"""Replays decoding over finished texts, to count the tokens that each round would emit."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int32

from dflash_jax.drafters import DFlash
from dflash_jax.models import Llama
from dflash_jax.sharding import across
from dflash_jax.training.blocks import context_of, draft_rows, run_blocks
from dflash_jax.training.devices import summed
from dflash_jax.training.lessons import Lesson


def tokens_a_round(drafter: DFlash, target: Llama, lessons: Iterable[Lesson]) -> float:
    """The mean of the lessons' `accept_lengths`."""
    lengths = np.concatenate([accept_lengths(drafter, target, lesson) for lesson in lessons])
    return float(lengths.sum() / np.count_nonzero(lengths))


@jax.jit
def accept_lengths(drafter: DFlash, target: Llama, lesson: Lesson) -> Int32[Array, " rows"]:
    """At each row where a round of the drafter's own chain starts, the tokens that it emits. Elsewhere 0.

    Each of the lesson's anchors, from `Texts.in_order`, moves on to the end of its text.
    """
    return across(lesson.batch.mesh, _replay, (None, None, 0), None)(drafter.refreshed(), target, lesson)


def _replay(drafter: DFlash, target: Llama, part: Lesson) -> Array:
    """Devices take different counts of rounds, so the loop must hold no collective."""
    context, lesson = context_of(drafter, part), part.with_every_row()

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        anchors, remaining, lengths = carry
        batch = lesson.batch.replace(anchors=anchors, remaining=remaining)
        hidden, (rows, _) = run_blocks(drafter, target, batch, context), draft_rows(drafter, batch)
        logits = drafter.capped(drafter.decoder.logits(hidden, drafter.own_head(target)))
        drafts = drafter.chain(hidden, logits, drafter.head_token_ids, batch.tokens[anchors])
        accepted = jnp.cumprod(drafts == batch.next_tokens[rows], axis=1).sum(axis=1)
        emitted = jnp.minimum(accepted + 1, remaining)
        return jnp.minimum(anchors + emitted, len(lengths) - 1), remaining - emitted, lengths.at[anchors].add(emitted)

    start = lesson.batch.anchors, lesson.batch.remaining, jnp.zeros_like(lesson.labels)
    return summed(lax.while_loop(lambda carry: carry[1].any(), one_round, start)[2], part.batch.mesh)
