"""The programs that a batch's rounds can take: one for a fixed tree, and a few to choose among for `tree="auto"`."""

import dataclasses
from typing import Literal, Self

import jax
import numpy as np

from dflash_jax.decoding import DecodeState, propose
from dflash_jax.decoding.round import offer
from dflash_jax.drafters import Drafter
from dflash_jax.engine.costs import Costs
from dflash_jax.engine.programs import Stage
from dflash_jax.models import Target
from dflash_jax.tree import Tree

type TreeOption = int | Literal["auto"] | None

WEAK_REACH, STRONG_REACH = 1.0, 6.0
_MOST_NODES = 128
# With a grammar the host makes a mask for each node.
_GRAMMAR_NODES = 16
# Each node count is a program to compile, so it must gain this much.
_LEAST_GAIN = 1.03


def expected_tokens[Reach: (float, np.ndarray)](nodes: int, reach: Reach) -> Reach:
    """In a round, if a tree of any size would have `reach` drafts accepted. This fits trees of 2 to 128 nodes."""
    return 1 + reach * (nodes - 1) / (reach + nodes - 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    costs: Costs
    tree: TreeOption
    most_nodes: int
    typical_context: int = 512

    @classmethod
    def of(cls, target: Target, drafter: Drafter, state: DecodeState, tree: TreeOption) -> Self:
        """Raises for a drafter or node count that cannot work, without compiling."""

        def largest(target: Target, drafter: Drafter, state: DecodeState) -> Tree:
            if tree != "auto":
                return propose(target, drafter, state, tree)
            return offer(target, drafter, state.history(_MOST_NODES), state.caches.drafter)

        nodes = jax.eval_shape(largest, target, drafter, state).tokens.shape[1]
        return cls(
            Costs.of(target, drafter, state.caches.page_size),
            tree,
            min(nodes, _MOST_NODES) if tree == "auto" else nodes,
        )

    def offloaded(self, context: int) -> Self:
        """For sequences of at least `context` tokens, whose KV crosses the bus in every round."""
        return dataclasses.replace(self, costs=dataclasses.replace(self.costs, offloaded=True), typical_context=context)

    def stages(self, sequences: int, grammar: bool) -> list[Stage]:
        """In rising order of nodes."""
        most = min(self.most_nodes, _GRAMMAR_NODES) if grammar else self.most_nodes
        counts = self._node_counts(sequences, most) if self.tree == "auto" else [self.tree]
        if grammar:  # Each count takes several programs here, so keep just the ends.
            halved = self.costs.worth_halving(sequences)
            return [Stage("settle" if halved else "verify", nodes) for nodes in dict.fromkeys([counts[0], counts[-1]])]
        return [Stage("rounds", nodes, self.costs.burst(sequences, nodes or most)) for nodes in counts]

    def _node_counts(self, sequences: int, most: int) -> list[int]:
        """1, and the best for weak and for strong drafts."""

        def speed(nodes: int, reach: float) -> float:
            seconds = self.costs.round_seconds(sequences, nodes, sequences * self.typical_context)
            return expected_tokens(nodes, reach) / seconds

        sizes, chosen = sorted({min(2**power, most) for power in range(_MOST_NODES.bit_length())}), [1]
        for reach in (STRONG_REACH, WEAK_REACH):
            speeds = {nodes: speed(nodes, reach) for nodes in sizes}
            best = next(nodes for nodes in sizes if speeds[nodes] * _LEAST_GAIN > max(speeds.values()))
            if speeds[best] > _LEAST_GAIN * max(speeds[nodes] for nodes in chosen):
                chosen.append(best)
        return sorted(chosen)
