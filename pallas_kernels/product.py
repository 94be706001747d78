"""The product of a few rows with a large weight, which every linear op starts from."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import backend, checks
from pallas_kernels.int8 import Int8
from pallas_kernels.norm import rms_norm
from pallas_kernels.packed import Packed
from pallas_kernels.tiles import Tiles, launch_bound
from pallas_kernels.weights import Weight, form_of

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
        checks.shapes(weight=(weight, (fan_out, fan_in)), gain=(gain, (fan_in,)), bias=(bias, (fan_out,)))
        if inputs.dtype != (dtype := form_of(weight).takes(inputs.dtype)):
            raise ValueError(f"inputs are {inputs.dtype} but the weight is {dtype}")
        return x._replace(inputs=inputs.reshape(math.prod(inputs.shape[:-1]), fan_in))

    def normed(self, eps: float) -> Self:
        """The same product, with its norm already applied."""
        return self if self.gain is None else self._replace(inputs=rms_norm(self.inputs, self.gain, eps), gain=None)

    def for_kernel(self, eps: float) -> Self:
        """Leaves the norm to the kernel only where that is faster."""
        fused = launch_bound(len(self.inputs), self.weight) and not isinstance(self.weight, Packed)
        return self if fused else self.normed(eps)

    def whole(self, eps: float, dtype: DTypeLike) -> Array:
        """By XLA, in float32 but perhaps rounded to `dtype` on the way."""
        inputs, weight = self.normed(eps).inputs, self.weight
        if isinstance(weight, Int8 | Packed):  # Or XLA makes every layer's plain copy at the start, and holds them all.
            inputs, weight = lax.optimization_barrier((inputs, weight))
        weight, scales = form_of(weight).matrix(inputs.dtype)
        multiply = functools.partial(
            jnp.einsum, precision=backend.precision(inputs.dtype), preferred_element_type=dtype
        )
        if len(inputs) <= _CPU_FEW_ROWS and not backend.on_gpu():
            # XLA's CPU product repacks its right operand, so make that the small one, and stop XLA from swapping back.
            product = lax.optimization_barrier(multiply("oi,ir->or", weight, lax.optimization_barrier(inputs.T))).T
        else:
            product = multiply("ri,oi->ro", inputs, weight)
        product = product.astype(jnp.float32) if scales is None else product.astype(jnp.float32) * scales
        return product if self.bias is None else product + self.bias

    def blocks(
        self, row_block: Array, firsts: list[Array], has_output: Array, eps: float, tiles: Tiles, split: Any = 0
    ) -> list[Array]:
        """In a kernel: a float32 [rows, outputs] block from each of the weight's rows `firsts`, over one split."""
        (rows, fan_in), weight = self.inputs.shape, form_of(self.weight)
        row, has_row = backend.block(row_block, tiles.rows, rows)
        outputs = [pl.ds(first, tiles.outputs) for first in firsts]

        def accumulate(turn: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            (parts, gram), step = sums, turn * tiles.splits + split
            busy, step = (step < steps, jnp.minimum(step, steps - 1)) if steps % tiles.splits else (True, step)
            loaded = [weight.tiles(each, has_output, step, tiles.inputs, self.inputs.dtype) for each in outputs]
            for (columns, has_input), *weights in zip(weight.columns(step, tiles.inputs), *loaded, strict=True):
                inputs = backend.load(self.inputs.at[row, columns], has_row[:, None] & has_input[None, :] & busy)
                if self.gain is not None:
                    # The norm never touches the inputs, so they go straight from memory to the tensor cores:
                    # the gain scales the weights, and the sums of squares are the diagonal of a product.
                    gram += backend.dot(inputs, inputs, transpose_b=True)
                    gain = backend.load(self.gain.at[columns], has_input).astype(inputs.dtype)
                    weights = [each * gain[None, :] for each in weights]
                parts = [p + backend.dot(w, inputs, transpose_b=True) for p, w in zip(parts, weights, strict=True)]
            return parts, gram

        def finisher(output: Any) -> Callable[[Array], Array]:
            """Loads what follows the loop now, so that the loop hides the wait."""
            bias = None if self.bias is None else backend.load(self.bias.at[output], has_output).astype(jnp.float32)
            scales, listed = weight.corrections(output, has_output)

            def finish(part: Array) -> Array:
                part = part if scales is None else part * scales[:, None]
                if listed is not None:
                    part += self._exceptions(row, has_row, listed, tiles.outputs, split == 0)
                return part.T if bias is None else part.T + bias[None, :] * (split == 0)

            return finish

        finishers, steps = [finisher(output) for output in outputs], weight.steps(tiles.inputs)
        # Every split takes as many turns, some of them idle: with bounds that vary, ptxas serialises the products.
        turns = pl.cdiv(steps, tiles.splits)
        parts = [jnp.zeros((tiles.outputs, tiles.rows), jnp.float32) for _ in outputs]
        parts, gram = lax.fori_loop(0, turns, accumulate, (parts, jnp.zeros((tiles.rows, tiles.rows), jnp.float32)))
        if self.gain is not None:
            index = jnp.arange(tiles.rows)
            squares = jnp.where(index[:, None] == index[None, :], gram, 0.0).sum(axis=0)
            parts = [part * lax.rsqrt(squares / fan_in + eps)[None, :] for part in parts]
        return [finish(part) for finish, part in zip(finishers, parts, strict=True)]

    def _exceptions(self, row: Any, has_row: Array, listed: tuple[Array, ...], size: int, wanted: Any) -> Array:
        """The product with a sparse matrix, as a dense one over just the columns that it uses."""
        (outputs, columns, values), rows = listed, row.start + jnp.arange(row.size)
        inputs = backend.load(self.inputs.at[rows[:, None], columns[None, :]], has_row[:, None] & wanted)
        weights = jnp.where((outputs[None, :] == jnp.arange(size)[:, None]) & wanted, values[None, :], 0.0)
        return backend.dot(weights.astype(inputs.dtype), inputs, transpose_b=True)
