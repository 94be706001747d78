"""How far the target's scores at one position are from drawing a given token, in logits."""

import numpy as np
from jaxtyping import Float

from dflash_jax.sampling import SamplingParams

type Row = Float[np.ndarray, " vocab"]


def shortfalls(scores: Row, noise: Row, params: SamplingParams, tokens: list[int]) -> list[float]:
    """Each is 0 for the token that is drawn, and infinite for one that a mask bans.

    Any other must get inside the filters' cut, and each token ahead of it must fall behind it or outside that cut.
    """
    scores = scores.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        noisy = scores if params.greedy else scores + params.temperature * noise
        inside = np.full_like(scores, np.inf) if params.greedy else _inside_cut(scores, params)
        allowed = np.isfinite(scores)

        def shortfall(token: int) -> float:
            ahead = np.minimum(noisy - noisy[token], inside)[allowed].max()
            return max(0.0, float(ahead), float(-inside[token]))

        return [shortfall(token) if allowed[token] else np.inf for token in tokens]


def _inside_cut(scores: Row, params: SamplingParams) -> Row:
    """How far each score must fall for a filter to drop it. For one that is dropped, minus how far it must rise."""
    ranked = np.append(-np.sort(-scores), -np.inf)

    def among_best(count: int) -> Row:
        last_in, first_out = ranked[min(count, len(scores)) - 1 :][:2]
        return scores - np.where(scores >= last_in, first_out, last_in)

    top_k = params.top_k if params.top_k and params.top_k > 0 else len(scores)
    inside = np.minimum(among_best(top_k), scores - ranked[0] - params.temperature * np.log(params.min_p))
    if params.top_p == 1:
        return inside

    masses = np.exp((ranked - ranked[0]) / params.temperature) * (ranked >= ranked[min(top_k, len(scores)) - 1])
    before = np.cumsum([0, *masses])
    above = before[np.searchsorted(-ranked, -scores)] / before[-1]
    # A token crosses top-p's cut by swapping with one on the other side, or as the odds of those above it change.
    by_rank = among_best(int((above < params.top_p).sum()))
    by_mass = params.temperature * np.log(params.top_p * (1 - above) / ((1 - params.top_p) * above))
    nucleus = np.where(abs(by_mass) < abs(by_rank), by_mass, by_rank)
    return np.minimum(inside, np.maximum(nucleus, among_best(params.min_keep)))
