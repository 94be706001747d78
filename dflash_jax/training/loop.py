"""Takes steps until the budget is spent, with metrics, evaluations and checkpoints on the way."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Generator
from pathlib import Path

import numpy as np

from dflash_jax.drafters import DFlash
from dflash_jax.drafters.export import FILES
from dflash_jax.training.batches import Batch, Texts
from dflash_jax.training.checkpoints import Checkpoints, Position
from dflash_jax.training.folder import CHECKPOINTS
from dflash_jax.training.metrics import Flight, Metrics, check_states
from dflash_jax.training.programs import Programs
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.step import TrainState
from pallas_kernels.backend import on_gpu

_WARM_UP = 0.04
_EVALUATIONS = 4
# Of a budget in minutes: what is kept for the last evaluation and the files, and the least that training gets.
_CLOSING_SHARE, _LEAST_SHARE = 0.03, 0.25


@dataclasses.dataclass
class Loop:
    programs: Programs
    recipe: Recipe
    texts: Texts
    held_out: Texts
    interrupted: threading.Event

    def run(self, drafter: DFlash, folder: Path, started: float, progress: bool | None) -> tuple[DFlash, Position]:
        """From the folder's checkpoint, or else from `drafter`. `started` is when the budget in minutes began."""
        programs, team = self.programs, self.programs.team
        first = programs.lesson(next(self._batches(0))[0])
        state = programs.create(drafter, first)
        check_states(first)
        with Checkpoints(folder / CHECKPOINTS, team) as checkpoints:
            if restored := checkpoints.restore(state):
                state, position = restored
                if self._share(position) < 1 and any((folder / name).exists() for name in FILES):
                    raise FileExistsError(f"{folder} holds a drafter that its unfinished run would replace; move it")
            else:
                old_tau = programs.tau(drafter, self.held_out) if programs.fine_tuning else None
                position = Position(seconds_before=team.leaders(time.monotonic() - started), old_tau=old_tau)
            log = folder / "metrics.jsonl" if team.leads else None
            with contextlib.closing(Metrics(log, position, progress)) as metrics:
                return self._train(state, position, checkpoints, metrics).drafter(), position

    def _train(self, state: TrainState, position: Position, checkpoints: Checkpoints, metrics: Metrics) -> TrainState:
        programs, team = self.programs, self.programs.team
        peak = self.recipe.peak_rate(programs.target, fine_tuning=programs.fine_tuning)
        origin, saved, stopping = time.monotonic() - position.seconds, position.seconds, False
        with contextlib.closing(self._batches(position.read)) as batches:
            while not stopping and (before := self._share(position)) < 1:
                (batch, position.read), middle = next(batches), before + 0.5 / (self.recipe.steps or math.inf)
                rate, lesson = peak * min(middle / _WARM_UP, (1 - middle) / (1 - _WARM_UP)), programs.lesson(batch)
                state, results = programs.step(state, programs.target, lesson, np.float32(rate))
                if not on_gpu():  # A step takes seconds there, so those dispatched ahead would overrun the budget.
                    results.block_until_ready()
                position.step, position.seconds = position.step + 1, team.leaders(time.monotonic() - origin)
                row = {"step": position.step, "seconds": round(position.seconds, 3), "learning_rate": rate}
                metrics.add(Flight(row, results, lesson), share := self._share(position))
                if share < 1 and int(share * _EVALUATIONS) > int(before * _EVALUATIONS):
                    metrics.settle()
                    metrics.write({"step": position.step, "tau": programs.tau(state.drafter(), self.held_out)})
                due = share >= 1 or position.seconds - saved >= self.recipe.checkpoint_seconds
                stops, dues = zip(*team.meet((self.interrupted.is_set(), due)), strict=True)
                if (stopping := any(stops)) or any(dues):
                    position.metrics_bytes = metrics.settle()
                    position.seconds = saved = team.leaders(time.monotonic() - origin)  # With no step in flight.
                    checkpoints.save(state, position)
            checkpoints.wait()
        team.meet()  # No process says that it is saved before it is.
        if stopping:
            raise KeyboardInterrupt(f"stopped at step {position.step}, which is saved; run it again to resume")
        return state

    def _share(self, position: Position) -> float:
        """Of the budget that is spent."""
        if (seconds := self.recipe.seconds) is None:
            return position.step / (self.recipe.steps or 1)
        return position.seconds / max(seconds * (1 - _CLOSING_SHARE) - position.seconds_before, seconds * _LEAST_SHARE)

    def _batches(self, read: int) -> Generator[tuple[Batch, int]]:
        return self.texts.shuffled(self.programs.sizes.anchors, self.recipe.seed, read, mesh=self.programs.team.mesh)
