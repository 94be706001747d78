"""From the `drafter=` option to a drafter."""

import os
from collections.abc import Callable

from dflash_jax.drafters import bundled
from dflash_jax.drafters.base import Drafter
from dflash_jax.drafters.dflash_files import load_drafter
from dflash_jax.drafters.mtp import load_mtp
from dflash_jax.drafters.ngram import NGram
from dflash_jax.models import Target
from dflash_jax.models.checkpoint import Checkpoint, Source
from pallas_kernels import Implementation


def choose_drafter(
    option: Source | Drafter | None,
    target: Target,
    checkpoint: Checkpoint | None,
    fingerprint: Callable[[], str],
    implementation: Implementation,
) -> Drafter | None:
    """`target` came from `checkpoint`. Its `fingerprint` is a program to compile, so that is asked for last."""
    if option == "auto":
        suits = target.embedding.shape == bundled.EMBEDDING_SHAPE and fingerprint() == bundled.FINGERPRINT
        option = bundled.FOLDER if suits else "ngram"
    if option == "ngram":
        return NGram()
    if option == "mtp":
        if checkpoint is None:
            raise ValueError("drafter='mtp' needs an engine from from_pretrained; pass load_mtp(model, target) instead")
        return load_mtp(checkpoint, target)
    if isinstance(option, str | os.PathLike):
        return load_drafter(option, target, implementation=implementation)
    return option
