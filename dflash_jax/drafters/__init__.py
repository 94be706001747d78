"""Drafters guess the next tokens. A wrong guess costs time, never text."""

from dflash_jax.drafters.base import Committed, Drafter, History
from dflash_jax.drafters.dflash import DFlash
from dflash_jax.drafters.dflash_files import load_drafter
from dflash_jax.drafters.export import save_drafter
from dflash_jax.drafters.mtp import MTP, load_mtp
from dflash_jax.drafters.ngram import NGram

__all__ = ["MTP", "Committed", "DFlash", "Drafter", "History", "NGram", "load_drafter", "load_mtp", "save_drafter"]
