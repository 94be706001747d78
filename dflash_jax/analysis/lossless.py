"""Checks that an engine's drafter and accept rule keep the target's text, or else its distribution."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from dflash_jax.analysis.differences import Difference, first_differences, tokens_compared
from dflash_jax.analysis.distribution import DistributionTest
from dflash_jax.analysis.watching import checked_requests, has_drafts
from dflash_jax.analysis.workload import Workload
from dflash_jax.engine import Completion, Engine, Request
from dflash_jax.engine.intake import Prompt
from dflash_jax.engine.text import Conversation
from dflash_jax.sampling import AcceptRule, CoinRule, SamplingParams, accept_equal

type Outcome = Literal["same text", "consistent distribution", "inconclusive", "lossy"]

ROUNDING = 1e-4
# On SmolLM2, bfloat16 has parted from plain decoding at margins of up to 0.14.
_COARSE_ROUNDING = 0.5
# With fewer, the distribution could drift by more than a tenth and pass.
_LEAST_SAMPLED = 500


@dataclasses.dataclass(frozen=True)
class LosslessReport:
    """Prints as a summary, and is true if it passed.

    Attributes:
        outcome: The first two of `Outcome` pass.
        reason: Why, and what it does not show.
        prompts: How many ran.
        compared: Tokens of rounds, up to and with each output's first difference.
        accepted: Drafts that were accepted. With none, the rule has hardly been tried.
        differences: The first in each output that has one.
        tolerance: A difference with a margin up to this may be rounding.
        seed: Prompt i took this plus i. None if decoding was greedy.
        distribution: Tested if an accept rule of your choice changed sampled text.
    """

    outcome: Outcome
    reason: str
    prompts: int
    compared: int
    accepted: int
    differences: list[Difference]
    tolerance: float
    seed: int | None
    distribution: DistributionTest | None

    @property
    def passed(self) -> bool:
        return self.outcome in ("same text", "consistent distribution")

    @property
    def first_difference(self) -> Difference | None:
        """The first that rounding cannot explain, or else the first."""
        return min(self.differences, key=lambda each: each.margin <= self.tolerance, default=None)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [
            f"{'Passed' if self.passed else 'FAILED'}, {self.outcome}: {self.reason}",
            f"{len(self.differences)} of {self.prompts} outputs differ; {self.compared} tokens compared, "
            f"{self.accepted} drafts accepted, {'greedy' if self.seed is None else f'seed {self.seed}'}",
        ]
        lines += [f"first difference: {self.first_difference}"] if self.differences else []
        return "\n".join(lines + ([f"distribution: {self.distribution}"] if self.distribution else []))


def check_lossless(
    engine: Engine,
    prompts: Sequence[Prompt | Conversation],
    params: SamplingParams | None = None,
    *,
    batch: int | None = None,
    negative_prompt: Prompt | Conversation | None = None,
    **options: Any,
) -> LosslessReport:
    """Compares the engine's text with plain decoding's on the same weights. Print the result for a summary.

    An accept rule may change a seed's sampled text and still be exact, so in that case its distribution is tested.

    Args:
        engine: With the drafter and accept rule to check. For `tree="auto"`, which may skip drafting, each round
            takes the drafter's own proposal.
        prompts: Raw texts, id lists or conversations.
        params: None takes the model's own. Prompt i takes the seed plus i.
        batch: How many prompts run together. Default: up to 8, as many as the device's pool holds.
        negative_prompt: For guidance: what every prompt is steered away from.
        **options: For the chat template.
    """
    workload = Workload.create(engine, prompts, params, batch, negative_prompt, options)
    if not has_drafts(engine):
        raise ValueError("this engine verifies no drafts, so there is nothing to compare; give it a drafter")
    # Nothing keeps a borrowing engine, so its KV pool is freed before the next is made.
    fixed = engine.tree != "auto"
    drafted = _complete("drafted", engine if fixed else workload.engine(engine, engine.drafter, tree=None), workload)
    reference = _complete("plain", workload.engine(engine, None, tree=None, accept_rule=accept_equal), workload)

    requests, plain = _requests(engine, workload), [out.token_ids for out in reference]
    differences = first_differences(engine, requests, plain, [out.token_ids for out in drafted])
    if not (compared := sum(tokens_compared(plain, differences)) - len(plain)):
        raise ValueError(
            "every output ended or parted at its first token, which prefill gives, so no round was compared; "
            "use other prompts, or min_new_tokens"
        )

    params, rule, distribution = workload.params, engine.accept_rule, None
    tolerance = ROUNDING if engine.target.embedding.dtype == "float32" else _COARSE_ROUNDING
    widest = max((each.margin for each in differences), default=0.0)
    if rule is accept_equal or params.greedy or widest <= ROUNDING:
        outcome, reason = _judge_text(widest, tolerance)
    else:
        distribution = None if params.has_grammar else DistributionTest.run(engine, requests)
        outcome, reason = _judge_distribution(distribution, rule)
    if outcome == "same text" and rule is not accept_equal and params.greedy:
        reason += "; greedy decoding cannot show how this rule samples"

    accepted = sum(length - 1 for out in drafted for length in out.accept_lengths)
    seed = None if params.greedy else params.seed
    return LosslessReport(outcome, reason, len(plain), compared, accepted, differences, tolerance, seed, distribution)


def _complete(name: str, engine: Engine, workload: Workload) -> list[Completion]:
    completions = []
    for batch in workload.batches:
        done = engine.generate(batch.prompts, batch.params, negative_prompts=batch.negatives, progress=False)
        batch.require_success(name, done)
        completions += done
    return completions


def _requests(engine: Engine, workload: Workload) -> list[Request]:
    batches = (checked_requests(engine, each.prompts, each.params, each.negatives, {}) for each in workload.batches)
    return [request for batch in batches for request in batch]


def _judge_text(widest: float, tolerance: float) -> tuple[Outcome, str]:
    if widest > tolerance:
        return "lossy", f"the text differs by a margin above {tolerance:g}, which is not rounding"
    if widest > ROUNDING:
        return "inconclusive", "the differences may be rounding; load the model with dtype='float32'"
    return "same text", f"no difference from plain decoding has a margin above {ROUNDING:g}"


def _judge_distribution(test: DistributionTest | None, rule: AcceptRule) -> tuple[Outcome, str]:
    if isinstance(rule, CoinRule) and rule.lossy:  # Perhaps by too little for the test to see.
        return "lossy", "a coin rule with a threshold below 1 favours the drafts"
    if test is None:
        return "inconclusive", "a seed's text changes, and the distribution cannot be tested under a grammar"
    if not test.passed:
        return "lossy", "the tokens do not follow the target's distribution"
    if test.tokens < _LEAST_SAMPLED:
        return "inconclusive", f"a seed's text changes, and testing the distribution takes {_LEAST_SAMPLED} tokens"
    return "consistent distribution", "a seed's text changes, but a statistical test finds no bias"
