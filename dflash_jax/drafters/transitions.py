"""Lets a block's tokens depend on each other: DFlash2's selector and DSpark's Markov head."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from pallas_kernels import backend
from pallas_kernels.sampling import best_token

_GROUP = 128


class Transitions(struct.PyTreeNode):
    """After token a, token b gains `query(a) · successors[b]`.

    A selector has a `gate` and chooses among a slot's `top_k`. A Markov head has neither.
    """

    predecessors: Float[Array, "vocab rank"]
    successors: Float[Array, "vocab rank"]
    gate: Float[Array, "rank hidden"] | None = None
    top_k: int | None = struct.field(pytree_node=False, default=None)

    def query(self, previous: Int32[Array, "*rows"], states: Float[Array, "*#rows hidden"]) -> Float[Array, "*rows r"]:
        """`states` are the drafter's outputs after its norm."""
        rows = _rows(self.predecessors, previous)
        return rows if self.gate is None else rows * jnp.inner(states, self.gate, precision=self._precision)

    def gains(
        self, queries: Float[Array, "*rows queries rank"], tokens: Int32[Array, "*rows tokens"] | None
    ) -> Float32[Array, "*rows queries tokens"]:
        """Of those tokens, or of all."""
        rows = self.successors if tokens is None else _rows(self.successors, tokens)
        return jnp.matmul(queries, rows.mT, precision=self._precision, preferred_element_type=jnp.float32)

    def walk(
        self,
        logits: Float32[Array, "batch slots width"],
        ids: Int32[Array, " width"] | None,
        states: Float[Array, "batch slots hidden"],
        anchors: Int32[Array, " batch"],
    ) -> tuple[Int32[Array, "batch slots"], Float32[Array, "batch slots choices"]]:
        """The best token for each slot in turn, and the scores that it won by. `ids` names each column's token."""
        candidates = None
        if self.top_k is not None:
            logits, columns = top_columns(logits, self.top_k)
            candidates = columns if ids is None else ids[columns]
        tokens, scores = [anchors], []
        for slot in range(logits.shape[1]):
            among = ids if candidates is None else candidates[:, slot]
            scores.append(logits[:, slot] + self.gains(self.query(tokens[-1], states[:, slot])[:, None], among)[:, 0])
            best = best_token(scores[-1])
            tokens.append(best if among is None else jnp.take_along_axis(jnp.atleast_2d(among), best[:, None], 1)[:, 0])
        return jnp.stack(tokens[1:], axis=1), jnp.stack(scores, axis=1)

    def condition(
        self,
        candidates: Int32[Array, "batch slots count"],
        log_probs: Float32[Array, "batch slots count"],
        previous: Int32[Array, "batch slots parents"],
        states: Float[Array, "batch slots hidden"],
    ) -> Float32[Array, "batch slots parents count"]:
        """Shares out the candidates' probability again after each previous token.

        The last parent stands for any other token, and changes nothing. A Markov head's `log_probs` assume it.
        """
        gains = self.gains(self.query(previous, states[:, :, None]), candidates)
        gains = gains - gains[:, :, -1:] if self.top_k is None else gains.at[:, :, -1].set(0)
        before = log_probs[:, :, None]
        after = jax.nn.log_softmax(before + gains) + jax.nn.logsumexp(before, axis=-1, keepdims=True)
        return jnp.where(jnp.isnan(after), -jnp.inf, after)

    @property
    def _precision(self) -> lax.Precision | None:
        return backend.precision(self.successors.dtype)


def _rows(table: Array, tokens: Array) -> Array:
    """By way of float32, so that a common token's gradient is summed in that."""
    return table.astype(jnp.float32).at[tokens].get(mode="clip").astype(table.dtype)


def top_columns(
    logits: Float[Array, "*rows width"], count: int
) -> tuple[Float[Array, "*rows count"], Int32[Array, "*rows count"]]:
    """`lax.top_k` without sorting a whole row: the best `count` columns lie in the best `count` groups."""
    *rows, width = logits.shape
    if width <= count * _GROUP:
        return lax.top_k(logits, min(count, width))
    padding = [(0, 0)] * len(rows) + [(0, -width % _GROUP)]
    groups = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*rows, -1, _GROUP)
    _, best = lax.top_k(lax.stop_gradient(groups).max(axis=-1), count)
    values, places = lax.top_k(jnp.take_along_axis(groups, best[..., None], axis=-2).reshape(*rows, -1), count)
    return values, jnp.take_along_axis(best, places // _GROUP, axis=-1) * _GROUP + places % _GROUP
