"""What masks and penalties make of logits: the formulas, and their XLA reference."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32

WORD = 32
# Far from float32's limit of 2**128, so that no count makes a finite logit infinite.
_LARGEST_EXPONENT = 60.0


class Edits(NamedTuple):
    """Token ids by which a row's counts differ from its sequence's. -1 is no token."""

    counted: Int32[Array, "batch rows edits"]
    entered: Int32[Array, "batch rows edits"]  # Into the window.
    left: Int32[Array, "batch rows edits"]


class Adjustment(NamedTuple):
    """All of a token's penalties and its bias, as a slope on each side of 0 and a shift."""

    above: Array
    below: Array
    shift: Array

    def apply(self, logits: Array) -> Array:
        return logits * jnp.where(logits > 0, self.above, self.below) + self.shift


class Penalties(NamedTuple):
    window: Float32[Array, " batch"]
    repetition: Float32[Array, " batch"]
    frequency: Float32[Array, " batch"]
    presence: Float32[Array, " batch"]
    biased: Bool[Array, " batch"]  # Whether `bias` applies.
    bias: Float32[Array, "batch vocab"]
    counts: Int32[Array, "batch vocab"]
    window_counts: Int32[Array, "batch vocab"]
    also_seen: Int32[Array, "batch words"]  # Bits for the tokens that only the repetition penalty counts.

    @property
    def counting(self) -> Array:
        return (self.repetition != 1) | (self.frequency != 0) | (self.presence != 0)

    @property
    def active(self) -> Array:
        return self.counting | (self.window != 1) | self.biased

    def adjustment(self) -> Adjustment:
        """With the fields broadcast against each other, and `also_seen` unpacked."""
        exponent = self.window_counts.astype(jnp.float32) * jnp.log2(self.window)
        factor = jnp.exp2(jnp.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        factor = jnp.where((self.counts > 0) | self.also_seen, factor * self.repetition, factor)
        cost = jnp.where(self.counts > 0, self.frequency * self.counts.astype(jnp.float32) + self.presence, 0.0)
        return Adjustment(1 / factor, factor, self.bias - cost)


class Scoring(NamedTuple):
    """Logits, and all that turns them into scores. A NaN or +inf logit that the mask allows scores +inf."""

    logits: Float[Array, "batch rows vocab"]
    mask: Int32[Array, "batch rows words"]  # Token v is allowed if bit v % 32 of word v // 32 is set.
    penalties: Penalties
    edits: Edits | None = None

    def check(self) -> None:
        batch, rows, vocab_size = self.logits.shape
        words = word_count(vocab_size)
        shapes = {"mask": (batch, rows, words), "also_seen": (batch, words)}
        shapes |= dict.fromkeys(("bias", "counts", "window_counts"), (batch, vocab_size))
        for name, array in {"mask": self.mask, **self.penalties._asdict()}.items():
            if array.shape != (shape := shapes.get(name, (batch,))):
                raise ValueError(f"logits of shape {self.logits.shape} need {name} of shape {shape}, not {array.shape}")


def word_count(vocab_size: int) -> int:
    return -(-vocab_size // WORD)


def has_bit(words: Int32[Array, "*ids"], ids: Int32[Array, "*ids"]) -> Bool[Array, "*ids"]:
    """Whether each id's bit is set, given the word that holds it."""
    return (words >> (ids & (WORD - 1))) & 1 == 1


def nan_to_inf(scores: Array) -> Array:
    """A NaN must spoil its row, whatever a backend's maximum does with one."""
    return jnp.where(scores < jnp.inf, scores, jnp.inf)


def masked_logits(x: Scoring) -> Float32[Array, "batch rows vocab"]:
    return jnp.where(_unpack(x.mask, x.logits.shape[-1]), x.logits.astype(jnp.float32), -jnp.inf)


def reference_scores(x: Scoring) -> Float32[Array, "batch rows vocab"]:
    def penalise(logits: Array, penalties: Penalties, edits: Any) -> Array:
        penalties = penalties._replace(
            bias=jnp.where(penalties.biased, penalties.bias, 0), also_seen=_unpack(penalties.also_seen, len(logits))
        )
        if edits is not None:
            counted, entered, left = (jnp.where(ids < 0, len(logits), ids) for ids in edits)
            penalties = penalties._replace(
                counts=penalties.counts.at[counted].add(1, mode="drop"),
                window_counts=penalties.window_counts.at[entered].add(1, mode="drop").at[left].add(-1, mode="drop"),
            )
        return penalties.adjustment().apply(logits)

    every_row = jax.vmap(jax.vmap(penalise, in_axes=(0, None, 0)))
    logits = masked_logits(x)
    return nan_to_inf(
        lax.cond(x.penalties.active.any(), lambda: every_row(logits, x.penalties, x.edits), lambda: logits)
    )


def _unpack(words: Array, vocab_size: int) -> Array:
    return has_bit(words[..., None], jnp.arange(WORD)).reshape(*words.shape[:-1], -1)[..., :vocab_size]
