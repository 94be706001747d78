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

# Up to here a product only waits for its weights, and one fused launch beats XLA's two or three.
_KERNEL_ROWS = 16


class _Operands(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    inputs: Any
    weight: Any
    gain: Any
    bias: Any
    residual: Any


class _Tiles(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int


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
    By default the kernel takes up to 16 rows on a card like the one it was tuned on, and XLA takes the rest.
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
    if implementation is None and (math.prod(rows) > _KERNEL_ROWS or backend.small_shared_memory()):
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
    multiply = functools.partial(jnp.einsum, precision=backend.precision(inputs.dtype), preferred_element_type=dtype)
    if 1 < len(inputs) <= 2 * _KERNEL_ROWS and not backend.on_gpu():
        # XLA's CPU product repacks its right operand, so make that the small one, and stop XLA from swapping back.
        product = lax.optimization_barrier(multiply("oi,ir->or", x.weight, lax.optimization_barrier(inputs.T))).T
    else:
        product = multiply("ri,oi->ro", inputs, x.weight)
    product = product.astype(jnp.float32)
    return _finish(jnp.split(product if x.bias is None else product + x.bias, 1 + gated, axis=1), x.residual, dtype)


def _kernel(x: _Operands, output_ref: Ref, *, eps: float, gated: bool, tiles: _Tiles) -> None:
    """One block of outputs for one block of rows."""
    (rows, fan_in), size = x.inputs.shape, output_ref.shape[1]
    output, has_output = backend.block(pl.program_id(0), tiles.outputs, size)
    row, has_row = backend.block(pl.program_id(1), _KERNEL_ROWS, rows)
    halves = [pl.ds(output.start + half * size, tiles.outputs) for half in range(1 + gated)]
    present = has_row[:, None] & has_output[None, :]
    residual = None if x.residual is None else backend.load(x.residual.at[row, output], present)

    def accumulate(index: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        parts, gram = sums
        span, has_input = backend.block(index, tiles.inputs, fan_in)
        inputs = backend.load(x.inputs.at[row, span], has_row[:, None] & has_input[None, :])
        weights = [backend.load(x.weight.at[half, span], has_output[:, None] & has_input[None, :]) for half in halves]
        if x.gain is not None:
            # The norm never touches the inputs, so they go straight from memory to the tensor cores:
            # the gain scales the weights, and the sums of squares are the diagonal of a product.
            gram += backend.dot(inputs, inputs, transpose_b=True)
            gain = backend.load(x.gain.at[span], has_input).astype(inputs.dtype)
            weights = [weight * gain[None, :] for weight in weights]
        return [p + backend.dot(w, inputs, transpose_b=True) for p, w in zip(parts, weights, strict=True)], gram

    parts = [jnp.zeros((tiles.outputs, _KERNEL_ROWS), jnp.float32) for _ in halves]
    gram = jnp.zeros((_KERNEL_ROWS, _KERNEL_ROWS), jnp.float32)
    parts, gram = lax.fori_loop(0, pl.cdiv(fan_in, tiles.inputs), accumulate, (parts, gram))
    parts = [part.T for part in parts]
    if x.gain is not None:
        index = jnp.arange(_KERNEL_ROWS)
        squares = jnp.where(index[:, None] == index[None, :], gram, 0.0).sum(axis=1)
        parts = [part * lax.rsqrt(squares / fan_in + eps)[:, None] for part in parts]
    if x.bias is not None:
        biases = [backend.load(x.bias.at[half], has_output).astype(jnp.float32) for half in halves]
        parts = [part + bias[None, :] for part, bias in zip(parts, biases, strict=True)]
    backend.store(output_ref.at[row, output], _finish(parts, residual, output_ref.dtype), mask=present)


def _choose_tiles(x: _Operands, gated: bool) -> _Tiles:
    fan_out, fan_in = x.weight.shape
    if x.inputs.dtype == jnp.float32 or backend.small_shared_memory():
        return _Tiles(outputs=32, inputs=32, warps=4, stages=2)
    if x.weight.size < 2**21:  # Latency is the limit, so request as much of a row at once as fits.
        return _Tiles(16, 64, 1, 10) if fan_in <= 1024 else _Tiles(16, 256, 1, 7)
    if gated:
        return _Tiles(32, 128, 2, 3)
    # Otherwise the narrowest block that gives each multiprocessor at most one.
    share = fan_out / backend.MULTIPROCESSORS
    if share <= 16:
        return _Tiles(16, 512, 2, 4)
    if share <= 32:
        return _Tiles(32, 256, 4, 6) if x.gain is None else _Tiles(32, 256, 2, 4)
    return _Tiles(64, 256, 4, 3) if share < 256 else _Tiles(128, 128, 4, 3)


@jax.jit(static_argnames=("eps", "gated", "dtype"))
def _triton(x: _Operands, eps: float, gated: bool, dtype: DTypeLike) -> Array:
    rows, size, tiles = len(x.inputs), len(x.weight) // (1 + gated), _choose_tiles(x, gated)
    return backend.launch(
        functools.partial(_kernel, eps=eps, gated=gated, tiles=tiles),
        jax.ShapeDtypeStruct((rows, size), dtype),
        name="linear",
        grid=(pl.cdiv(size, tiles.outputs), pl.cdiv(rows, _KERNEL_ROWS)),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x)
