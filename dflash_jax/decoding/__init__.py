"""Speculative decoding as pure functions over an explicit state."""

from dflash_jax.decoding.round import TappedVerdict, prefill, propose, run, step, steps, verify
from dflash_jax.decoding.state import Caches, DecodeState

__all__ = ["Caches", "DecodeState", "TappedVerdict", "prefill", "propose", "run", "step", "steps", "verify"]
