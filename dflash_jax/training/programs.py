"""A run's jitted functions, which can compile while the target is still answering."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.config import persistent_cache_min_compile_time_secs  # Unlike the public setting, it is one thread's.
from jax.sharding import Mesh

from dflash_jax.drafters import DFlash
from dflash_jax.models import Llama
from dflash_jax.sharding import along, device_count
from dflash_jax.training.batches import Batch, Texts
from dflash_jax.training.evaluation import accept_lengths, tokens_a_round
from dflash_jax.training.lessons import Lesson, prepare
from dflash_jax.training.losses import Objective
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.step import TrainState, train_step
from dflash_jax.training.team import Team

_TOKENS_FOR_A_TEXT = 128


class Programs:
    """It starts compiling at once, for texts that hold the states of `stored` layers. A later run can reuse them."""

    def __init__(
        self,
        target: Llama,
        drafter: DFlash,
        recipe: Recipe,
        objective: Objective,
        stored: tuple[int, ...],
        team: Team,
        *,
        fine_tuning: bool,
    ) -> None:
        self.target, self.sizes, self.team, self.fine_tuning = target, recipe.sizes(target), team, fine_tuning
        count = device_count(team.mesh)
        self._replayed_together = max(self.sizes.tokens // _TOKENS_FOR_A_TEXT // count, 1) * count
        needs: dict[str, Any] = {"final_state": objective.soft, "greedy_labels": objective.greedy_labels}
        options: dict[str, Any] = {"optimizer": recipe.optimizer, "weight_decay": recipe.weight_decay}
        self._prepare = partial(prepare, taps=drafter.taps, **needs)
        self.create = partial(TrainState.create, fine_tuning=fine_tuning, **options)
        self.step = partial(jax.jit(train_step, static_argnames="objective", donate_argnums=0), objective=objective)
        background = ThreadPoolExecutor(1, "compile")
        self._compiled = background.submit(self._compile, drafter, stored)
        background.shutdown(wait=False)

    def wait(self) -> None:
        """For the compiler. Whatever failed there will fail again when it is called."""
        self._compiled.exception()  # After Ctrl-C in a join instead, Python would exit under the compiler, and crash.

    def lesson(self, batch: Batch) -> Lesson:
        """It meets the team, for itself and for a program that is started straight after it."""
        self.team.meet()
        return _with_anchors(self._prepare(self.target, _without_anchors(batch)), batch)

    def tau(self, drafter: DFlash, texts: Texts) -> float:
        batches = texts.in_order(self._replayed_together, mesh=self.team.mesh)
        return tokens_a_round(drafter, self.target, map(self.lesson, batches))

    def _compile(self, drafter: DFlash, stored: tuple[int, ...]) -> None:
        """Into JAX's own cache, where calls will find them."""
        target, mesh, (rows, anchors, _) = self.target, self.team.mesh, self.sizes
        batch, replayed = (
            _shapes(Batch.shapes(rows, blocks, stored, target.embedding.shape[1], mesh), mesh, 0)
            for blocks in (anchors, self._replayed_together)
        )
        with ThreadPoolExecutor(thread_name_prefix="compile") as pool:

            def start(function: Any, *inputs: Any, axis: int | None = None) -> Any:
                """Returns the shapes of its result, which is divided along `axis`."""
                traced = function.func.trace(*inputs, **function.keywords)
                pool.submit(self._finish, traced.lower())
                return _shapes(traced.out_info, mesh, axis)

            lesson = _with_anchors(start(self._prepare, target, _without_anchors(batch), axis=0), batch)
            state = start(self.create, drafter, lesson)
            start(self.step, state, target, lesson, np.float32(0))
            trained = start(partial(TrainState.drafter), state)
            start(partial(accept_lengths), trained, target, _with_anchors(lesson, replayed))

    def _finish(self, lowered: jax.stages.Lowered) -> None:
        """A team's programs stay off the disk: a process that loads one deadlocks with another that compiles it."""
        with persistent_cache_min_compile_time_secs(math.inf) if self.team.size > 1 else contextlib.nullcontext():
            lowered.compile()


def _shapes(tree: Any, mesh: Mesh | None, axis: int | None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=along(mesh, axis)), tree)


def _without_anchors(batch: Batch) -> Batch:
    """The target's pass is slow to compile, and this way one serves any count of them."""
    return batch.replace(anchors=None, remaining=None)


def _with_anchors(lesson: Lesson, batch: Batch) -> Lesson:
    return lesson.replace(batch=lesson.batch.replace(anchors=batch.anchors, remaining=batch.remaining))
