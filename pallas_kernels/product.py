"""The product of a few rows with a large weight, which every linear op starts from."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import backend
from pallas_kernels.norm import rms_norm
from pallas_kernels.tiles import Tiles
from pallas_kernels.weights import Int8, Weight, widen

_CPU_FEW_ROWS = 32


class Product(NamedTuple):
    """`rms_norm(inputs, gain) @ weight.T + bias`. Arrays outside a kernel, references inside it."""

    inputs: Any
    weight: Any
    gain: Any
    bias: Any

    @classmethod
    def of(cls, inputs: Array, weight: Weight, gain: Array | None, bias: Array | None) -> Self:
        """Checks the shapes, and flattens the rows."""
        x, fan_out, fan_in = cls(inputs, weight, gain, bias), weight.shape[0], inputs.shape[-1]
        for name, array, shape in zip(x._fields[1:], x[1:], ((fan_out, fan_in), (fan_in,), (fan_out,)), strict=True):
            if array is not None and array.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
        if not isinstance(weight, Int8) and inputs.dtype != weight.dtype:
            raise ValueError(f"inputs are {inputs.dtype} but the weight is {weight.dtype}")
        return x._replace(inputs=inputs.reshape(math.prod(inputs.shape[:-1]), fan_in))

    def normed(self, eps: float) -> Self:
        """The same product, with its norm already applied."""
        return self if self.gain is None else self._replace(inputs=rms_norm(self.inputs, self.gain, eps), gain=None)

    def whole(self, eps: float, dtype: DTypeLike) -> Array:
        """By XLA, in float32 but perhaps rounded to `dtype` on the way."""
        inputs, quantized = self.normed(eps).inputs, isinstance(self.weight, Int8)
        weight = self.weight.integers(inputs.dtype) if quantized else self.weight
        multiply = functools.partial(
            jnp.einsum, precision=backend.precision(inputs.dtype), preferred_element_type=dtype
        )
        if 1 < len(inputs) <= _CPU_FEW_ROWS and not backend.on_gpu():
            # XLA's CPU product repacks its right operand, so make that the small one, and stop XLA from swapping back.
            product = lax.optimization_barrier(multiply("oi,ir->or", weight, lax.optimization_barrier(inputs.T))).T
        else:
            product = multiply("ri,oi->ro", inputs, weight)
        product = product.astype(jnp.float32) * self.weight.scales if quantized else product.astype(jnp.float32)
        return product if self.bias is None else product + self.bias

    def blocks(
        self, row_block: Array, firsts: list[Array], has_output: Array, eps: float, tiles: Tiles, split: Any = 0
    ) -> list[Array]:
        """In a kernel: a float32 [rows, outputs] block from each of the weight's rows `firsts`, over one split."""
        (rows, fan_in), dtype, quantized = self.inputs.shape, self.inputs.dtype, isinstance(self.weight, Int8)
        words = self.weight.words if quantized else self.weight
        row, has_row = backend.block(row_block, tiles.rows, rows)
        outputs, width = [pl.ds(first, tiles.outputs) for first in firsts], words.shape[1]

        def accumulate(index: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            parts, gram = sums
            span, has_input = backend.block(index, tiles.inputs, width)
            loaded = [backend.load(words.at[each, span], has_output[:, None] & has_input[None, :]) for each in outputs]
            planes = zip(*(widen(each, dtype) for each in loaded), strict=True) if quantized else [loaded]
            for plane, weights in enumerate(planes):
                columns = pl.ds(span.start + plane * width, tiles.inputs)
                inputs = backend.load(self.inputs.at[row, columns], has_row[:, None] & has_input[None, :])
                gain = None
                if self.gain is not None:
                    # The norm never touches the inputs, so they go straight from memory to the tensor cores:
                    # the gain scales the weights, and the sums of squares are the diagonal of a product.
                    gram += backend.dot(inputs, inputs, transpose_b=True)
                    gain = backend.load(self.gain.at[columns], has_input).astype(dtype)[None, :]
                parts = [
                    part + backend.dot(weight if gain is None else weight * gain, inputs, transpose_b=True)
                    for part, weight in zip(parts, weights, strict=True)
                ]
            return parts, gram

        def by_output(ref: Any) -> list[Array]:
            return [backend.load(ref.at[each], has_output).astype(jnp.float32)[None, :] for each in outputs]

        # Loaded first, so that the loop hides their latency.
        scales = by_output(self.weight.scales) if quantized else None
        biases = None if self.bias is None else by_output(self.bias)
        turns = pl.cdiv(width, tiles.inputs)
        bounds = (0, turns) if tiles.splits == 1 else (lax.div(s * turns, tiles.splits) for s in (split, split + 1))
        parts = [jnp.zeros((tiles.outputs, tiles.rows), jnp.float32) for _ in outputs]
        parts, gram = lax.fori_loop(*bounds, accumulate, (parts, jnp.zeros((tiles.rows, tiles.rows), jnp.float32)))
        parts = [part.T for part in parts]
        if self.gain is not None:
            index = jnp.arange(tiles.rows)
            squares = jnp.where(index[:, None] == index[None, :], gram, 0.0).sum(axis=1)
            parts = [part * lax.rsqrt(squares / fan_in + eps)[:, None] for part in parts]
        if scales is not None:
            parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
        if biases is not None:
            parts = [part + bias * (split == 0) for part, bias in zip(parts, biases, strict=True)]
        return parts
