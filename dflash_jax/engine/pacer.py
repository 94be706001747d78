"""`tree="auto"`: how many nodes each round verifies, from the costs and from what each request has accepted.

A request's drafts are summed up by their reach: the drafts that a round would accept from a tree of any size.
Of m drafts it then accepts 1 / (1 / m + 1 / reach), which fits best-first trees of 2 to 128 nodes.
"""

from collections.abc import Sequence

import numpy as np

from dflash_jax.engine.costs import Costs
from dflash_jax.engine.programs import Stage
from dflash_jax.engine.request import Request

MOST_NODES = 128
_WEAK, _STRONG = 1.0, 6.0
_TYPICAL_CONTEXT = 512
# Each node count is a program to compile, so it must gain this much.
_LEAST_GAIN = 1.03
_MEMORY = 0.9
# In plain rounds: what each round may lose to trying drafts that are not expected to pay, and the most to save up.
_ALLOWANCE = 0.01
_MOST_SAVED = 3.0


def node_counts(costs: Costs, sequences: int, offered: int) -> list[int]:
    """The few that a batch chooses among, in rising order: 1, and the best for weak and for strong drafts."""

    def speed(nodes: int, reach: float) -> float:
        return _tokens(nodes, reach) / costs.round_seconds(sequences, nodes, sequences * _TYPICAL_CONTEXT)

    sizes, chosen = sorted({min(2**power, offered) for power in range(MOST_NODES.bit_length())}), [1]
    for reach in (_STRONG, _WEAK):
        speeds = {nodes: speed(nodes, reach) for nodes in sizes}
        best = next(nodes for nodes in sizes if speeds[nodes] * _LEAST_GAIN > max(speeds.values()))
        if speeds[best] > _LEAST_GAIN * max(speeds[nodes] for nodes in chosen):
            chosen.append(best)
    return sorted(chosen)


class Pacer:
    """Chooses among a batch's `stages`. A dispatch is chosen before the results of those in flight are known."""

    def __init__(self, costs: Costs, sequences: int, batch: Sequence[Request], stages: Sequence[Stage]) -> None:
        self._costs, self._sequences, self._batch, self._stages = costs, sequences, batch, stages
        # Reach is the ratio of these two fading sums. The hopeful start weighs one round of one request.
        self._unfilled = np.full(len(batch), 1 / len(batch))
        self._accepted = self._unfilled * _STRONG
        self._saved = 0.0

    def choose(self) -> Stage:
        plain, *drafting = self._stages
        if not drafting:
            return plain
        reach = (self._accepted / self._unfilled)[[request.running for request in self._batch]]
        context = sum(request.length for request in self._batch if request.running)
        seconds = {each: self._costs.round_seconds(self._sequences, each.rows or 1, context) for each in self._stages}
        cost = {each: seconds[each] / seconds[plain] for each in self._stages}
        tokens = {each: np.mean(_tokens(each.rows or 1, reach)) for each in drafting}
        stage = max(drafting, key=lambda each: tokens[each] / cost[each])
        if (cost[stage] - tokens[stage]) * stage.rounds > max(self._saved, 0):
            stage = plain
        self._saved += (_ALLOWANCE + 1 - cost[stage]) * stage.rounds
        return stage

    def record(self, stage: Stage, emitted: Sequence[int]) -> None:
        """Takes one round's count of tokens for each request, which is 0 for one that had finished."""
        if stage.name != "rounds" or stage.rows is None:
            return
        drafts = np.maximum(np.array(emitted) - 1, 0)
        self._accepted = self._accepted * _MEMORY + drafts
        unfilled = 1 - drafts / (stage.rows - 1) if stage.rows > 1 else 0
        self._unfilled = self._unfilled * _MEMORY + unfilled + 1e-6  # Never 0, however long ago it drafted.
        self._saved = min(self._saved + drafts.sum() / max(np.count_nonzero(emitted), 1), _MOST_SAVED)


def _tokens[Reach: (float, np.ndarray)](nodes: int, reach: Reach) -> Reach:
    return 1 + reach * (nodes - 1) / (reach + nodes - 1)
