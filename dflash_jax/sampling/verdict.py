"""From the target's logits at a draft's nodes to the tokens that the round emits."""

import enum
from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int32

from dflash_jax.sampling.draw import draw
from dflash_jax.sampling.settings import Settings
from dflash_jax.tree import Tree, pick

# Given a draft and the token that the target chose after each node, says which nodes are accepted.
type AcceptRule = Callable[[Tree, Int32[Array, "batch nodes"]], Bool[Array, "batch nodes"]]


class Status(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


class Verdict(struct.PyTreeNode):
    """Node `path[b, i]` is followed by `tokens[b, i]`, for i below `counts[b]`. Later entries mean nothing."""

    tokens: Int32[Array, "batch nodes"]
    path: Int32[Array, "batch nodes"]
    counts: Int32[Array, " batch"]
    status: Int32[Array, " batch"]  # RUNNING also for a row that took no part.


def accept_equal(tree: Tree, chosen: Int32[Array, "batch nodes"]) -> Bool[Array, "batch nodes"]:
    """Accepts a node that holds the target's own choice, so no draft can change the text."""
    return tree.tokens == pick(chosen, tree.parents)


def judge(
    logits: Float[Array, "batch nodes vocab"],
    tree: Tree,
    anchor_positions: Int32[Array, " batch"],
    budgets: Int32[Array, " batch"],
    settings: Settings,
    accept_rule: AcceptRule = accept_equal,
) -> Verdict:
    """Follows the accepted path, and cuts it after a stop token, at the budget, or before broken logits."""

    def first(where: Array) -> Array:
        return jnp.where(where, step, len(step) + 1).min(axis=1)

    step = jnp.arange(tree.tokens.shape[1])
    chosen, sound = draw(logits, anchor_positions[:, None] + tree.depths() + 1, settings)
    path, length = tree.accepted_path(accept_rule(tree, chosen))
    tokens = jnp.where(step < length[:, None] - 1, pick(tree.tokens, jnp.roll(path, -1, axis=1)), pick(chosen, path))

    stop_at = first(pick(settings.is_stop, tokens)) + 1
    wanted = jnp.minimum(jnp.minimum(length, budgets), stop_at)
    counts = jnp.minimum(wanted, first(~pick(sound, path)))
    endings = [
        (counts == budgets, Status.LENGTH),
        (counts == stop_at, Status.STOP),
        (counts < wanted, Status.ERROR),
        (budgets == 0, Status.RUNNING),
    ]
    status = jnp.zeros_like(counts)
    for happened, ending in endings:  # The last that holds wins.
        status = jnp.where(happened, int(ending), status)
    return Verdict(tokens, path, counts, status)
