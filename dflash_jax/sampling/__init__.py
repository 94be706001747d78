"""Choosing tokens and checking drafts against them, as pure functions over a state with one slot a request."""

from dflash_jax.sampling.choices import Choices
from dflash_jax.sampling.guidance import guide
from dflash_jax.sampling.masks import pack_bits
from dflash_jax.sampling.params import SamplingParams
from dflash_jax.sampling.rules import AcceptRule, CoinRule, accept_equal
from dflash_jax.sampling.state import SamplerState, Status
from dflash_jax.sampling.verdict import Verdict, sample, verify

__all__ = [
    "AcceptRule",
    "Choices",
    "CoinRule",
    "SamplerState",
    "SamplingParams",
    "Status",
    "Verdict",
    "accept_equal",
    "guide",
    "pack_bits",
    "sample",
    "verify",
]
