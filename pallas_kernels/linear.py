"""A linear layer with its neighbours fused in: an RMS norm before it, and a bias, a SiLU gate or a residual after."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

# Up to here a product only waits for its weights, and fewer launches win. Beyond it XLA's products do.
_MAX_KERNEL_ROWS = 64


class _Operands(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    inputs: Any
    weight: Any
    gain: Any
    bias: Any
    residual: Any


class _Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    swap: bool = False
    norm: int = 0


def rms_norm(x: Float[Array, "*rows size"], gain: Float[Array, " size"], eps: float) -> Float[Array, "*rows size"]:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * gain).astype(x.dtype)


def linear(
    inputs: Float[Array, "*rows fan_in"],
    weight: Float[Array, "fan_out fan_in"],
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
    By default a GPU runs the kernel on up to 64 rows, and XLA on more.
    """
    *rows, fan_in = inputs.shape
    size = len(weight) // (1 + gated)
    x = _Operands(inputs, weight, gain, bias, residual)
    fan_out = size * (1 + gated)
    shapes = (inputs.shape, (fan_out, fan_in), (fan_in,), (fan_out,), (*rows, size))
    for name, array, shape in zip(x._fields, x, shapes, strict=True):
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if inputs.dtype != weight.dtype:
        raise ValueError(f"inputs are {inputs.dtype} but the weight is {weight.dtype}")
    if implementation is None and math.prod(rows) > _MAX_KERNEL_ROWS:
        implementation = "xla"
    x = x._replace(inputs=inputs.reshape(-1, fan_in), residual=None if residual is None else residual.reshape(-1, size))
    apply = _triton if backend.uses_triton(implementation) else _reference
    return apply(x, eps, gated, jnp.dtype(out_dtype or inputs.dtype)).reshape(*rows, size)


def _finish(parts: list[Array], residual: Array | None, dtype: DTypeLike) -> Array:
    result = parts[0] if len(parts) == 1 else parts[0] / (1 + jnp.exp(-parts[0])) * parts[1]
    return (result if residual is None else result + residual.astype(jnp.float32)).astype(dtype)


@jax.jit(static_argnames=("eps", "gated", "dtype"))
def _reference(x: _Operands, eps: float, gated: bool, dtype: DTypeLike) -> Array:
    inputs = x.inputs if x.gain is None else rms_norm(x.inputs, x.gain, eps)
    product = jnp.einsum(
        "ri,oi->ro", inputs, x.weight, precision=backend.precision(inputs.dtype), preferred_element_type=dtype
    ).astype(jnp.float32)
    return _finish(jnp.split(product if x.bias is None else product + x.bias, 1 + gated, axis=1), x.residual, dtype)


def _kernel(x: _Operands, output_ref: Ref, *, eps: float, gated: bool, tiles: _Tiles) -> None:
    (rows, fan_in), size = x.inputs.shape, output_ref.shape[1]
    first_output = backend.release_next_kernel(pl.program_id(0)) * tiles.outputs
    first_row = pl.program_id(1) * tiles.rows
    row, has_row = pl.ds(first_row, tiles.rows), first_row + jnp.arange(tiles.rows) < rows
    has_output = first_output + jnp.arange(tiles.outputs) < size
    halves = [pl.ds(first_output + half * size, tiles.outputs) for half in range(1 + gated)]
    present = has_row[:, None] & has_output[None, :]
    residual = None if x.residual is None else backend.load(x.residual.at[row, halves[0]], present)

    def accumulate(block: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        parts, squares = sums
        span = pl.ds(block * tiles.inputs, tiles.inputs)
        has_input = block * tiles.inputs + jnp.arange(tiles.inputs) < fan_in
        inputs = backend.load(x.inputs.at[row, span], has_row[:, None] & has_input[None, :])
        if x.gain is not None:
            if tiles.norm == 0:
                squares += jnp.square(inputs.astype(jnp.float32))
            elif tiles.norm == 1:
                squares += backend.dot(inputs, inputs, transpose_b=True)
            if tiles.norm != 3:
                inputs *= backend.load(x.gain.at[span], has_input).astype(inputs.dtype)[None, :]
        weights = [backend.load(x.weight.at[half, span], has_output[:, None] & has_input[None, :]) for half in halves]
        if tiles.swap:
            return [p + backend.dot(w, inputs, transpose_b=True) for p, w in zip(parts, weights, strict=True)], squares
        return [p + backend.dot(inputs, w, transpose_b=True) for p, w in zip(parts, weights, strict=True)], squares

    shape = (tiles.outputs, tiles.rows) if tiles.swap else (tiles.rows, tiles.outputs)
    zeros = [jnp.zeros(shape, jnp.float32) for _ in halves], jnp.zeros((tiles.rows, tiles.rows if tiles.norm else tiles.inputs), jnp.float32)
    parts, squares = lax.fori_loop(0, pl.cdiv(fan_in, tiles.inputs), accumulate, zeros)
    if tiles.swap:
        parts = [p.T for p in parts]
    if x.gain is not None:
        if tiles.norm:
            squares = jnp.where(jnp.arange(tiles.rows)[:, None] == jnp.arange(tiles.rows)[None, :], squares, 0.0)
        # A row's norm is one factor, so it can wait until after the product.
        parts = [part * lax.rsqrt(squares.sum(axis=1) / fan_in + eps)[:, None] for part in parts]
    if x.bias is not None:
        biases = [backend.load(x.bias.at[half], has_output).astype(jnp.float32) for half in halves]
        parts = [part + bias[None, :] for part, bias in zip(parts, biases, strict=True)]
    backend.store(output_ref.at[row, halves[0]], _finish(parts, residual, output_ref.dtype), mask=present)


def _choose_tiles(x: _Operands, gated: bool) -> _Tiles:
    rows, size = len(x.inputs), len(x.weight) // (1 + gated)
    if x.inputs.dtype == jnp.float32:
        return _Tiles(rows=16, outputs=32, inputs=32, warps=4, stages=2)
    outputs = 64 if size > 16384 else 32 if size >= 2048 else 16
    return _Tiles(backend.block_size(rows, 32), outputs, 128 if gated or size > 16384 else 256, 4, 4)


@jax.jit(static_argnames=("eps", "gated", "dtype", "tiles"))
def _triton(x: _Operands, eps: float, gated: bool, dtype: DTypeLike, tiles: _Tiles | None = None) -> Array:
    rows, size = len(x.inputs), len(x.weight) // (1 + gated)
    tiles = tiles or _choose_tiles(x, gated)
    return backend.launch(
        functools.partial(_kernel, eps=eps, gated=gated, tiles=tiles),
        jax.ShapeDtypeStruct((rows, size), dtype),
        name="linear",
        grid=(pl.cdiv(size, tiles.outputs), pl.cdiv(rows, tiles.rows)),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x)
