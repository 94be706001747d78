"""The RMS norm, alone or fused with the sum that feeds it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref


def rms_norm(x: Float[Array, "*rows size"], gain: Float[Array, " size"], eps: float) -> Float[Array, "*rows size"]:
    return _norm(x, gain, eps, x.shape[-1])


def add_and_norm(
    residual: Float[Array, "*rows size"],
    parts: Float[Array, "parts *rows size"],
    gain: Float[Array, " size"],
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows size"], Float[Array, "*rows size"]]:
    """`residual` plus all of `parts`, summed in float32, and the RMS norm of that."""
    if parts.shape[1:] != residual.shape or gain.shape != residual.shape[-1:]:
        raise ValueError(f"parts {parts.shape} and gain {gain.shape} do not fit a residual of shape {residual.shape}")
    if backend.uses_triton(implementation):
        return _triton(residual, parts, gain, eps)
    return _combine(residual, list(parts), gain, eps, len(gain))


def _norm(x: Array, gain: Array, eps: float, size: int) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt((wide * wide).sum(axis=-1, keepdims=True) / size + eps)
    return (wide * scale * gain.astype(jnp.float32)).astype(x.dtype)


def _combine(residual: Array, parts: list[Array], gain: Array, eps: float, size: int) -> tuple[Array, Array]:
    total = sum((part.astype(jnp.float32) for part in parts), residual.astype(jnp.float32)).astype(residual.dtype)
    return total, _norm(total, gain, eps, size)


def _kernel(residual_ref: Ref, parts_ref: Ref, gain_ref: Ref, *output_refs: Ref, eps: float) -> None:
    """One row."""
    row, size = pl.program_id(0), len(gain_ref)
    span, present = backend.block(0, pl.next_power_of_2(size), size)
    parts = [backend.load(parts_ref.at[jnp.int32(part), row, span], present) for part in range(len(parts_ref))]
    residual, gain = backend.load(residual_ref.at[row, span], present), backend.load(gain_ref.at[span], present)
    for ref, result in zip(output_refs, _combine(residual, parts, gain, eps, size), strict=True):
        backend.store(ref.at[row, span], result, mask=present)


@jax.jit(static_argnames="eps")
def _triton(residual: Array, parts: Array, gain: Array, eps: float) -> tuple[Array, Array]:
    flat = residual.reshape(-1, len(gain))
    total, normed = backend.launch(
        functools.partial(_kernel, eps=eps),
        (jax.ShapeDtypeStruct(flat.shape, flat.dtype),) * 2,
        name="add_and_norm",
        grid=(len(flat),),
        warps=min(max(pl.next_power_of_2(len(gain)) // 256, 1), 16 if len(flat) <= backend.MULTIPROCESSORS else 8),
    )(flat, parts.reshape(-1, *flat.shape), gain)
    return total.reshape(residual.shape), normed.reshape(residual.shape)
