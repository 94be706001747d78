"""Targets, the layers that they share with drafters, and checkpoint files."""

from dflash_jax.models.deepseek import DeepseekV4
from dflash_jax.models.identity import fingerprint
from dflash_jax.models.llama import Llama, pack_target, quantize_target
from dflash_jax.models.loading import load_target
from dflash_jax.models.shortlist import Shortlist
from dflash_jax.models.target import Pending, Target, is_stateful, mesh_of

__all__ = [
    "DeepseekV4",
    "Llama",
    "Pending",
    "Shortlist",
    "Target",
    "fingerprint",
    "is_stateful",
    "load_target",
    "mesh_of",
    "pack_target",
    "quantize_target",
]
