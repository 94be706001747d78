"""Small doubly stochastic matrices from scores. XLA would spend a launch on each of the forty normalisations."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref

_MATRICES = 2


def sinkhorn(
    scores: Float32[Array, "*rows size size"], rounds: int, eps: float, *, implementation: Implementation = None
) -> Float32[Array, "*rows size size"]:
    """Each row's softmax plus `eps`; then the columns, rows, columns and so on divided by their sums plus `eps`.

    The softmax counts as the first round's pass over the rows.
    """
    size = scores.shape[-1]
    checks.shapes(scores=(scores, (*scores.shape[:-2], size, size)))
    flat = scores.reshape(-1, size, size).astype(jnp.float32)
    if not backend.uses_triton(implementation):
        return _balance(flat, True, rounds, eps).reshape(scores.shape)
    kernel, output = functools.partial(_kernel, rounds=rounds, eps=eps), jax.ShapeDtypeStruct(flat.shape, flat.dtype)
    launch = backend.launch(kernel, output, name="sinkhorn", grid=(pl.cdiv(len(flat), _MATRICES),), warps=1)
    return launch(flat).reshape(scores.shape)


def _balance(scores: Array, present: Array | bool, rounds: int, eps: float) -> Array:
    def normalised(matrices: Array, axis: int) -> Array:
        return jnp.where(present, matrices / (matrices.sum(axis=axis, keepdims=True) + eps), 0.0)

    masses = jnp.exp(scores - scores.max(axis=2, keepdims=True))
    matrices = normalised(jnp.where(present, masses / masses.sum(axis=2, keepdims=True) + eps, 0.0), 1)
    return lax.fori_loop(1, rounds, lambda _, each: normalised(normalised(each, 2), 1), matrices)


def _kernel(scores_ref: Ref, output_ref: Ref, *, rounds: int, eps: float) -> None:
    count, size, _ = scores_ref.shape
    matrices, has_matrix = backend.block(pl.program_id(0), _MATRICES, count)
    side, has_side = backend.block(0, pl.next_power_of_2(size), size)
    present = has_matrix[:, None, None] & has_side[None, :, None] & has_side[None, None, :]
    scores = backend.load(scores_ref.at[matrices, side, side], present, -jnp.inf)
    backend.store(output_ref.at[matrices, side, side], _balance(scores, present, rounds, eps), mask=present)
