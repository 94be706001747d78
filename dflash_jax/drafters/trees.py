"""Turns one pass of a block drafter into a tree of its likeliest continuations."""

from collections.abc import Callable

from jax import Array
from jaxtyping import Float32, Int32

from dflash_jax.drafters.base import History
from dflash_jax.tree import Tree
from pallas_kernels.backend import Implementation
from pallas_kernels.best_first import Weights, best_first_tree
from pallas_kernels.top_tokens import top_tokens

CANDIDATES = 16
# Fitted by maximum likelihood to SmolLM2's greedy answers. A temperature for each depth added nothing to these.
WEIGHTS = Weights(match=0.7, match_by_depth=0.1, surprise=0.8, repeat=-1.6)


def grow_tree(
    logits: Float32[Array, "batch slots width"],
    ids: Int32[Array, " width"] | None,
    history: History,
    nodes: int,
    *,
    skip: int = 0,
    rescore: Callable[[Array, Array], Array] | None = None,
    implementation: Implementation = None,
) -> Tree:
    """The `nodes` likeliest paths from the anchor, best first, so that each prefix is a tree too.

    `logits[b, skip + j]` scores the token j + 1 places after the anchor, and `ids` names each column's token. Tokens
    that followed a path's last few in the recent text gain on the others, more so the deeper they lie, and the one
    after the longest match is grafted on if the drafter missed it. Only when too few paths fit a row's budget do its
    last nodes, a filler, go deeper.

    `rescore` takes each place's candidates and their log-probabilities, and makes those depend on the parent.
    """
    candidates, log_probs = top_tokens(logits, ids, CANDIDATES, skip=skip, implementation=implementation)
    log_probs = rescore(candidates, log_probs) if rescore else log_probs
    text = history.tokens, history.table.lengths, history.budgets
    return Tree(*best_first_tree(candidates, log_probs, *text, nodes, WEIGHTS, implementation=implementation))
