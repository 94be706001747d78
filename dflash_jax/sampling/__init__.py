"""Choosing tokens and checking drafts against them."""

from dflash_jax.sampling.draw import best_token, draw, gumbel_noise
from dflash_jax.sampling.params import SamplingParams
from dflash_jax.sampling.settings import Settings
from dflash_jax.sampling.verdict import AcceptRule, Status, Verdict, accept_equal, judge

__all__ = [
    "AcceptRule",
    "SamplingParams",
    "Settings",
    "Status",
    "Verdict",
    "accept_equal",
    "best_token",
    "draw",
    "gumbel_noise",
    "judge",
]
