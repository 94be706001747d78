"""Drafts by copying what followed an earlier occurrence of the latest tokens."""

import jax.numpy as jnp
from flax import struct

from dflash_jax import checks
from dflash_jax.drafters.base import Drafter, History
from dflash_jax.models import Target
from dflash_jax.tree import Tree, pick


class NGram(Drafter):
    """Prefers the longest match, up to `max_match` tokens, and then the latest."""

    nodes: int = struct.field(pytree_node=False, default=16)
    max_match: int = struct.field(pytree_node=False, default=4)

    def check(self, target: Target) -> None:
        checks.integer("nodes", self.nodes, 1)
        checks.integer("max_match", self.max_match, 1, 64)

    def propose(self, cache: None, target: Target, history: History) -> Tree:
        tokens, anchor_at = history.tokens, history.table.lengths[:, None]
        position = jnp.arange(tokens.shape[1])
        matching, matched = position < anchor_at, jnp.zeros_like(tokens)
        for back in range(self.max_match):
            wanted = pick(tokens, anchor_at - back)
            matching &= (position >= back) & (jnp.roll(tokens, back, axis=1) == wanted)
            matched += matching
        best = jnp.where(position < anchor_at, matched * len(position) + position, 0).max(axis=1, keepdims=True)
        match_at = best % len(position)
        # A copy that reaches the anchor starts over, which continues a repeating pattern.
        source = match_at + 1 + jnp.arange(self.nodes - 1) % jnp.maximum(anchor_at - match_at, 1)
        return Tree.chain(history.anchor, pick(tokens, source))
