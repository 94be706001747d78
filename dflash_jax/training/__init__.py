"""Trains a DFlash, DFlash2 or DSpark drafter: in one call, or from pure functions in a loop of your own."""

from dflash_jax.training.batches import Batch, Texts
from dflash_jax.training.devices import replicate
from dflash_jax.training.evaluation import accept_lengths
from dflash_jax.training.lessons import Lesson, prepare
from dflash_jax.training.losses import Objective, loss
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.run import Report, train
from dflash_jax.training.start import starting_drafter
from dflash_jax.training.step import TrainState, train_step

__all__ = [
    "Batch",
    "Lesson",
    "Objective",
    "Recipe",
    "Report",
    "Texts",
    "TrainState",
    "accept_lengths",
    "loss",
    "prepare",
    "replicate",
    "starting_drafter",
    "train",
    "train_step",
]
