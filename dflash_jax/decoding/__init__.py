"""Speculative decoding as pure functions over an explicit state."""

from dflash_jax.decoding.round import prefill, propose, run, step, verify
from dflash_jax.decoding.state import DecodeState, empty_caches

__all__ = ["DecodeState", "empty_caches", "prefill", "propose", "run", "step", "verify"]
