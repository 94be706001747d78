"""Targets, the layers that they share with drafters, and checkpoint files."""

from dflash_jax.models.identity import fingerprint
from dflash_jax.models.llama import Llama, pack_target, quantize_target
from dflash_jax.models.llama_files import load_target
from dflash_jax.models.shortlist import Shortlist
from dflash_jax.models.target import Pending, Target

__all__ = ["Llama", "Pending", "Shortlist", "Target", "fingerprint", "load_target", "pack_target", "quantize_target"]
