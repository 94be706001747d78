"""What a call captures, and where."""

import dataclasses
import os
from collections.abc import Sequence

from dflash_jax import checks
from dflash_jax.models.checkpoint import Source


@dataclasses.dataclass(frozen=True)
class Capture:
    """For `capture=`, where a folder alone takes these defaults.

    Attributes:
        folder: It is made if need be, and may hold earlier captures of the same kind.
        taps: The target layers whose outputs are kept. By default the drafter's, or else five spread evenly.
        final_state: Whether to keep the last layer's output too, which the KL and total-variation losses need.
        max_tokens: The most that are kept of a request, from the start of its prompt.
        max_gib: The most that the folder's shards may take. A request that would pass it is not kept.
    """

    folder: Source
    taps: Sequence[int] | None = None
    final_state: bool = False
    max_tokens: int = 4096
    max_gib: float = 32.0

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike) or not os.fspath(self.folder):
            raise ValueError(f"capture must be a folder or a Capture, not {self.folder!r}")
        checks.flag("final_state", self.final_state)
        checks.integer("max_tokens", self.max_tokens, 2)
        checks.number("max_gib", self.max_gib, 0)
