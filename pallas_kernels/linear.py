"""A linear layer with its neighbours fused in: an RMS norm before it, and a bias, a SiLU gate or a residual after."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.product import Product
from pallas_kernels.tiles import Tiles, choose_tiles
from pallas_kernels.weights import Weight

# Here XLA would divide the columns itself, and spend a launch on adding up the parts.
_XLA_SPLIT_ROWS = range(257, 1025)


def linear(
    inputs: Float[Array, "*rows fan_in"],
    weight: Weight,
    *,
    gain: Float[Array, " fan_in"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, " fan_out"] | None = None,
    gated: bool = False,
    residual: Float[Array, "*rows size"] | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*rows size"]:
    """`rms_norm(inputs, gain) @ weight.T + bias`, then the gate, then `+ residual`, accumulated in float32.

    If `gated`, the result is silu(first half) * second half, so `size` is half of `fan_out`.
    By default the kernel takes few rows on a card like the one it was tuned on, and XLA takes the rest.
    """
    x, dtype = Product.of(inputs, weight, gain, bias), jnp.dtype(out_dtype or inputs.dtype)
    size, odd = divmod(weight.shape[0], 1 + gated)
    shape = *inputs.shape[:-1], size
    if odd:
        raise ValueError(f"a gated weight must have an even number of rows, not {weight.shape[0]}")
    checks.shapes(residual=(residual, shape))
    residual = None if residual is None else residual.reshape(-1, size)
    if (tiles := choose_tiles(x.inputs, weight, "gated" if gated else "plain", implementation)) is None:
        return _reference(x, residual, eps, gated, dtype).reshape(shape)
    return _differentiable(x, residual, eps, gated, dtype, tiles).reshape(shape)


def linear_parts(
    inputs: Float[Array, "*rows fan_in"],
    weight: Weight,
    *,
    bias: Float[Array, " fan_out"] | None = None,
    implementation: Implementation = None,
) -> Float[Array, "parts *rows fan_out"]:
    """Arrays whose sum is `inputs @ weight.T + bias`. Dividing the columns lets a narrow product fill the chip.

    Only their sum has a meaningful gradient.
    """
    x = Product.of(inputs, weight, None, bias)
    (rows, fan_in), plain = x.inputs.shape, isinstance(weight, Array) and bias is None
    if (tiles := choose_tiles(x.inputs, weight, "split", implementation)) is not None:
        parts = _differentiable(x, None, 0.0, False, jnp.float32, tiles)
    elif plain and backend.on_gpu() and rows in _XLA_SPLIT_ROWS and fan_in % 2 == 0:
        halves = (each.reshape(len(each), 2, -1) for each in (x.inputs, x.weight))
        parts = jnp.einsum("rsi,osi->sro", *halves, precision=backend.precision(inputs.dtype))
    else:
        parts = _reference(x, None, 0.0, False, inputs.dtype)
    return parts.reshape(-1, *inputs.shape[:-1], weight.shape[0])


def _differentiable(x: Product, residual: Array | None, eps: float, gated: bool, dtype: Any, tiles: Tiles) -> Array:
    def reference(x: Product, residual: Array | None) -> Array:
        return jnp.pad(_reference(x, residual, eps, gated, dtype)[None], ((0, tiles.splits - 1), (0, 0), (0, 0)))

    def kernel(x: Product, residual: Array | None) -> Array:
        return _triton(x.for_kernel(eps), residual, eps, gated, dtype, tiles)

    return backend.with_gradient_of(reference, kernel)(x, residual)


def _finish(parts: list[Array], residual: Array | None, dtype: DTypeLike) -> Array:
    result = parts[0] if len(parts) == 1 else parts[0] * lax.logistic(parts[0]) * parts[1]
    return (result if residual is None else result + residual.astype(jnp.float32)).astype(dtype)


@jax.jit(static_argnames=("eps", "gated", "dtype"))
def _reference(x: Product, residual: Array | None, eps: float, gated: bool, dtype: DTypeLike) -> Array:
    # Indexed, not split: XLA would write out each half's gradient, and then join them in another launch.
    halves = x.whole(eps, dtype).reshape(len(x.inputs), 1 + gated, -1)
    return _finish([halves[:, half] for half in range(1 + gated)], residual, dtype)


def _kernel(x: Product, residual_ref: Ref, output_ref: Ref, *, eps: float, gated: bool, tiles: Tiles) -> None:
    """One block of outputs for one block of rows, over one split of the columns."""
    (_, rows, size), (row_block, output_block, split) = output_ref.shape, map(pl.program_id, range(3))
    row, has_row = backend.block(row_block, tiles.rows, rows)
    output, has_output = backend.block(output_block, tiles.outputs, size)
    present = has_row[:, None] & has_output[None, :]
    residual = None if residual_ref is None else backend.load(residual_ref.at[row, output], present)
    firsts = [output.start + half * size for half in range(1 + gated)]
    parts = x.blocks(row_block, firsts, has_output, eps, tiles, split)
    backend.store(output_ref.at[split, row, output], _finish(parts, residual, output_ref.dtype), mask=present)


@jax.jit(static_argnames=("eps", "gated", "dtype", "tiles"))
def _triton(x: Product, residual: Array | None, eps: float, gated: bool, dtype: DTypeLike, tiles: Tiles) -> Array:
    rows, size = len(x.inputs), x.weight.shape[0] // (1 + gated)
    return backend.launch(
        functools.partial(_kernel, eps=eps, gated=gated, tiles=tiles),
        jax.ShapeDtypeStruct((tiles.splits, rows, size), dtype),
        name="linear",
        grid=(pl.cdiv(rows, tiles.rows), pl.cdiv(size, tiles.outputs), tiles.splits),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x, residual)
