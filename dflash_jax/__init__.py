"""Speculative decoding for JAX on GPUs."""

from dflash_jax.capture import Capture
from dflash_jax.drafters import Drafter
from dflash_jax.engine import Completion, Engine
from dflash_jax.sampling import CoinRule, SamplingParams
from dflash_jax.training import train
from dflash_jax.tree import Tree

__version__ = "0.1.0"
__all__ = ["Capture", "CoinRule", "Completion", "Drafter", "Engine", "SamplingParams", "Tree", "train"]
