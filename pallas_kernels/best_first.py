"""Grows the likeliest tree of continuations, from a drafter's guess for each place and from the text so far.

A guess knows at most its parent, so it cannot tell what follows a given path. The text can: each node looks for its own
path's last tokens in a window of recent text, and favours the tokens that followed them there.

A request is one warp. The window, a node's children and the frontier all lie across its 32 lanes, and whatever is
reduced over them is an integer, which takes one instruction.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

MAX_NODES = 256
WINDOW = 512

_LANES = 32
# A context is a word of hashes of the last four tokens, the latest on top. These are where their fields start. So the
# longer two contexts match, the smaller is their XOR. The lowest bits are left for a row of the window.
_FIELDS = 19, 14, 9, 4
# A key is a path's cost (its negative log-probability, in fixed point), then its parent, then its lane.
_KEY_UNIT = MAX_NODES * _LANES
_COST_SCALE, _MAX_COST, _NO_KEY = 2**12, 2**18 - 2, 2**31 - 1
_MASS_SCALE = 2**14
_MAX_SURPRISE = 4.0
_LOG2_E = math.log2(math.e)


class Weights(NamedTuple):
    """How a child's score departs from the drafter's log-probability. The defaults leave it as it is.

    A child's match is the most tokens, up to 4, that end its parent's path and also precede its token in the window.
    """

    match: float = 0.0  # Added for each token of the match.
    match_by_depth: float = 0.0  # The same, times the log of the child's depth.
    surprise: float = 0.0  # Added for any match, times the drafter's negative log-probability of the parent.
    repeat: float = 0.0  # Added if the child repeats a parent that is not the root.


class _Request(NamedTuple):
    """Arrays or refs."""

    candidates: Ref
    log_probs: Ref
    text: Ref
    ends: Ref
    budgets: Ref


class _Tree(NamedTuple):
    """Refs. The last three have a row for each node, with a lane for each child that it could have."""

    tokens: Ref
    parents: Ref
    depths: Ref
    contexts: Ref
    child_keys: Ref
    child_tokens: Ref
    child_log_probs: Ref


class _Node(NamedTuple):
    token: Array
    depth: Array
    context: Array
    cost: Array
    log_prob: Array  # The drafter's, for this token alone.
    guesses: tuple[Array, Array]  # For the next depth. Read a turn ahead, so that the search hides the wait.


@jax.jit(static_argnames=("nodes", "weights", "implementation"))
def best_first_tree(
    candidates: Int32[Array, "batch slots count"],
    log_probs: Float32[Array, "batch slots count"] | Float32[Array, "batch slots count+1 count"],
    text: Int32[Array, "batch size"],
    ends: Int32[Array, " batch"],
    budgets: Int32[Array, " batch"],
    nodes: int,
    weights: Weights,
    *,
    implementation: Implementation = None,
) -> tuple[Int32[Array, "batch nodes"], Int32[Array, "batch nodes"]]:
    """The tokens and parents of the `nodes` likeliest paths from the root `text[b, ends[b]]`, best first.

    `candidates[b, j]` are distinct tokens for depth j + 1, best first; those with log-probability -inf are ignored. A
    node's children are these, and the token that followed its longest match, which counts as level with the last of
    them. Their scores are renormalised after `weights`. A path has at most `budgets` nodes. If that leaves too few
    paths, the rest of the nodes form a chain of arbitrary tokens. Matches are by hash, so a few are false.

    With a fourth axis, `log_probs[b, j, i]` follow candidate i of the depth before. The root reads row 0, and a token
    from a match the last row.
    """
    if not 1 <= nodes <= MAX_NODES:
        raise ValueError(f"a tree has 1 to {MAX_NODES} nodes, not {nodes}")
    *places, count = candidates.shape
    if log_probs.shape not in (candidates.shape, (*places, count + 1, count)) or count >= _LANES:
        raise ValueError(
            f"candidates {candidates.shape} and log_probs {log_probs.shape} must match, with under {_LANES} a slot"
        )
    batch, request = len(text), _Request(candidates, log_probs, text, ends, budgets)
    each, rows = (jax.ShapeDtypeStruct((batch, nodes, *rest), jnp.int32) for rest in ((), (_LANES,)))
    shapes = _Tree(each, each, each, each, rows, rows, rows.update(dtype=jnp.float32))
    if backend.uses_triton(implementation):
        kernel = functools.partial(_kernel, weights=weights)
        [tree] = backend.launch(kernel, [shapes], name="best_first_tree", grid=(batch,), warps=1)(request)
        return tree.tokens, tree.parents
    tree = _Tree(*(jax.new_ref(jnp.zeros_like(shape)) for shape in shapes))
    lax.fori_loop(0, batch, lambda row, _: _grow(request, tree, row, weights, jnp.log, lambda: None), None)
    return tree.tokens[...], tree.parents[...]


def _kernel(request: _Request, tree: _Tree, *, weights: Weights) -> None:
    _grow(request, tree, pl.program_id(0), weights, backend.log, backend.barrier)


def _extend(context: Array, token: Array) -> Array:
    """The context after one more token. Older tokens keep only the top five bits of their hashes."""
    return (token * -0x61C8864F) & -(1 << _FIELDS[0]) | (context >> 13) & 0x7C000 | (context >> 5) & 0x3FF0


def _read_contexts(text: Ref, row: Array, positions: Array) -> Array:
    context = jnp.zeros_like(positions)
    for back in reversed(range(len(_FIELDS))):
        # Before the text's start, the token is -1.
        context = _extend(context, text[row, jnp.maximum(positions - back, 0)] | (positions - back) >> 31)
    return context


def _find_matches(window: Array, context: Array, end: Array) -> tuple[Array, Array]:
    """Each lane's longest match, and the position that follows it. A lane has every 32nd position."""
    nearest = (window ^ context).astype(jnp.uint32).min(axis=0)
    following = end + 1 - _LANES * ((nearest.astype(jnp.int32) & WINDOW // _LANES - 1) + 1) + jnp.arange(_LANES)
    lengths = sum((nearest < 1 << field).astype(jnp.int32) for field in _FIELDS)
    return lengths * (following > 0), jnp.maximum(following, 0)


def _read_guesses(request: _Request, row: Array, slot: Array, parent: Array) -> tuple[Array, Array]:
    """A slot's candidates and their log-probabilities. The spare lanes repeat the last."""
    _, slots, count = request.candidates.shape
    at = row, jnp.minimum(slot, slots - 1), jnp.minimum(jnp.arange(_LANES), count - 1)
    given = (jnp.minimum(parent, count),) if len(request.log_probs.shape) == 4 else ()
    return request.candidates[at], request.log_probs[*at[:2], *given, at[2]]


def _children(request: _Request, row: Array, node: _Node, window: Array, end: Array) -> tuple[Array, Array, Array]:
    """A token for each lane, the drafter's log-probability of it, and its match."""
    (tokens, log_probs), count, lane = node.guesses, request.candidates.shape[-1], jnp.arange(_LANES)
    lengths, following = _find_matches(window, node.context, end)
    # Only for the same token is this difference under 8. It is then what the match lacks of 7.
    words = request.text[row, following] * 8 + 7 - lengths
    lacking = (words[:, None] - tokens[None, :] * 8).astype(jnp.uint32).min(axis=0)
    matches = 7 - jnp.minimum(lacking, 7).astype(jnp.int32)

    # What followed the longest and then latest match takes the first spare lane, unless it is listed already.
    best = (lengths * WINDOW + following - end + WINDOW - 1).max()
    longest, graft = lax.div(best, WINDOW), request.text[row, jnp.maximum(end - (~best & WINDOW - 1), 0)]
    listed = ((tokens == graft) & (log_probs > -jnp.inf)).astype(jnp.int32).max()
    log_probs = jnp.where(lane < count + (longest > 0) * (1 - listed), log_probs, -jnp.inf)
    return jnp.where(lane < count, tokens, graft), log_probs, jnp.where(lane < count, matches, longest)


def _costs(
    node: _Node, tokens: Array, log_probs: Array, matches: Array, weights: Weights, log: Callable[[Array], Array]
) -> Array:
    """Each child's negative log-probability given its parent, in fixed point."""
    per_token = weights.match + weights.match_by_depth * log(jnp.full(_LANES, node.depth + 1.0, jnp.float32))
    # The drafter's guesses assume its own likeliest path. Once off that path, the text is the better guide.
    surprise = jnp.minimum(-node.log_prob, _MAX_SURPRISE)
    scores = log_probs + per_token * matches + jnp.where(matches > 0, weights.surprise * surprise, 0.0)
    scores += jnp.where((tokens == node.token) & (node.depth > 0), weights.repeat, 0.0)
    # Tokens that are not listed keep their mass, so the total moves from 1 only by what the children gain.
    gains = jnp.exp2(scores * _LOG2_E) - jnp.exp2(log_probs * _LOG2_E)
    total = 1 + (gains * _MASS_SCALE).astype(jnp.int32).sum() * (1 / _MASS_SCALE)
    return jnp.clip((log(jnp.full(_LANES, total)) - scores) * _COST_SCALE, 0, _MAX_COST).astype(jnp.int32)


def _grow(
    request: _Request,
    tree: _Tree,
    row: Array,
    weights: Weights,
    log: Callable[[Array], Array],
    barrier: Callable[[], None],
) -> None:
    """Writes one request's tree."""
    nodes, lane, zero = tree.tokens.shape[1], jnp.arange(_LANES), jnp.int32(0)
    index = jnp.arange(max(pl.next_power_of_2(nodes), _LANES))
    end = jnp.clip(request.ends[row], 0, request.text.shape[1] - 1)
    max_depth = jnp.minimum(request.budgets[row] - 1, request.candidates.shape[1])
    age = jnp.arange(WINDOW // _LANES)[:, None]
    window = _read_contexts(request.text, row, end - _LANES * (age + 1) + lane[None, :]) | age

    def turn(latest: Array, carry: tuple[_Node, Array]) -> tuple[_Node, Array]:
        """Scores the latest node's children, then adds the best of all. `frontier` has each node's best child left."""
        node, frontier = carry
        tokens, log_probs, matches = _children(request, row, node, window, end)
        costs = jnp.minimum(node.cost + _costs(node, tokens, log_probs, matches, weights, log), _MAX_COST)
        possible = (log_probs > -jnp.inf) & (node.depth < max_depth)
        keys = jnp.where(possible, costs * _KEY_UNIT + latest * _LANES + lane, _NO_KEY)
        tree.depths[row, latest], tree.contexts[row, latest] = node.depth, node.context
        tree.child_keys[row, latest], tree.child_tokens[row, latest] = keys, tokens
        tree.child_log_probs[row, latest] = log_probs
        barrier()

        first = keys.min()
        best = jnp.minimum(frontier.min(), first)
        # With no key left, this is the latest node, which has no child that the new one could repeat.
        parent, child = jnp.minimum(best >> 5 & MAX_NODES - 1, latest), best & _LANES - 1
        token, siblings = tree.child_tokens[row, parent, child], tree.child_keys[row, parent]
        depth, context = tree.depths[row, parent] + 1, _extend(tree.contexts[row, parent], token)
        log_prob = tree.child_log_probs[row, parent, child]
        cost = lax.div(best, _KEY_UNIT)
        node = _Node(token, depth, context, cost, log_prob, _read_guesses(request, row, depth, child))
        tree.tokens[row, latest + 1], tree.parents[row, latest + 1] = token, parent
        second = jnp.where(siblings > best, siblings, _NO_KEY).min()
        return node, jnp.where(index == parent, second, jnp.where(index == latest, first, frontier))

    context = _read_contexts(request.text, row, end)
    root = _Node(request.text[row, end], zero, context, zero, jnp.float32(0), _read_guesses(request, row, zero, zero))
    tree.tokens[row, 0], tree.parents[row, 0] = root.token, zero
    lax.fori_loop(0, nodes - 1, turn, (root, jnp.full(len(index), _NO_KEY, jnp.int32)))
