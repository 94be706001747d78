"""Takes steps until the budget is spent, with metrics, evaluations and checkpoints on the way."""

import collections
import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dflash_jax.drafters import DFlash
from dflash_jax.training.batches import Batch, Texts
from dflash_jax.training.checkpoints import Checkpoints, Position
from dflash_jax.training.folder import CHECKPOINTS
from dflash_jax.training.lessons import Lesson
from dflash_jax.training.programs import Programs
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.step import TrainState

_WARM_UP = 0.04
_EVALUATIONS = 4
# Of a budget in minutes: what is kept for the last evaluation and the files, and the least that training gets.
_CLOSING_SHARE, _LEAST_SHARE = 0.03, 0.25
# The host reads a step's loss this many steps late, so that the device never waits for it.
_LAG = 3


class _Flight(NamedTuple):
    row: dict[str, Any]
    results: Array
    lesson: Lesson


@dataclasses.dataclass
class Loop:
    programs: Programs
    recipe: Recipe
    texts: Texts
    held_out: Texts

    def run(self, drafter: DFlash, folder: Path, started: float, progress: bool | None) -> tuple[DFlash, Position]:
        """From the folder's checkpoint, or else from `drafter`. `started` is when the budget in minutes began."""
        programs = self.programs
        programs.wait()
        first = programs.lesson(next(self._batches(0))[0])
        _check_states(first)
        state = programs.create(drafter, first)
        with Checkpoints(folder / CHECKPOINTS) as checkpoints:
            if restored := checkpoints.restore(state):
                state, position = restored
            else:
                old_tau = programs.tau(drafter, self.held_out) if programs.fine_tuning else None
                position = Position(seconds_before=time.monotonic() - started, old_tau=old_tau)
            with contextlib.closing(_Metrics(folder / "metrics.jsonl", position, progress)) as metrics:
                return self._train(state, position, checkpoints, metrics).drafter(), position

    def _train(
        self, state: TrainState, position: Position, checkpoints: Checkpoints, metrics: "_Metrics"
    ) -> TrainState:
        programs = self.programs
        peak = self.recipe.peak_rate(programs.target, fine_tuning=programs.fine_tuning)
        origin, saved = time.monotonic() - position.seconds, position.seconds
        with contextlib.closing(self._batches(position.read)) as batches:
            while (before := self._share(position)) < 1:
                (batch, position.read), middle = next(batches), before + 0.5 / (self.recipe.steps or math.inf)
                rate, lesson = peak * min(middle / _WARM_UP, (1 - middle) / (1 - _WARM_UP)), programs.lesson(batch)
                state, results = programs.step(state, programs.target, lesson, np.float32(rate))
                position.step, position.seconds = position.step + 1, time.monotonic() - origin
                row = {"step": position.step, "seconds": round(position.seconds, 3), "learning_rate": rate}
                metrics.add(_Flight(row, results, lesson), share := self._share(position))
                if share < 1 and int(share * _EVALUATIONS) > int(before * _EVALUATIONS):
                    metrics.settle()
                    metrics.write({"step": position.step, "tau": programs.tau(state.drafter(), self.held_out)})
                if share >= 1 or position.seconds - saved >= self.recipe.checkpoint_seconds:
                    position.metrics_bytes, saved = metrics.settle(), position.seconds
                    checkpoints.save(state, position)
        checkpoints.wait()
        return state

    def _share(self, position: Position) -> float:
        """Of the budget that is spent."""
        if (seconds := self.recipe.seconds) is None:
            return position.step / (self.recipe.steps or 1)
        return position.seconds / max(seconds * (1 - _CLOSING_SHARE) - position.seconds_before, seconds * _LEAST_SHARE)

    def _batches(self, read: int) -> Generator[tuple[Batch, int]]:
        return self.texts.shuffled(self.programs.sizes.anchors, self.recipe.seed, read)


class _Metrics:
    """The file and the bar. It raises for a step that went wrong, so none that is settled has."""

    def __init__(self, path: Path, position: Position, progress: bool | None) -> None:
        from tqdm.auto import tqdm

        self._file = path.open("ab")
        # Steps since the checkpoint will be taken again.
        self._file.truncate(min(position.metrics_bytes, self._file.tell()))
        self._flights: collections.deque[_Flight] = collections.deque()
        layout, hidden = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}", progress is False
        self._bar = tqdm(total=1, bar_format=layout, leave=False, disable=None if progress is None else hidden)
        self._shown: dict[str, Any] = {}

    def add(self, flight: _Flight, share: float) -> None:
        flight.results.copy_to_host_async()
        self._flights.append(flight)
        self._read(_LAG)
        self._bar.update(min(share, 1) - self._bar.n)

    def settle(self) -> int:
        """Reads every step so far. Returns the size of the file."""
        self._read(0)
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self._shown |= {name: row[name] for name in ("step", "loss", "tau") if name in row}
        self._bar.set_postfix(self._shown, refresh=False)

    def close(self) -> None:
        self._bar.close()
        self._file.close()

    def _read(self, left: int) -> None:
        while len(self._flights) > left:
            row, results, lesson = self._flights.popleft()
            loss, norm = np.asarray(results).tolist()
            if not math.isfinite(loss + norm):
                _check_states(lesson)
                name = "gradient" if math.isfinite(loss) else "loss"
                raise FloatingPointError(f"the {name} at step {row['step']} is NaN or infinite; lower learning_rate")
            self.write(row | {"loss": loss, "gradient_norm": norm})


def _check_states(lesson: Lesson) -> None:
    if not all(jnp.isfinite(states).all() for states in jax.tree.leaves((lesson.taps, lesson.final))):
        raise FloatingPointError("the target's states for a training text are NaN or infinite")
