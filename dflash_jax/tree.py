"""A draft: tokens and their parents. A chain is a tree with one branch."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int32, Shaped


def pick(values: Shaped[Array, "batch size *rest"], index: Int32[Array, "batch picks *ones"]) -> Array:
    """`values[b, index[b, i]]` for each row b. An index out of range is clipped."""
    return jnp.take_along_axis(values, index, axis=1, mode="clip")


class Tree(struct.PyTreeNode):
    """Node 0 is the anchor, the last token emitted, and its parent is 0 or -1. Every other follows its parent."""

    tokens: Int32[Array, "batch nodes"]
    parents: Int32[Array, "#batch nodes"]
    # The distribution that each node's token was drawn from, if it was drawn. Row 0 is unused.
    probs: Float[Array, "batch nodes vocab"] | None = None

    @classmethod
    def chain(cls, anchor: Int32[Array, " batch"], drafts: Int32[Array, "batch drafts"]) -> Self:
        tokens = jnp.concatenate([anchor[:, None], drafts], axis=1)
        return cls(tokens, jnp.maximum(jnp.arange(tokens.shape[1]) - 1, 0)[None])

    def ancestors(self) -> Bool[Array, "batch nodes nodes"]:
        """`[b, node, other]` is true where `other` lies on the path from the anchor to `node`, both included."""
        batch, nodes = self.tokens.shape
        above, found = jnp.maximum(self.parents, 0), jnp.eye(nodes, dtype=bool)[None]
        for _ in range((nodes - 1).bit_length()):  # Each turn doubles the reach.
            found |= pick(found, above[..., None])
            above = pick(above, above)
        return jnp.broadcast_to(found, (batch, nodes, nodes))

    def depths(self) -> Int32[Array, "batch nodes"]:
        return self.ancestors().sum(axis=-1, dtype=jnp.int32) - 1

    def first_branch(self) -> Self:
        """The chain of first children, as long as this tree. Past that branch's end it repeats the anchor."""
        index = jnp.arange(self.tokens.shape[1])
        has_elder = (self.parents[..., None] == self.parents[:, None]) & (index > 0) & (index < index[:, None])
        path, length = self.accepted_path(~has_elder.any(axis=-1))
        tokens, probs = pick(self.tokens, path), None
        if self.probs is not None:
            certain = jax.nn.one_hot(tokens, self.probs.shape[-1], dtype=self.probs.dtype)
            probs = jnp.where((index < length[:, None])[..., None], pick(self.probs, path[..., None]), certain)
        return self.chain(tokens[:, 0], tokens[:, 1:]).replace(probs=probs)

    def accepted_path(
        self, accepted: Bool[Array, "batch nodes"]
    ) -> tuple[Int32[Array, "batch nodes"], Int32[Array, " batch"]]:
        """The nodes of the longest accepted path from the anchor, padded with 0, and their count.

        The anchor always counts as accepted.
        """
        ancestors, depths, index = self.ancestors(), self.depths(), jnp.arange(self.tokens.shape[1])
        reached = ~(ancestors & ~accepted[:, None] & (index > 0)).any(axis=-1)
        last = jnp.where(reached, depths, -1).argmax(axis=-1)
        on_path = pick(ancestors, last[:, None, None])
        path = jnp.where(on_path & (depths[:, None] == index[:, None]), index, 0).sum(axis=-1, dtype=jnp.int32)
        return path, on_path.sum(axis=(1, 2), dtype=jnp.int32)
