"""A mixture of gated MLPs, in which only the chosen experts are read or computed."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.product import Product
from pallas_kernels.tiles import Tiles


def mix_experts(
    inputs: Float[Array, "rows hidden"],
    gate_up: Float[Array, "experts two_widths hidden"],
    down: Float[Array, "experts hidden width"],
    chosen: Int32[Array, "rows top"],
    weights: Float[Array, "rows top"],
    *,
    limit: float = float("inf"),
    implementation: Implementation = None,
) -> Float32[Array, "rows hidden"]:
    """Each row's weighted sum of `down @ (silu(min(gate, limit)) * clip(up, -limit, limit))` over its experts.

    A choice that names no expert, such as -1, costs nothing and adds nothing.
    """
    (rows, hidden), (experts, _, width), top = inputs.shape, down.shape, chosen.shape[-1]
    checks.shapes(gate_up=(gate_up, (experts, 2 * width, hidden)), down=(down, (experts, hidden, width)))
    checks.shapes(chosen=(chosen, (rows, top)), weights=(weights, (rows, top)))
    checks.one_dtype(inputs, gate_up, down)
    return _mix(inputs, gate_up, down, chosen, weights, limit, backend.uses_triton(implementation))


class _Seating(NamedTuple):
    """The choices, gathered into blocks that have one expert each."""

    seats: Array  # Of each choice.
    owners: Array  # Of each block. The idle ones come last, and have an expert past the last.

    @classmethod
    def of(cls, chosen: Array, experts: int, block: int) -> "_Seating":
        wanted = chosen[:, None] == jnp.arange(experts)
        arrivals = jnp.cumsum(wanted, axis=0, dtype=jnp.int32)
        blocks = pl.cdiv(arrivals[-1], block)
        ends = jnp.cumsum(blocks)
        most = min(len(chosen), experts + max(len(chosen) - experts, 0) // block)
        seats = jnp.where(wanted, (ends - blocks) * block + arrivals - 1, most * block).min(axis=1)
        return cls(seats, (jnp.arange(most)[:, None] >= ends).sum(axis=1, dtype=jnp.int32))


@jax.jit(static_argnames=("limit", "triton"))
def _mix(
    inputs: Array, gate_up: Array, down: Array, chosen: Array, weights: Array, limit: float, triton: bool
) -> Array:
    experts, top = len(down), chosen.shape[1]
    roomy = inputs.dtype == jnp.bfloat16 and not backend.small_shared_memory()
    # Twice an even share, so that few experts need a second block, which would read their weights again.
    block = backend.block_size(2 * chosen.size // experts, 128 if roomy or not triton else 32)
    block = block if triton else min(block, len(inputs))
    seats, owners = _Seating.of(chosen.ravel(), experts, block)
    sitters = jnp.zeros(len(owners) * block, jnp.int32).at[seats].set(jnp.arange(chosen.size) // top, mode="drop")
    seated = inputs.at[sitters].get(mode="clip")
    if triton:
        tiles = Tiles(64, 128 if block <= 32 else 64, 4, 4, block) if roomy else Tiles(32, 32, 4, 2, block)
        outputs = _triton(_triton(seated, gate_up, owners, limit, tiles), down, owners, None, tiles)
    else:
        outputs = _reference(seated, gate_up, down, owners, limit)
    shares = outputs.at[seats.reshape(chosen.shape)].get(mode="clip").astype(jnp.float32) * weights[..., None]
    return jnp.where(checks.within(chosen, experts)[..., None], shares, 0).sum(axis=1)


def _gated(gate: Array, up: Array, limit: float) -> Array:
    # A kernel's minimum and maximum would turn NaN into the limit.
    gate, up = (jnp.where(each > limit, limit, each) for each in (gate, up))
    return gate * lax.logistic(gate) * jnp.where(up < -limit, -limit, up)


def _reference(seated: Array, gate_up: Array, down: Array, owners: Array, limit: float) -> Array:
    def compute(block: Array, blocks: Array) -> Array:
        both = Product(blocks[block], gate_up[owners[block]], None, None).whole(0, jnp.float32)
        gate, up = jnp.split(both, 2, axis=1)
        inner = _gated(gate, up, limit).astype(blocks.dtype)
        return blocks.at[block].set(
            Product(inner, down[owners[block]], None, None).whole(0, jnp.float32).astype(blocks.dtype)
        )

    blocks = seated.reshape(len(owners), -1, seated.shape[1])
    return lax.fori_loop(0, (owners < len(down)).sum(), compute, blocks).reshape(seated.shape)


def _kernel(inputs: Ref, weights: Ref, owners: Ref, output_ref: Ref, *, limit: float | None, tiles: Tiles) -> None:
    """One block of outputs for one block of seats. With a limit, the product is the gated one."""
    (seats, size), output_block, block = output_ref.shape, pl.program_id(0), pl.program_id(1)
    halves = 1 if limit is None else 2
    first_row = owners[block] * halves * size

    @pl.when(first_row < len(weights))
    def compute() -> None:
        output, has_output = backend.block(output_block, tiles.outputs, size)
        firsts = [first_row + output.start + half * size for half in range(halves)]
        parts = Product(inputs, weights, None, None).blocks(block, firsts, has_output, 0.0, tiles)
        result = parts[0] if limit is None else _gated(parts[0], parts[1], limit)
        place = backend.block(block, tiles.rows, seats)[0], output
        present = jnp.broadcast_to(has_output[None, :], result.shape)
        backend.store(output_ref.at[place], result.astype(output_ref.dtype), mask=present)


def _triton(inputs: Array, weights: Array, owners: Array, limit: float | None, tiles: Tiles) -> Array:
    size = weights.shape[1] // (1 if limit is None else 2)
    return backend.launch(
        functools.partial(_kernel, limit=limit, tiles=tiles),
        jax.ShapeDtypeStruct((len(inputs), size), inputs.dtype),
        name="experts",
        grid=(pl.cdiv(size, tiles.outputs), len(owners)),
        warps=tiles.warps,
        stages=tiles.stages,
    )(inputs, weights.reshape(-1, weights.shape[2]), owners)
