"""The state of a drafter in training, and one step of its optimiser."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float32

from dflash_jax.drafters import DFlash
from dflash_jax.models import Llama
from dflash_jax.models.decoder import Projection
from dflash_jax.sharding import across
from dflash_jax.training.devices import gathered, summed
from dflash_jax.training.lessons import Lesson
from dflash_jax.training.losses import Objective, own_loss

_PARTS = "fc", "context_gain", "transitions", "confidence"
_MOST_GRADIENT_NORM = 1.0
# With this, Muon's steps are the size of AdamW's, and the two can share a learning rate.
_MUON_RMS = 0.2
_FC_RMS = 0.02


class TrainState(struct.PyTreeNode):
    # In float32. The layers are stacked, so that Muon takes all of one kind in a product.
    weights: dict[str, Any]
    # The target's channels differ in size by thousands, so `fc` is trained as if each were divided by this.
    tap_scales: Float32[Array, " taps_times_hidden"]
    frozen: DFlash  # The rest of the drafter.
    moments: Any
    optimizer: Literal["muon", "adamw"] = struct.field(pytree_node=False)
    weight_decay: float = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)

    @staticmethod
    @jax.jit(static_argnames=("fine_tuning", "optimizer", "weight_decay"))
    def create(
        drafter: DFlash,
        lesson: Lesson,
        *,
        fine_tuning: bool,
        optimizer: Literal["muon", "adamw"] = "muon",
        weight_decay: float = 0.1,
    ) -> "TrainState":
        """`lesson` shows the sizes of the target's channels. A drafter that is `fine_tuning` stays as it is.

        Each device of the lesson's mesh gets the whole state.
        """
        options: dict[str, Any] = {"fine_tuning": fine_tuning, "optimizer": optimizer, "weight_decay": weight_decay}
        each = functools.partial(TrainState._create, **options)
        return across(lesson.batch.mesh, each, (None, 0), None)(drafter, lesson)

    @classmethod
    def _create(cls, drafter: DFlash, part: Lesson, *, fine_tuning: bool, optimizer: Any, weight_decay: float) -> Self:
        layers = jax.tree.map(lambda *each: jnp.stack(each), *drafter.decoder.layers)
        weights = {"layers": layers, "final_gain": drafter.decoder.final_gain}
        weights |= {name: getattr(drafter, name) for name in _PARTS}
        weights = jax.tree.map(lambda each: jnp.array(each, jnp.float32), weights)

        # At the anchors, because the first token of a text is larger again.
        taps, anchors = gathered((part.taps, part.batch.anchors), part.batch.mesh)
        scales = _rms(taps[anchors], axis=0)
        scales = jnp.maximum(scales, jnp.median(scales) / 16)
        if fine_tuning:
            scales *= _FC_RMS / _rms(weights["fc"].weight * scales)
        scales = jnp.ldexp(1.0, jnp.frexp(scales)[1])  # Powers of 2 round nothing.
        weights["fc"] = Projection(weights["fc"].weight * scales) if fine_tuning else weights["fc"]

        decoder = drafter.decoder.replace(layers=(), final_gain=None)
        frozen = drafter.replace(decoder=decoder, context_kv=None, eight_bit=None, **dict.fromkeys(_PARTS))
        frozen = jax.tree.map(jnp.copy, frozen)  # A step may be given the state's arrays to overwrite.
        state = cls(weights, scales, frozen, None, optimizer, weight_decay, drafter.context_gain.dtype)
        return state.replace(moments=_optimizer(state).init(weights))

    @jax.jit
    def drafter(self) -> DFlash:
        """As it is now, in the target's dtype."""
        return _assemble(self, _rounded(self))


def train_step(
    state: TrainState, target: Llama, lesson: Lesson, learning_rate: ArrayLike, objective: Objective
) -> tuple[TrainState, Float32[Array, " 2"]]:
    """The next state, with the loss and the gradient's norm before it was clipped.

    On the lesson's mesh, each device differentiates its part, and all take the same step.
    """
    each = functools.partial(_step, objective=objective)
    return across(lesson.batch.mesh, each, (None, None, 0, None), None)(state, target, lesson, learning_rate)


def _step(
    state: TrainState, target: Llama, part: Lesson, learning_rate: ArrayLike, objective: Objective
) -> tuple[TrainState, Array]:
    def loss_of(weights: Any) -> Array:
        return own_loss(_assemble(state, weights), target, part, objective)

    value, gradients = summed(jax.value_and_grad(loss_of)(_rounded(state)), part.batch.mesh)
    norm = jnp.sqrt(sum(jnp.square(each.astype(jnp.float32)).sum() for each in jax.tree.leaves(gradients)))
    shrink = _MOST_GRADIENT_NORM / jnp.maximum(norm, _MOST_GRADIENT_NORM)
    # Muon's products take the gradient's dtype, and bfloat16 is exact enough for them.
    wide = state.dtype if state.optimizer == "muon" else jnp.float32
    gradients = jax.tree.map(lambda each: (each * shrink).astype(wide), gradients)
    changes, moments = _optimizer(state).update(gradients, state.moments, state.weights)
    weights = jax.tree.map(lambda weight, change: weight + learning_rate * change, state.weights, changes)
    return state.replace(weights=weights, moments=moments), jnp.stack([value, norm])


def _rms(array: Array, axis: int | None = None) -> Array:
    return jnp.sqrt(jnp.square(array.astype(jnp.float32)).mean(axis) + 1e-30)


def _rounded(state: TrainState) -> dict[str, Any]:
    return jax.tree.map(lambda each: each.astype(state.dtype), state.weights)


def _assemble(state: TrainState, weights: dict[str, Any]) -> DFlash:
    stacked, structure = jax.tree.flatten(weights["layers"])
    layers = tuple(map(structure.unflatten, zip(*map(jnp.unstack, stacked), strict=True)))  # type: ignore[attr-defined]
    decoder = state.frozen.decoder.replace(layers=layers, final_gain=weights["final_gain"])
    parts = {name: weights[name] for name in _PARTS}
    parts["fc"] = Projection(parts["fc"].weight * (1 / state.tap_scales).astype(state.dtype))
    return state.frozen.replace(decoder=decoder, **parts).refreshed()


def _optimizer(state: TrainState) -> Any:
    """At a learning rate of 1."""
    import optax  # Slow to import, and generating does not need it.

    def is_matrix(path: Any, _: Array) -> bool:
        return path[0].key in ("layers", "fc") and path[-1].name == "weight"

    def matrices(weights: Any) -> Any:
        return jax.tree.map_with_path(is_matrix, weights)

    def axes(weights: Any) -> Any:
        return jax.tree.map(lambda own: optax.contrib.MuonDimensionNumbers(-1, -2) if own else None, matrices(weights))

    if state.optimizer == "adamw":
        return optax.adamw(1.0, b2=0.95, weight_decay=state.weight_decay, mask=matrices)
    return optax.contrib.muon(
        1.0,
        weight_decay=state.weight_decay,
        mu_dtype=state.dtype,
        adam_b2=0.95,
        muon_weight_dimension_numbers=axes,
        consistent_rms=_MUON_RMS,
    )
