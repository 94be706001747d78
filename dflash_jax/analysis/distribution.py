"""Tests whether the tokens that rounds emit follow the target's distribution, given that distribution at each."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from dflash_jax.analysis.watching import fixed_nodes, watch
from dflash_jax.engine import Engine, Request
from dflash_jax.sampling import Choices, Verdict
from dflash_jax.tree import Tree, pick

# A rule may be biased only where drafts are likely, or unlikely, so each tenth is also counted alone.
_BANDS = [(0.0, 1.0), *((tenth / 10, (tenth + 1) / 10) for tenth in range(10))]
# The drift, and each band's count, has two sides and an equal share of one false alarm in 1,000.
_LOG_ODDS = math.log(2 * (1 + len(_BANDS)) * 1000)


class Favoured(NamedTuple):
    """How often a token that the drafter favoured was emitted, where the target's `chances` of one lay in a band.

    A drafter favours its drafts, or with `Tree.probs`, each token whose q exceeds p.
    """

    chances: tuple[float, float]
    emitted: int
    expected: float
    allowance: float  # The most that those two may differ by.

    @classmethod
    def within(cls, band: tuple[float, float], favoured: np.ndarray, chances: np.ndarray) -> Self:
        inside = (band[0] <= chances) & (chances <= band[1])
        variance = (chances * (1 - chances))[inside].sum()
        allowance = _LOG_ODDS / 3 + math.sqrt(_LOG_ODDS**2 / 9 + 2 * _LOG_ODDS * variance)  # Freedman's bound.
        return cls(band, int(favoured[inside].sum()), float(chances[inside].sum()), allowance)

    @property
    def strain(self) -> float:
        return abs(self.emitted - self.expected) / self.allowance


@dataclasses.dataclass(frozen=True)
class DistributionTest:
    """A pass is evidence, not proof: a change too small to leave these bounds goes unseen.

    Attributes:
        tokens: How many were tested.
        impossible: Those to which the target, after its filters, gave no probability.
        favoured: For the band of chances that came nearest to failing, or failed by most.
        drift: The Kolmogorov-Smirnov distance from uniform of the tokens' quantiles under the target's distribution.
        drift_limit: The most that it may be.
    """

    tokens: int
    impossible: int
    favoured: Favoured
    drift: float
    drift_limit: float

    @classmethod
    def run(cls, engine: Engine, requests: Sequence[Request]) -> Self:
        emitted = [
            np.stack(each)[:, np.arange(each.probability.shape[1]) < np.array(request.accept_lengths)[:, None]]
            for request, each in zip(requests, watch(engine, requests, fixed_nodes(engine), _measure), strict=True)
        ]
        probability, mass_before, favoured, chances = np.concatenate(emitted, axis=1).astype(np.float64).clip(0, 1)
        count = len(probability)
        # A random place within each token's own mass makes the quantiles exactly uniform.
        quantiles = np.sort(mass_before + np.random.default_rng(0).random(count) * probability)
        return cls(
            tokens=count,
            impossible=int((probability == 0).sum()),
            favoured=max((Favoured.within(band, favoured, chances) for band in _BANDS), key=lambda each: each.strain),
            drift=float(abs(quantiles - (np.arange(count) + 0.5) / count).max() + 0.5 / count),
            drift_limit=math.sqrt(_LOG_ODDS / (2 * count)),  # Dvoretzky, Kiefer and Wolfowitz's bound.
        )

    @property
    def passed(self) -> bool:
        return not self.impossible and self.favoured.strain <= 1 and self.drift <= self.drift_limit

    def __str__(self) -> str:
        (low, high), emitted, expected, allowance = self.favoured
        impossible = f", {self.impossible} with no probability" if self.impossible else ""
        return (
            f"{self.tokens} tokens{impossible}, drift {self.drift:.3f} (limit {self.drift_limit:.3f}); "
            f"drafts with a chance of {low:.0%} to {high:.0%} came {emitted} times "
            f"(expected {expected:.0f} +/- {allowance:.0f})"
        )


class _Emitted(NamedTuple):
    """Each is [batch, nodes], in the order of the verdict's tokens."""

    probability: Array
    mass_before: Array  # Of the likelier tokens, and of those as likely with lower ids.
    favoured: Array
    chance: Array  # That the target would emit a favoured token here.


def _measure(tree: Tree, choices: Choices, verdict: Verdict) -> _Emitted:
    p, tokens = pick(choices.probs, verdict.path[..., None]), verdict.tokens[..., None]
    ids, index = jnp.arange(p.shape[-1]), jnp.arange(p.shape[1])
    children = (tree.parents[:, None] == verdict.path[..., None]) & (index > 0)
    if tree.probs is None:
        rows = jnp.arange(len(p))[:, None, None]
        favoured = jnp.zeros(p.shape, bool).at[rows, index[:, None], tree.tokens[:, None]].max(children)
    else:  # The set must not depend on which draft was drawn.
        favoured = children.any(axis=-1, keepdims=True) & (pick(tree.probs, children.argmax(axis=-1)[..., None]) > p)
    own, is_favoured = (jnp.take_along_axis(each, tokens, axis=-1, mode="clip") for each in (p, favoured))
    before = (p > own) | ((p == own) & (ids < tokens))
    return _Emitted(own[..., 0], (p * before).sum(axis=-1), is_favoured[..., 0], (p * favoured).sum(axis=-1))
