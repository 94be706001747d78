"""Accept rules: which nodes of a draft stand, and which token follows the last that does."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from dflash_jax import checks
from dflash_jax.sampling.choices import Choices, entries
from dflash_jax.tree import Tree, pick
from pallas_kernels.sampling import Noise, best_token

# Whether each node stands if its parent does, and the token to emit after each node if the path ends there.
type Ruling = tuple[Bool[Array, "batch nodes"], Int32[Array, "batch nodes"]]
type AcceptRule = Callable[[Tree, Choices], Ruling]

_COIN, _RESAMPLE = 1, 2


def accept_equal(tree: Tree, choices: Choices) -> Ruling:
    """Accepts a node that holds the target's own choice, so no draft can change the text."""
    return tree.tokens == pick(choices.tokens, tree.parents), choices.tokens


@dataclasses.dataclass(frozen=True)
class CoinRule:
    """Speculative sampling along a chain. In a tree it tries each node's first child alone.

    A draft with target probability p and draft probability q (`tree.probs`, or else 1) stands if p is at least
    `threshold_single`, or with probability p / (q * threshold_acc). A rejection draws from max(p - q, 0).

    With both thresholds at 1 the text follows the target's distribution, though a seed's text depends on the drafter.
    Below 1 the rule is lossy: it favours the drafts.
    """

    threshold_single: float = 1.0
    threshold_acc: float = 1.0

    def __post_init__(self) -> None:
        checks.number("threshold_single", self.threshold_single, 0, 1)
        checks.number("threshold_acc", self.threshold_acc, 0, 1)

    @property
    def lossy(self) -> bool:
        return min(self.threshold_single, self.threshold_acc) < 1

    def __call__(self, tree: Tree, choices: Choices) -> Ruling:
        (batch, nodes, vocab_size), index = choices.probs.shape, jnp.arange(tree.tokens.shape[1])
        is_child = (tree.parents[:, None] == index[:, None]) & (index > 0)
        first_child = jnp.broadcast_to(jnp.where(is_child, index, nodes).min(axis=-1), (batch, nodes))

        p = entries(choices.probs, tree.parents, tree.tokens)
        q = 1 if tree.probs is None else entries(tree.probs, index[None], tree.tokens).astype(jnp.float32)
        coins = pick(choices.noise(_COIN).uniform(jnp.int32(0)), tree.parents)
        lucky = (p >= self.threshold_single) | (coins * q * self.threshold_acc < p)
        accepted = lucky & (p > 0) & (pick(first_child, tree.parents) == index)

        path, length = tree.accepted_path(accepted)
        last = pick(path, length[:, None] - 1)
        rejected = pick(first_child, last)
        if tree.probs is None:
            proposal = jnp.arange(vocab_size) == pick(tree.tokens, rejected)[..., None]
        else:
            proposal = pick(tree.probs, rejected[..., None])
        rest = jnp.maximum(pick(choices.probs, last[..., None]) - proposal, 0)
        noise = Noise(*(pick(word, last) for word in choices.noise(_RESAMPLE))).gumbels(vocab_size)
        # Rounding alone can reject a draft whose q equals p, and that leaves nothing to draw from.
        redrawn = (rejected < nodes) & (rest > 0).any(axis=-1)
        return accepted, jnp.where(redrawn, best_token(jnp.log(rest) + noise), choices.tokens)
