"""A run's jitted functions, which can compile while the target is still answering."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dflash_jax.drafters import DFlash
from dflash_jax.models import Llama
from dflash_jax.training.batches import Batch, Texts
from dflash_jax.training.evaluation import accept_lengths, tokens_a_round
from dflash_jax.training.lessons import Lesson, prepare
from dflash_jax.training.losses import Objective
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.step import TrainState, train_step

_TOKENS_FOR_A_TEXT = 128


class Programs:
    """It starts compiling at once, for texts that hold the states of `stored` layers."""

    def __init__(
        self, target: Llama, drafter: DFlash, recipe: Recipe, objective: Objective, stored: int, *, fine_tuning: bool
    ) -> None:
        self.target, self.sizes, self.fine_tuning = target, recipe.sizes(target), fine_tuning
        self._replayed_together = max(self.sizes.tokens // _TOKENS_FOR_A_TEXT, 1)
        needs: dict[str, Any] = {"final_state": objective.soft, "greedy_labels": objective.greedy_labels}
        options: dict[str, Any] = {"optimizer": recipe.optimizer, "weight_decay": recipe.weight_decay}
        self._prepare = jax.jit(functools.partial(prepare, taps=drafter.taps, **needs))
        self.create = jax.jit(functools.partial(TrainState.create, fine_tuning=fine_tuning, **options))
        self.step = jax.jit(functools.partial(train_step, objective=objective), donate_argnums=0)
        background = ThreadPoolExecutor(1, "compile")
        self._compiled = background.submit(self._compile, drafter, stored)
        background.shutdown(wait=False)

    def wait(self) -> None:
        """For the compiler. Whatever failed there will fail again when it is called."""
        self._compiled.exception()  # After Ctrl-C in a join instead, Python would exit under the compiler, and crash.

    def lesson(self, batch: Batch) -> Lesson:
        return _with_anchors(self._prepare(self.target, _without_anchors(batch)), batch)

    def tau(self, drafter: DFlash, texts: Texts) -> float:
        return tokens_a_round(drafter, self.target, map(self.lesson, texts.in_order(self._replayed_together)))

    def _compile(self, drafter: DFlash, stored: int) -> None:
        """Into JAX's own cache, where calls will find them."""
        target, (rows, anchors, _) = self.target, self.sizes
        batch, replayed = (
            Batch.shapes(rows, blocks, stored, target.embedding.shape[1])
            for blocks in (anchors, self._replayed_together)
        )
        with ThreadPoolExecutor(thread_name_prefix="compile") as pool:

            def start(function: Any, *inputs: Any) -> Any:
                """Returns the shapes of its result."""
                pool.submit(function.lower(*inputs).compile)
                return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), function.eval_shape(*inputs))

            lesson = _with_anchors(start(self._prepare, target, _without_anchors(batch)), batch)
            state = start(self.create, drafter, lesson)
            start(self.step, state, target, lesson, np.float32(0))
            start(accept_lengths, start(TrainState.drafter, state), target, _with_anchors(lesson, replayed))


def _without_anchors(batch: Batch) -> Batch:
    """The target's pass is slow to compile, and this way one serves any count of them."""
    return batch.replace(anchors=None, remaining=None)


def _with_anchors(lesson: Lesson, batch: Batch) -> Lesson:
    return lesson.replace(batch=lesson.batch.replace(anchors=batch.anchors, remaining=batch.remaining))
