"""Online-compressed state that is never rolled back: extend it, or speculate on a draft and commit what is accepted."""

from dflash_jax.compression.compressor import commit, extend, speculate
from dflash_jax.compression.state import CompressedState, Entries, Speculation

__all__ = ["CompressedState", "Entries", "Speculation", "commit", "extend", "speculate"]
