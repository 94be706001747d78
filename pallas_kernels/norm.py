"""The RMS norm, alone or fused with the sum that feeds it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

# A program of the gradient takes this many turns, of about this many numbers each.
_TURNS, _TURN_SIZE = 8, 4096


def rms_norm(x: Float[Array, "*rows size"], gain: Float[Array, " size"], eps: float) -> Float[Array, "*rows size"]:
    return _norm(x, gain, eps, x.shape[-1]).astype(x.dtype)


def add_and_norm(
    residual: Float[Array, "*rows size"],
    parts: Float[Array, "parts *rows size"],
    gain: Float[Array, " size"],
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows size"], Float[Array, "*rows size"]]:
    """`residual` plus all of `parts`, summed in float32, and the RMS norm of that in the gain's dtype."""
    if parts.shape[1:] != residual.shape or gain.shape != residual.shape[-1:]:
        raise ValueError(f"parts {parts.shape} and gain {gain.shape} do not fit a residual of shape {residual.shape}")
    if backend.uses_triton(implementation):
        return _triton(residual, parts, gain, eps)
    return _combine(residual, list(parts), gain, eps, len(gain))


def _norm(x: Array, gain: Array, eps: float, size: int) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt((wide * wide).sum(axis=-1, keepdims=True) / size + eps)
    return wide * scale * gain.astype(jnp.float32)


def _combine(residual: Array, parts: list[Array], gain: Array, eps: float, size: int) -> tuple[Array, Array]:
    total = sum((part.astype(jnp.float32) for part in parts), residual.astype(jnp.float32)).astype(residual.dtype)
    return total, _norm(total, gain, eps, size).astype(gain.dtype)


def _kernel(residual_ref: Ref, parts_ref: Ref, gain_ref: Ref, *output_refs: Ref, eps: float) -> None:
    """One row."""
    row, size = pl.program_id(0), len(gain_ref)
    span, present = backend.block(0, pl.next_power_of_2(size), size)
    parts = [backend.load(parts_ref.at[jnp.int32(part), row, span], present) for part in range(len(parts_ref))]
    residual, gain = backend.load(residual_ref.at[row, span], present), backend.load(gain_ref.at[span], present)
    for ref, result in zip(output_refs, _combine(residual, parts, gain, eps, size), strict=True):
        backend.store(ref.at[row, span], result, mask=present)


def _gradient_kernel(
    total_ref: Ref, gain_ref: Ref, cotangent_refs: Any, *refs: Ref, block_rows: int, eps: float
) -> None:
    """Some blocks of rows in turn, and their share of the gain's gradient."""
    (count, size), (sum_ref, share_ref), own = total_ref.shape, refs, pl.program_id(0)
    span, has_column = backend.block(0, pl.next_power_of_2(size), size)
    gain = backend.load(gain_ref.at[span], has_column).astype(jnp.float32)

    def turn(index: Array, share: Array) -> Array:
        rows, has_row = backend.block(own * _TURNS + index, block_rows, count, _TURNS)
        present = has_row[:, None] & has_column[None, :]
        total, of_total, of_norm = (
            backend.load(ref.at[rows, span], present).astype(jnp.float32) for ref in (total_ref, *cotangent_refs)
        )
        gains = jnp.broadcast_to(gain, total.shape)
        through_norm, of_gains = jax.vjp(functools.partial(_norm, eps=eps, size=size), total, gains)[1](of_norm)
        backend.store(sum_ref.at[rows, span], (of_total + through_norm).astype(sum_ref.dtype), mask=present)
        return share + jnp.where(present, of_gains, 0.0)  # With no epsilon, a padding row's is NaN.

    share = lax.fori_loop(0, _TURNS, turn, jnp.zeros((block_rows, span.size), jnp.float32))
    backend.store(share_ref.at[own, span], share.sum(axis=0), mask=has_column)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _triton(residual: Array, parts: Array, gain: Array, eps: float) -> tuple[Array, Array]:
    return _launch(residual, parts, gain, eps)


@jax.jit(static_argnames="eps")
def _launch(residual: Array, parts: Array, gain: Array, eps: float) -> tuple[Array, Array]:
    flat = residual.reshape(-1, len(gain))
    total, normed = backend.launch(
        functools.partial(_kernel, eps=eps),
        [jax.ShapeDtypeStruct(flat.shape, each.dtype) for each in (residual, gain)],
        name="add_and_norm",
        grid=(len(flat),),
        warps=min(max(pl.next_power_of_2(len(gain)) // 256, 1), 16 if len(flat) <= backend.MULTIPROCESSORS else 8),
    )(flat, parts.reshape(-1, *flat.shape), gain)
    return total.reshape(residual.shape), normed.reshape(residual.shape)


def _forward(residual: Array, parts: Array, gain: Array, eps: float) -> tuple[tuple[Array, Array], Any]:
    total, normed = _launch(residual, parts, gain, eps)
    return (total, normed), (total, parts, gain)


@jax.jit(static_argnums=0)
def _backward(eps: float, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    total, parts, gain = saved
    flat, *flat_cotangents = (each.reshape(-1, len(gain)) for each in (total, *cotangents))
    block_rows = max(_TURN_SIZE // pl.next_power_of_2(len(gain)), 1)
    programs = pl.cdiv(len(flat), block_rows * _TURNS)
    of_sum, shares = backend.launch(
        functools.partial(_gradient_kernel, block_rows=block_rows, eps=eps),
        (jax.ShapeDtypeStruct(flat.shape, flat.dtype), jax.ShapeDtypeStruct((programs, len(gain)), jnp.float32)),
        name="add_and_norm_gradient",
        grid=(programs,),
        warps=8,
    )(flat, gain, flat_cotangents)
    of_sum = of_sum.reshape(total.shape)
    return of_sum, jnp.broadcast_to(of_sum, parts.shape).astype(parts.dtype), shares.sum(axis=0).astype(gain.dtype)


_triton.defvjp(_forward, _backward)
