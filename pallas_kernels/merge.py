"""Merges attention over disjoint sets of keys by their log-sum-exps."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float, Float32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

_BLOCK_ELEMENTS = 512


def merge_attention(
    outputs: Float[Array, "parts *rows dim"],
    lses: Float32[Array, "parts *rows"],
    *,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows dim"], Float32[Array, "*rows"]]:
    """Attention over the union of the parts' keys, as (output, natural-log LSE), computed in float32.

    A part whose LSE is -inf saw no key and is left out. If all are, the result is (0, -inf).
    """
    if outputs.shape[:-1] != lses.shape:
        raise ValueError(f"outputs of shape {outputs.shape} need LSEs of shape {outputs.shape[:-1]}, not {lses.shape}")
    merge = _triton if backend.uses_triton(implementation) else _combine
    return merge(outputs, lses.astype(jnp.float32), jnp.dtype(out_dtype or outputs.dtype))


def merge_pair(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """The same for two float32 (output, LSE) pairs, as a running merge that XLA can do in place."""
    lse = jnp.logaddexp(first[1], second[1])
    shares = [output * jnp.where(own == -jnp.inf, 0, jnp.exp(own - lse))[..., None] for output, own in (first, second)]
    return shares[0] + shares[1], lse


def _combine(outputs: Array, lses: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    top = lses.max(axis=0)
    top = jnp.where(top == -jnp.inf, 0.0, top)
    weights = jnp.exp(lses - top[None])
    total = weights.sum(axis=0)
    weighted = jnp.where(lses[..., None] == -jnp.inf, 0.0, weights[..., None] * outputs.astype(jnp.float32))
    output = weighted.sum(axis=0) / jnp.where(total == 0, 1.0, total)[..., None]
    return output.astype(dtype), top + jnp.log(total)


def _kernel(outputs_ref: Ref, lses_ref: Ref, output_ref: Ref, lse_ref: Ref, *, block: tuple[int, int, int]) -> None:
    indices: tuple[int | Array, ...] = 0, pl.program_id(0), 0
    (part, has_part), (row, has_row), (channel, has_channel) = map(backend.block, indices, block, outputs_ref.shape)
    present = has_part[:, None] & has_row[None, :]
    outputs = backend.load(outputs_ref.at[part, row, channel], present[:, :, None] & has_channel[None, None, :])
    output, lse = _combine(outputs, backend.load(lses_ref.at[part, row], present, -jnp.inf), output_ref.dtype)
    backend.store(output_ref.at[row, channel], output, mask=has_row[:, None] & has_channel[None, :])
    backend.store(lse_ref.at[row], lse, mask=has_row)


@jax.jit(static_argnames="dtype")
def _triton(outputs: Array, lses: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    parts, rows, dim = len(lses), lses.size // len(lses), outputs.shape[-1]
    block_parts, block_dim = pl.next_power_of_2(parts), pl.next_power_of_2(dim)
    block_rows = max(_BLOCK_ELEMENTS // (block_parts * block_dim), 1)
    output, lse = backend.launch(
        functools.partial(_kernel, block=(block_parts, block_rows, block_dim)),
        (jax.ShapeDtypeStruct((rows, dim), dtype), jax.ShapeDtypeStruct((rows,), jnp.float32)),
        name="merge_attention",
        grid=(pl.cdiv(rows, block_rows),),
        warps=1,
    )(outputs.reshape(parts, rows, dim), lses.reshape(parts, rows))
    return output.reshape(outputs.shape[1:]), lse.reshape(lses.shape[1:])
