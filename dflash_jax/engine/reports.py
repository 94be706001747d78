"""What a dispatch tells the host. It is one array, because each transfer costs the host more than its bytes do."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Int32

from dflash_jax.engine.request import Request
from dflash_jax.sampling import Verdict
from dflash_jax.tree import Tree

# A row starts with a count and a status. Then come its tokens and their logprobs, each as many as the round's nodes.
_HEAD = 2


def report_of(verdict: Verdict) -> Int32[Array, "slots columns"]:
    logprobs = lax.bitcast_convert_type(verdict.logprobs, jnp.int32)
    return jnp.concatenate([verdict.counts[:, None], verdict.status[:, None], verdict.tokens, logprobs], axis=1)


class Draft(struct.PyTreeNode):
    """A grammar's report, which ends with the next tree's tokens and parents."""

    report: Int32[Array, "slots columns"]
    probs: Array | None

    @classmethod
    def of(cls, tree: Tree, report: Array | None) -> Self:
        """Before the first round there is nothing else to report."""
        slots, nodes = tree.tokens.shape
        report = jnp.zeros((slots, _HEAD + 2 * nodes), jnp.int32) if report is None else report
        return cls(jnp.hstack([report, tree.tokens, jnp.broadcast_to(tree.parents, (slots, nodes))]), tree.probs)

    def tree(self) -> Tree:
        nodes = (self.report.shape[1] - _HEAD) // 4
        return Tree(self.report[:, -2 * nodes : -nodes], self.report[:, -nodes:], self.probs)


class Report:
    """What each slot emitted in a dispatch. Reading it waits for the device."""

    def __init__(self, report: Int32[Array, "*rounds slots columns"], *, has_draft: bool) -> None:
        by_slot = np.asarray(report).reshape(-1, *report.shape[-2:]).swapaxes(0, 1)
        nodes = (by_slot.shape[-1] - _HEAD) // (4 if has_draft else 2)
        tokens, logprobs = by_slot[..., _HEAD:][..., :nodes], by_slot[..., _HEAD + nodes :][..., :nodes]
        self.counts: Int32[np.ndarray, "slots rounds"] = by_slot[..., 0]
        emitted = np.arange(nodes) < self.counts[..., None]
        self._tokens, self._logprobs = tokens[emitted].tolist(), logprobs[emitted].view(np.float32)
        self._starts, self._counts = [0, *self.counts.sum(axis=1).cumsum().tolist()], self.counts.tolist()
        # A slot ends once, and is otherwise RUNNING.
        self.endings: list[int] = by_slot[..., 1].max(axis=1).tolist()

    def tell(self, slot: int, request: Request) -> None:
        start, end = self._starts[slot], self._starts[slot + 1]
        logprobs = self._logprobs[start:end].tolist() if request.params.logprobs else []
        request.record(self._tokens[start:end], logprobs, self._counts[slot], self.endings[slot])
