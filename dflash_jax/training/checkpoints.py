"""Saves and restores a run with Orbax. A checkpoint is whole or absent, and the last whole one is kept."""

import contextlib
import dataclasses
import textwrap
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from dflash_jax.training.step import TrainState


@dataclasses.dataclass
class Position:
    """How far a run has come. With the seed, `read` fixes the data order and the anchors."""

    step: int = 0
    read: int = 0  # Texts.
    seconds: float = 0.0  # Of training.
    seconds_before: float = 0.0  # The first step.
    metrics_bytes: int = 0
    old_tau: float | None = None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        from orbax.checkpoint import v1 as orbax  # Slow to import, and generating does not need it.

        self._folder, self._saving = folder.resolve(), None
        policy = orbax.training.preservation_policies.LatestN(1)
        with self._naming("opened"):
            self._orbax = orbax.training.Checkpointer(
                self._folder, preservation_policy=policy, cleanup_tmp_directories=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._naming("written"):
            self._orbax.close()

    def restore(self, like: TrainState) -> tuple[TrainState, Position] | None:
        if (latest := self._orbax.latest) is None:
            return None
        # By way of the host: Orbax would commit them to a device, and the step would compile again for that.
        wanted = {name: np.empty(leaf.shape, leaf.dtype) for name, leaf in named(like)}
        with self._naming(f"read at step {latest.step}"):
            arrays = self._orbax.load(latest.step, wanted)
            metadata = self._orbax.metadata(latest.step).custom_metadata
            position = Position(**metadata["position"])
            if _checksum(arrays, position) != metadata["checksum"]:
                raise ValueError("it fails its checksum")
        return jax.tree.unflatten(jax.tree.structure(like), jax.device_put([arrays[name] for name in wanted])), position

    def save(self, state: TrainState, position: Position) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        self.wait()
        if (latest := self._orbax.latest) and latest.step == position.step:
            return
        arrays = jax.device_get(dict(named(state)))
        metadata = {"position": dataclasses.asdict(position), "checksum": _checksum(arrays, position)}
        with self._naming("written"):
            self._saving = self._orbax.save_async(position.step, arrays, force=True, custom_metadata=metadata)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._naming("written"):
                saving.result()

    @contextlib.contextmanager
    def _naming(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            cause = textwrap.shorten(str(error), 300)
            raise OSError(f"the checkpoint in {self._folder} could not be {action}: {cause}") from error


def named(state: TrainState) -> list[tuple[str, Any]]:
    """Each array by its name in a checkpoint."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator="-"), leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    ]


def _checksum(arrays: Mapping[str, np.ndarray], position: Position) -> int:
    """Orbax has none for an array's values."""
    total = zlib.crc32(f"{position.step} {position.read}".encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, total)
    return total
