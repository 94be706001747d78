"""Reads each step's results into the metrics file and the progress bar."""

import collections
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dflash_jax.progress import progress_bar
from dflash_jax.training.checkpoints import Position
from dflash_jax.training.lessons import Lesson

# The host reads a step's loss this many steps late, so that the device never waits for it.
_LAG = 3


class Flight(NamedTuple):
    row: dict[str, Any]
    results: Array
    lesson: Lesson


class Metrics:
    """It raises for a step that went wrong, so none that is settled has. With no `path`, that is all that it does."""

    def __init__(self, path: Path | None, position: Position, progress: bool | None) -> None:
        self._file = path.open("ab", buffering=0) if path else None
        if self._file:  # Steps since the checkpoint will be taken again.
            self._file.truncate(min(position.metrics_bytes, self._file.tell()))
        self._flights: collections.deque[Flight] = collections.deque()
        layout = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = progress_bar(progress, total=1, bar_format=layout, leave=False)
        self._shown: dict[str, Any] = {}

    def add(self, flight: Flight, share: float) -> None:
        flight.results.copy_to_host_async()
        self._flights.append(flight)
        self._read(_LAG)
        self._bar.update(min(share, 1) - self._bar.n)

    def settle(self) -> int:
        """Reads every step so far. Returns the size of the file."""
        self._read(0)
        if not self._file:
            return 0
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def write(self, row: dict[str, Any]) -> None:
        if not self._file:
            return
        try:
            self._file.write(json.dumps(row).encode() + b"\n")
        except OSError as error:
            raise OSError(f"{self._file.name} could not be written: {error}") from None
        self._shown |= {name: row[name] for name in ("step", "loss", "tau") if name in row}
        self._bar.set_postfix(self._shown, refresh=False)

    def close(self) -> None:
        jax.block_until_ready([flight.results for flight in self._flights])  # Exiting under a step would abort.
        self._bar.close()
        if self._file:
            self._file.close()

    def _read(self, left: int) -> None:
        while len(self._flights) > left:
            row, results, lesson = self._flights.popleft()
            loss, norm = np.asarray(results).tolist()
            if not math.isfinite(loss + norm):
                check_states(lesson)
                name = "gradient" if math.isfinite(loss) else "loss"
                advice = "try a lower learning_rate, in another folder"
                raise FloatingPointError(f"the {name} at step {row['step']} is NaN or infinite; {advice}")
            self.write(row | {"loss": loss, "gradient_norm": norm})


def check_states(lesson: Lesson) -> None:
    """Only this process's, for the others may not come to check theirs."""
    parts = [shard.data for each in jax.tree.leaves((lesson.taps, lesson.final)) for shard in each.addressable_shards]
    if not all(jnp.isfinite(states).all() for states in parts):
        raise FloatingPointError("the target's states for a training text are NaN or infinite")
