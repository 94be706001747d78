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

from dflash_jax.training.devices import replicate
from dflash_jax.training.step import TrainState
from dflash_jax.training.team import Team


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
    """Every process has the whole state, so the leader writes it and each reads it, on any count of devices."""

    def __init__(self, folder: Path, team: Team) -> None:
        from orbax.checkpoint import v1 as orbax  # Slow to import, and generating does not need it.

        self._folder, self._team, self._saving = folder.resolve(), team, None
        self._writer: Any = None
        # By default Orbax waits for every process, even one that has failed.
        self._alone = orbax.Context()
        if jax.process_count() > 1:
            options, own = self._alone.multiprocessing, jax.process_index()
            options.primary_host, options.active_processes, options.barrier_sync_key_prefix = own, {own}, str(own)
        if team.leads:
            policy = orbax.training.preservation_policies.LatestN(1)
            with self._naming("opened"):
                self._writer = orbax.training.Checkpointer(
                    self._folder, context=self._alone, preservation_policy=policy, cleanup_tmp_directories=True
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer:
            with self._naming("written"):
                self._writer.close()

    def restore(self, like: TrainState) -> tuple[TrainState, Position] | None:
        from orbax.checkpoint import v1 as orbax

        if (step := self._team.leaders(self._latest)) is None:
            return None
        # By way of the host: Orbax would commit them to a device, and the step would compile again for that.
        wanted = {name: np.empty(leaf.shape, leaf.dtype) for name, leaf in named(like)}
        with self._naming(f"read at step {step}"), self._alone:
            arrays = orbax.load(self._folder / str(step), wanted)
            metadata = orbax.metadata(self._folder / str(step)).custom_metadata
            position = Position(**metadata["position"])
            if _checksum(arrays, position) != metadata["checksum"]:
                raise ValueError("it fails its checksum")
        state = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
        return replicate(state, self._team.mesh), position

    def save(self, state: TrainState, position: Position) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        self.wait()
        if not self._writer or self._latest == position.step:
            return
        arrays = jax.device_get(dict(named(state)))
        metadata = {"position": dataclasses.asdict(position), "checksum": _checksum(arrays, position)}
        with self._naming("written"):
            self._saving = self._writer.save_async(position.step, arrays, force=True, custom_metadata=metadata)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._naming("written"):
                saving.result()

    @property
    def _latest(self) -> int | None:
        return self._writer.latest.step if self._writer and self._writer.latest else None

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
