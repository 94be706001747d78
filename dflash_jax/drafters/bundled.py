"""The drafter that ships with the library."""

from pathlib import Path

from dflash_jax.drafters.base import Drafter
from dflash_jax.drafters.dflash_files import load_drafter
from dflash_jax.drafters.ngram import NGram
from dflash_jax.models import Target
from dflash_jax.models.identity import fingerprint
from pallas_kernels import Implementation

FOLDER = Path(__file__).with_name("smollm2-135m-instruct")
_EMBEDDING_SHAPE, _FINGERPRINT = (49152, 576), "c31074aaf58029d9"


def default_drafter(target: Target, *, implementation: Implementation = None) -> Drafter:
    """The bundled drafter for a model with the fingerprint of the one that it learnt from, or else n-gram."""
    # The shape goes first, because a fingerprint is a program to compile.
    if target.embedding.shape == _EMBEDDING_SHAPE and fingerprint(target) == _FINGERPRINT:
        return load_drafter(FOLDER, target, implementation=implementation)
    return NGram()
