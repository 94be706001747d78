"""From the target's logits to the tokens that each slot emits. Sampling is verifying a draft of one node."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax.sampling.choices import Choices
from dflash_jax.sampling.rules import AcceptRule, accept_equal
from dflash_jax.sampling.state import SamplerState, Status
from dflash_jax.tree import Tree, pick
from pallas_kernels.sampling import has_bit
from pallas_kernels.sampling.scores import WORD


class Verdict(struct.PyTreeNode):
    """Node `path[b, i]` is followed by `tokens[b, i]`, for i below `counts[b]`. Later entries mean nothing."""

    tokens: Int32[Array, "batch nodes"]
    logprobs: Float32[Array, "batch nodes"]  # 0 for a slot that does not ask.
    path: Int32[Array, "batch nodes"]
    counts: Int32[Array, " batch"]
    status: Int32[Array, " batch"]  # RUNNING also for a slot that took no part.


def sample(
    logits: Float[Array, "batch vocab"],
    state: SamplerState,
    *,
    mask: Int32[Array, "batch words"] | None = None,
    active: Bool[Array, " batch"] | None = None,
) -> tuple[SamplerState, Verdict]:
    """Emits one token in each slot that is running and `active`. `mask` packs the tokens that are allowed."""
    for name, array, like in ("logits", logits, state.penalties.counts), ("mask", mask, state.settings.allowed):
        if array is not None and array.shape != like.shape:
            raise ValueError(f"the state needs {name} of shape {like.shape}, not {array.shape}")
    anchor = Tree.chain(pick(state.tokens, state.lengths[:, None] - 1)[:, 0], state.tokens[:, :0])
    return verify(logits[:, None], anchor, state, mask=None if mask is None else mask[:, None], active=active)


def verify(
    logits: Float[Array, "batch nodes vocab"],
    tree: Tree,
    state: SamplerState,
    accept_rule: AcceptRule = accept_equal,
    *,
    mask: Int32[Array, "batch nodes words"] | None = None,
    active: Bool[Array, " batch"] | None = None,
) -> tuple[SamplerState, Verdict]:
    """Emits the accepted path and one token more, cut after a stop token, at the budget, or before broken logits.

    `logits` and `mask` are for the position after each node. No rule can emit a token that a mask bans.
    """

    def first(where: Array) -> Array:
        return jnp.where(where, step, len(step) + 1).min(axis=1)

    choices, step = Choices(logits, tree, state, mask), jnp.arange(tree.tokens.shape[1])
    match accept_rule(tree, choices):
        case (accepted, chosen) if jnp.shape(chosen) == tree.tokens.shape and jnp.shape(accepted)[1:] == step.shape:
            chosen = chosen.astype(jnp.int32)
            chosen = jnp.where(choices.allows(step[None], chosen), chosen, choices.tokens)
        case _:
            raise ValueError(f"an accept rule must return (accepted, tokens), each of shape {tree.tokens.shape}")
    path, length = tree.accepted_path(accepted & choices.allows(tree.parents, tree.tokens))
    tokens = jnp.where(step < length[:, None] - 1, pick(tree.tokens, jnp.roll(path, -1, axis=1)), pick(chosen, path))

    budgets = state.budgets if active is None else jnp.where(active, state.budgets, 0)
    stop_at = first(has_bit(pick(state.settings.stops, tokens // WORD), tokens)) + 1
    wanted = jnp.minimum(jnp.minimum(length, budgets), stop_at)
    tops = pick(choices.draw.tops, path)
    counts = jnp.minimum(wanted, first(~jnp.isfinite(tops)))
    endings = [
        (counts == budgets, Status.LENGTH),
        (counts == stop_at, Status.STOP),
        (counts < wanted, Status.NOT_FINITE),
        ((counts < wanted) & (counts == first(tops == -jnp.inf)), Status.NO_LEGAL_TOKEN),
        (budgets == 0, Status.RUNNING),
    ]
    status = jnp.zeros_like(counts)
    for happened, ending in endings:  # The last that holds wins.
        status = jnp.where(happened, int(ending), status)
    state = state.append(tokens, counts).replace(status=jnp.where(state.running, status, state.status))
    return state, Verdict(tokens, choices.logprobs(path, tokens), path, counts, status)
