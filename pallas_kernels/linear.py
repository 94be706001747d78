"""A linear layer with its neighbours fused in: an RMS norm before it, and a bias, a SiLU gate or a residual after."""

import functools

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

type Dtypes = tuple[DTypeLike, ...]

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
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*rows size"]:
    """`rms_norm(inputs, gain) @ weight.T + bias`, then the gate, accumulated in float32.

    If `gated`, the result is silu(first half) * second half, so `size` is half of `fan_out`.
    By default the kernel takes few rows on a card like the one it was tuned on, and XLA takes the rest.
    """
    x, dtype = Product.of(inputs, weight, gain, bias), jnp.dtype(out_dtype or inputs.dtype)
    size, odd = divmod(weight.shape[0], 1 + gated)
    if odd:
        raise ValueError(f"a gated weight must have an even number of rows, not {weight.shape[0]}")
    tiles = choose_tiles(x.inputs, weight, "gated" if gated else "plain", implementation)
    [result] = _multiply(x, None, eps, gated, (dtype,), tiles)
    return result.reshape(*inputs.shape[:-1], size)


def add_linear(
    residual: Float[Array, "*rows fan_out"],
    inputs: Float[Array, "*rows fan_in"],
    weight: Weight,
    *,
    bias: Float[Array, " fan_out"] | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows fan_out"], Float[Array, "*rows fan_out"]]:
    """`residual + inputs @ weight.T + bias`, in the residual's dtype and again in the inputs'."""
    x, dtypes = Product.of(inputs, weight, None, bias), tuple(dict.fromkeys([residual.dtype, inputs.dtype]))
    checks.shapes(residual=(residual, (*inputs.shape[:-1], weight.shape[0])))
    tiles = choose_tiles(x.inputs, weight, "plain", implementation)
    totals = _multiply(x, residual.reshape(-1, weight.shape[0]), 0.0, False, dtypes, tiles)
    return totals[0].reshape(residual.shape), totals[-1].reshape(residual.shape)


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
        [parts] = _multiply(x, None, 0.0, False, (jnp.float32,), tiles)
    elif plain and backend.on_gpu() and rows in _XLA_SPLIT_ROWS and fan_in % 2 == 0:
        halves = (each.reshape(len(each), 2, -1) for each in (x.inputs, x.weight))
        parts = jnp.einsum("rsi,osi->sro", *halves, precision=backend.precision(inputs.dtype))
    else:
        [parts] = _reference(x, None, 0.0, False, (inputs.dtype,))
    return parts.reshape(-1, *inputs.shape[:-1], weight.shape[0])


def _multiply(
    x: Product, residual: Array | None, eps: float, gated: bool, dtypes: Dtypes, tiles: Tiles | None
) -> list[Array]:
    """The result in each of `dtypes`."""
    if tiles is None:
        return _reference(x, residual, eps, gated, dtypes)

    def reference(x: Product, residual: Array | None) -> list[Array]:
        padding = (0, tiles.splits - 1), (0, 0), (0, 0)
        return [jnp.pad(each[None], padding) for each in _reference(x, residual, eps, gated, dtypes)]

    def kernel(x: Product, residual: Array | None) -> list[Array]:
        return list(_triton(x.for_kernel(eps), residual, eps, gated, dtypes, tiles))

    return backend.with_gradient_of(reference, kernel)(x, residual)


def _finish(parts: list[Array], residual: Array | None) -> Array:
    result = parts[0] if len(parts) == 1 else parts[0] * lax.logistic(parts[0]) * parts[1]
    return result if residual is None else result + residual.astype(jnp.float32)


@jax.jit(static_argnames=("eps", "gated", "dtypes"))
def _reference(x: Product, residual: Array | None, eps: float, gated: bool, dtypes: Dtypes) -> list[Array]:
    # Indexed, not split: XLA would write out each half's gradient, and then join them in another launch.
    halves = x.whole(eps, dtypes[0]).reshape(len(x.inputs), 1 + gated, -1)
    result = _finish([halves[:, half] for half in range(1 + gated)], residual)
    return [result.astype(dtype) for dtype in dtypes]


def _kernel(x: Product, residual_ref: Ref, *output_refs: Ref, eps: float, gated: bool, tiles: Tiles) -> None:
    """One block of outputs for one block of rows, over one split of the columns."""
    (_, rows, size), (row_block, output_block, split) = output_refs[0].shape, map(pl.program_id, range(3))
    row, has_row = backend.block(row_block, tiles.rows, rows)
    output, has_output = backend.block(output_block, tiles.outputs, size)
    present = has_row[:, None] & has_output[None, :]
    residual = None if residual_ref is None else backend.load(residual_ref.at[row, output], present)
    firsts = [output.start + half * size for half in range(1 + gated)]
    result = _finish(x.blocks(row_block, firsts, has_output, eps, tiles, split), residual)
    for ref in output_refs:
        backend.store(ref.at[split, row, output], result.astype(ref.dtype), mask=present)


@jax.jit(static_argnames=("eps", "gated", "dtypes", "tiles"))
def _triton(x: Product, residual: Array | None, eps: float, gated: bool, dtypes: Dtypes, tiles: Tiles) -> list[Array]:
    rows, size = len(x.inputs), x.weight.shape[0] // (1 + gated)
    return backend.launch(
        functools.partial(_kernel, eps=eps, gated=gated, tiles=tiles),
        [jax.ShapeDtypeStruct((tiles.splits, rows, size), dtype) for dtype in dtypes],
        name="linear",
        grid=(pl.cdiv(rows, tiles.rows), pl.cdiv(size, tiles.outputs), tiles.splits),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x, residual)
