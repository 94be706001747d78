"""`tree="auto"`: how many nodes each round verifies, from the costs and from what each request has accepted."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from dflash_jax.engine.costs import Costs
from dflash_jax.engine.plan import STRONG_REACH, expected_tokens
from dflash_jax.engine.programs import Stage

_MEMORY = 0.9
# The hopeful start weighs this many rounds of one request.
_HOPE = 0.4
# In plain rounds: what each round saves towards drafts that are not expected to pay.
_ALLOWANCE = 0.0125


class Pacer:
    """Chooses among a batch's `stages`. A dispatch is chosen before the results of those in flight are known."""

    def __init__(self, costs: Costs, sequences: int, slots: int, stages: Sequence[Stage]) -> None:
        self._costs, self._sequences, self.stages = costs, sequences, stages
        # Each request's reach is the ratio of these two fading sums.
        self._accepted, self._unfilled = np.zeros((2, slots))
        self._saved = 0.0

    def start(self, slots: Sequence[int], among: int) -> None:
        """For requests that join a batch, making `among` in all."""
        if slots:
            self._accepted[slots], self._unfilled[slots] = _HOPE / among * STRONG_REACH, _HOPE / among

    def choose(self, slots: Sequence[int], context: int) -> Stage:
        """For the requests in `slots`, whose lengths sum to `context`."""
        stage, loss = self._best(slots, context)
        self._saved += _ALLOWANCE * stage.rounds - loss
        return stage

    def foresee(self, slots: Sequence[int], context: int) -> Stage:
        """The next choice, unless the results in flight change it."""
        return self._best(slots, context)[0]

    def _best(self, slots: Sequence[int], context: int) -> tuple[Stage, float]:
        """The stage, and what it is expected to lose."""
        plain, *drafting = self.stages
        if not drafting:
            return plain, 0
        accepted, unfilled = self._accepted[slots], self._unfilled[slots]
        # One request's few rounds overstate its luck, so the batch's average counts as much as they do.
        reach = (accepted + accepted.mean()) / (unfilled + unfilled.mean())
        seconds = {each: self._costs.round_seconds(self._sequences, each.rows or 1, context) for each in self.stages}
        cost = {each: seconds[each] / seconds[plain] for each in self.stages}
        tokens = {each: np.mean(expected_tokens(each.rows or 1, reach)) for each in drafting}
        stage = max(drafting, key=lambda each: tokens[each] / cost[each])
        loss = max(cost[stage] - tokens[stage], 0) * stage.rounds
        return (stage, loss) if loss <= self._saved else (plain, 0)

    def record(self, stage: Stage, emitted: Int[np.ndarray, " slots"]) -> None:
        """Takes one round's count of tokens for each slot, which is 0 for one that took no part."""
        if stage.rows is None:
            return
        # A plain round teaches nothing. It only ages what is known, so that the next try counts for more.
        self._accepted, self._unfilled = self._accepted * _MEMORY, self._unfilled * _MEMORY + 1e-6
        if stage.rows > 1:
            drafts = np.maximum(emitted - 1, 0)
            self._accepted += drafts
            self._unfilled += (emitted > 0) - drafts / (stage.rows - 1)
