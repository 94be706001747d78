"""What a drafter is asked to minimise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from dflash_jax.drafters import DFlash
from dflash_jax.drafters.transitions import top_columns
from dflash_jax.models import Llama
from dflash_jax.sharding import across
from dflash_jax.training import devices
from dflash_jax.training.blocks import context_of, draft_rows, run_blocks
from dflash_jax.training.lessons import Lesson, logit_rows, project
from pallas_kernels import backend
from pallas_kernels.token_losses import Mix, token_losses


class Objective(NamedTuple):
    """The weight of each loss. Draft j of a block, from 0, also weighs exp(-j / gamma)."""

    cross_entropy: float = 1.0
    kl: float = 0.0
    total_variation: float = 0.0
    gamma: float = 7.0
    greedy_labels: bool = False

    @property
    def soft(self) -> bool:
        return bool(self.kl or self.total_variation)

    @property
    def needs_final_state(self) -> bool:
        return self.soft or self.greedy_labels


def loss(drafter: DFlash, target: Llama, lesson: Lesson, objective: Objective) -> Float32[Array, ""]:
    """The weighted mean over the lesson's drafts, plus a selector's cross-entropy or a confidence head's.

    It is differentiable in the drafter, but for its head. Logits are made in chunks, and none is kept.
    """

    def total(drafter: DFlash, target: Llama, part: Lesson) -> Array:
        return devices.summed(own_loss(drafter, target, part, objective), part.batch.mesh)

    return across(lesson.batch.mesh, total, (None, None, 0), None)(drafter.refreshed(), target, lesson)


def own_loss(drafter: DFlash, target: Llama, part: Lesson, objective: Objective) -> Float32[Array, ""]:
    """What one device's anchors add to `loss`."""
    if objective.soft and part.final is None:
        raise ValueError("kl and total_variation need a lesson prepared with final_state")
    lesson = part.with_every_row()
    batch, transitions, ids = lesson.batch, drafter.transitions, drafter.head_token_ids
    rows, counted = draft_rows(drafter, batch)
    hidden = run_blocks(drafter, target, batch, context_of(drafter, part))[:, -rows.shape[1] :]
    # Once the text leaves the labels' path, what follows is not their continuation.
    strays = lesson.labels[rows] != batch.next_tokens[rows]
    weights = (counted & (strays.cumsum(axis=1) == strays)) * jnp.exp(-jnp.arange(rows.shape[1]) / objective.gamma)

    rows, weights = rows.ravel(), weights.ravel() / jnp.maximum(devices.summed(weights.sum(), batch.mesh), 1)
    states, previous, labels = drafter.states(hidden).reshape(len(rows), -1), batch.tokens[rows], lesson.labels[rows]
    columns = labels if ids is None else jnp.full(len(target.embedding), -1).at[ids].set(jnp.arange(len(ids)))[labels]
    head = lax.stop_gradient(drafter.own_head(target))
    top_k, queries, successors = transitions and transitions.top_k, None, None
    if transitions and not top_k:
        queries, successors = transitions.query(previous, states), _among(transitions.successors, ids)

    mix, implementation = Mix(*objective[:3]), target.decoder.config.implementation

    def chunk_loss(successors: Array | None, trained: Any, fixed: Any) -> tuple[Array, Any]:
        (states, queries), (rows, columns, weights) = trained, fixed
        logits = _logits(drafter, states, head, queries, successors)
        candidates = top_columns(lax.stop_gradient(logits), top_k)[1] if top_k else None
        wanted = project(lesson.final[rows], _among(target.head, ids)) if objective.soft else None  # type: ignore[index]
        total, acceptance = token_losses(logits, columns, weights, mix, wanted, implementation=implementation)
        return total, (acceptance, candidates)

    chunk = logit_rows(head.shape[0])
    total, (acceptance, candidates) = _summed(
        chunk_loss, successors, (states, queries), (rows, columns, weights), chunk
    )
    if top_k:
        total += (weights * _selector_losses(drafter, head, states, previous, labels, candidates)).sum()
    if drafter.confidence:
        odds = drafter.confidence_logits(previous, states)
        total += (weights * (jax.nn.softplus(odds) - acceptance * odds)).sum()
    return total


def _logits(drafter: DFlash, states: Array, head: Any, queries: Any, successors: Array | None) -> Array:
    """With a Markov head's gains, if there are `successors`."""

    def apart(states: Array, head: Array, queries: Array, successors: Array) -> Array:
        return drafter.capped(project(states, head)) + project(queries, successors)

    def joined(states: Array, head: Array, queries: Array, successors: Array) -> Array:
        """One product writes the logits once, where two and their sum would pass over them five times."""
        return project(jnp.hstack([states * drafter.config.logit_scale, queries]), jnp.hstack([head, successors]))

    if successors is None:
        return drafter.capped(project(states, head))
    markov = apart if drafter.config.logit_cap else backend.with_gradient_of(apart, joined)
    return markov(states, head, queries, successors)


def _among(table: Any, ids: Array | None) -> Array:
    return table if ids is None else table[ids]


def _selector_losses(
    drafter: DFlash, head: Any, states: Array, previous: Array, labels: Array, candidates: Array
) -> Array:
    """A label that is not among the candidates takes the last one's place."""
    transitions, missing = drafter.transitions, (candidates != labels[:, None]).all(axis=1)
    assert transitions is not None
    candidates = candidates.at[:, -1].set(jnp.where(missing, labels, candidates[:, -1]))
    logits = drafter.capped(jax.vmap(project, (0, 0, None))(states, head[candidates], jnp.float32))
    scores = logits + transitions.gains(transitions.query(previous, states)[:, None], candidates)[:, 0]
    return -jnp.where(candidates == labels[:, None], jax.nn.log_softmax(scores), 0).sum(axis=1)


def _summed(
    chunk_loss: Callable[..., tuple[Array, Any]], shared: Any, trained: Any, fixed: Any, most_rows: int
) -> tuple[Array, Any]:
    """The sum of `chunk_loss` over chunks of the rows of `trained` and `fixed`, and its other results by row.

    Each chunk is differentiated as soon as it is made, so the backward pass need not make it again.
    """
    rows = len(jax.tree.leaves(trained)[0])
    count = -(-rows // most_rows)

    def split(array: Array) -> Array:
        return jnp.pad(array, [(0, -rows % count)] + [(0, 0)] * (array.ndim - 1)).reshape(count, -1, *array.shape[1:])

    def turn(sums: Any, chunk: Any) -> tuple[Any, Any]:
        (value, results), slopes = jax.value_and_grad(chunk_loss, (0, 1), has_aux=True)(still[0], *chunk)
        return jax.tree.map(jnp.add, sums, (value, slopes[0])), (slopes[1], results)

    still = lax.stop_gradient((shared, trained))
    zeros = jnp.zeros(()), jax.tree.map(lambda each: jnp.zeros(each.shape, jnp.float32), shared)
    (value, of_shared), by_chunk = lax.scan(turn, zeros, jax.tree.map(split, (still[1], fixed)))
    of_trained, results = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:])[:rows], by_chunk)
    # Each term is zero, and has the gradient that was found.
    terms = jax.tree.map(
        lambda x, at, slope: ((x - at) * slope).sum(), (shared, trained), still, (of_shared, of_trained)
    )
    return sum(jax.tree.leaves(terms), value), results
