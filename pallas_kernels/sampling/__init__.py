"""From logits to tokens: masks, penalties, filters and the draw, with no sort."""

from pallas_kernels.sampling.cut import Filters
from pallas_kernels.sampling.draw import Draw, best_token, draw_tokens, kept_scores
from pallas_kernels.sampling.noise import Noise
from pallas_kernels.sampling.scores import Edits, Penalties, Scoring, has_bit

__all__ = [
    "Draw",
    "Edits",
    "Filters",
    "Noise",
    "Penalties",
    "Scoring",
    "best_token",
    "draw_tokens",
    "has_bit",
    "kept_scores",
]
