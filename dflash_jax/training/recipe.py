"""The settings of a training run, and their defaults for a given model and device."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

from dflash_jax import checks
from dflash_jax.drafters import DFlash
from dflash_jax.models import Target
from dflash_jax.training.losses import Objective
from pallas_kernels.backend import on_gpu

_MINUTES = 5.0
_SMALL_HIDDEN_SIZE = 1024
_LEAST = {"steps": 1, "layers": 1, "block_size": 2, "mlp_size": 1, "rank": 1, "mask_token_id": 0, "answers": 1}
_LEAST |= {"max_new_tokens": 2, "held_out": 1, "tokens": 2, "anchors": 1, "seed": 0}
_POSITIVE = "minutes", "gamma", "learning_rate"
_NOT_NEGATIVE = "temperature", "cross_entropy", "kl", "total_variation", "weight_decay", "checkpoint_seconds"


class Sizes(NamedTuple):
    tokens: int
    anchors: int
    held_out: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. None takes a default that suits the model, the device and any drafter to start from.

    Attributes:
        steps: A budget in optimiser steps. On a CPU such a run repeats exactly.
        minutes: A budget for the whole run, answering and compiling included. Default: 5, unless steps is given.
        family: Default: dflash. A DFlash drafter to start from can become either of the others.
        layers: The drafter's. Default: 5.
        block_size: Slots in a block. Default: 16.
        taps: The target layers that the drafter reads. Default: the captures', or else five spread evenly.
        mlp_size: Default: the target's.
        rank: Of DFlash2's selector or DSpark's Markov head. Default: 256.
        mask_token_id: Default: the tokenizer's mask token, a spare row of the embedding, or another special token.
        layout: Of the drafter's config.json.
        answers: How many the target writes. Default: as the budget allows.
        temperature: Of those answers. Held-out ones are greedy.
        max_new_tokens: The most in an answer.
        openers: Starts of user messages, from which the target writes prompts. With prompts too, half are its own.
        held_out: The most prompts that are set aside to measure acceptance. Default: 128, or 8 on a CPU.
        tokens: Of text in a step. A longer text is cut. Default: 8192, 4096 for a large model, or 1024 on a CPU.
        anchors: Blocks in a step. Default: an eighth of tokens, or a sixteenth on a CPU.
        labels: What a slot learns: the text's token, or the target's best one while the text is greedy.
        cross_entropy: The weight of that loss. If no weight is given, the family's recipe sets all three.
        kl: The weight of the KL divergence from the target's distribution.
        total_variation: The weight of the total-variation distance from it.
        gamma: Each draft weighs exp(-1 / gamma) of the one before. Default: 4 to 7, by block size.
        optimizer: Muon leaves gains and token tables to AdamW.
        learning_rate: The peak, on AdamW's scale. Default: 2e-3, 1e-3 for a large model, and a tenth to fine-tune.
        weight_decay: Of the matrices.
        seed: Of the weights, the answers, the data order and the anchors.
        checkpoint_seconds: The time between checkpoints.
    """

    steps: int | None = None
    minutes: float | None = None

    family: Literal["dflash", "dflash2", "dspark"] | None = None
    layers: int | None = None
    block_size: int | None = None
    taps: tuple[int, ...] | None = None
    mlp_size: int | None = None
    rank: int | None = None
    mask_token_id: int | None = None
    layout: Literal["z-lab", "speculators"] = "z-lab"

    answers: int | None = None
    temperature: float = 0.7
    max_new_tokens: int = 256
    openers: tuple[str, ...] = ()
    held_out: int | None = None

    tokens: int | None = None
    anchors: int | None = None
    labels: Literal["text", "greedy"] = "text"
    cross_entropy: float | None = None
    kl: float | None = None
    total_variation: float | None = None
    gamma: float | None = None
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float | None = None
    weight_decay: float = 0.1
    seed: int = 0
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Recipe):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field, value))
        if self.steps and self.minutes:
            raise ValueError("give a budget in steps or in minutes, not both")
        if any(weight is not None for weight in self._loss_weights) and not any(self._loss_weights):
            raise ValueError("one of cross_entropy, kl and total_variation must be above 0")

    @property
    def seconds(self) -> float | None:
        return None if self.steps else 60 * (self.minutes or _MINUTES)

    def sizes(self, target: Target) -> Sizes:
        tokens = self.tokens or (1024 if not on_gpu() else 8192 if _is_small(target) else 4096)
        anchors = self.anchors or max(tokens // (8 if on_gpu() else 16), 1)
        if anchors > tokens:
            raise ValueError(f"anchors={anchors} exceeds the step's tokens={tokens}")
        return Sizes(tokens, anchors, self.held_out or (128 if on_gpu() else 8))

    def peak_rate(self, target: Target, *, fine_tuning: bool) -> float:
        return self.learning_rate or (2e-3 if _is_small(target) else 1e-3) / (10 if fine_tuning else 1)

    def objective(self, drafter: DFlash, *, has_final_state: bool = True) -> Objective:
        """The defaults are each family's published ones, as far as the data allows."""
        config, weights = drafter.config, self._loss_weights
        if not any(weights):
            weights = (0.1, 0, 1.8) if config.family == "dspark" and has_final_state else (1, 0, 0)
        cross_entropy, kl, total_variation = (weight or 0 for weight in weights)
        gamma = self.gamma or (7 if config.block_size > 12 else 5 if config.block_size > 8 else 4)
        objective = Objective(cross_entropy, kl, total_variation, gamma, self.labels == "greedy")
        if objective.needs_final_state and not has_final_state:
            raise ValueError("kl, total_variation and greedy labels need captures made with final_state")
        return objective

    @property
    def _loss_weights(self) -> tuple[float | None, ...]:
        return self.cross_entropy, self.kl, self.total_variation


def _is_small(target: Target) -> bool:
    return target.embedding.shape[1] <= _SMALL_HIDDEN_SIZE


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    name = field.name
    if name in _LEAST:
        return checks.integer(name, value, _LEAST[name], 2**31 - 1)
    if name in _POSITIVE + _NOT_NEGATIVE:
        return checks.number(name, value, 1e-9 if name in _POSITIVE else 0, 1_000_000)
    if name == "taps":
        return checks.taps(name, value, 1000)
    if name == "openers":
        if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
            raise ValueError(f"openers must be a list of texts, not {value!r}")
        return tuple(value)
    choices = get_args(get_args(field.type)[0] if field.default is None else field.type)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value
