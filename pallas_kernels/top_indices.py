"""The places of each row's highest scores, exactly, and without sorting.

A long row is cut into groups of neighbours. Its best k scores lie within the k groups whose own best are highest, so
two short selections do for one long one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int32

from pallas_kernels import backend
from pallas_kernels.backend import Ref

# Below the rank of every score.
ABSENT = -(2**31)
_MOST_UNGROUPED = 4096
_TILE_SIZE = 8192


def ranks_of(scores: Array) -> Array:
    """Integers that order as the float32 scores do, and are equal for the two zeros."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, -(bits & (2**31 - 1)), bits)


def top_indices(
    ranks: Int32[Array, "rows width"], sizes: Int32[Array, " rows"], count: int
) -> Int32[Array, "rows count"]:
    """Of each row's first `sizes`, in rising order and padded with -1. Ties go to the earlier place."""
    rows, width = ranks.shape
    group = 1 if width <= max(_MOST_UNGROUPED, 4 * count) else 2 ** int(math.log2(width / count) / 2)
    if group == 1:
        return _select(ranks, sizes, None, count, 1)
    groups, tile = pl.cdiv(width, group), max(_TILE_SIZE // group, 1)
    tops = backend.launch(
        functools.partial(_tops_kernel, group=group, tile=tile),
        jax.ShapeDtypeStruct((rows, groups), jnp.int32),
        name="group_tops",
        grid=(rows, pl.cdiv(groups, tile)),
        warps=8,
    )(ranks, sizes)
    return _select(ranks, sizes, _select(tops, pl.cdiv(sizes, group), None, count, 1), count, group)


def _tops_kernel(ranks_ref: Ref, sizes_ref: Ref, tops_ref: Ref, *, group: int, tile: int) -> None:
    row, first = pl.program_id(0), pl.program_id(1) * tile

    @pl.when(first * group < sizes_ref[row])
    def reduce() -> None:
        groups = first + jnp.arange(tile)
        places = groups[:, None] * group + jnp.arange(group)[None, :]
        tops = backend.load(ranks_ref.at[row, places], places < sizes_ref[row], ABSENT).max(axis=1)
        backend.store(tops_ref.at[row, groups], tops, mask=groups < tops_ref.shape[1])


def _select(ranks: Array, sizes: Array, groups: Array | None, count: int, group: int) -> Array:
    block = pl.next_power_of_2(ranks.shape[1] if groups is None else count * group)
    return backend.launch(
        functools.partial(_select_kernel, block=block, group=group),
        jax.ShapeDtypeStruct((len(ranks), count), jnp.int32),
        name="top_indices",
        grid=(len(ranks),),
        warps=min(max(block // 512, 1), 16),
    )(ranks, sizes, groups)


def _select_kernel(ranks_ref: Ref, sizes_ref: Ref, groups_ref: Ref, output_ref: Ref, *, block: int, group: int) -> None:
    """One row, or its listed groups, held in registers."""
    row, count = pl.program_id(0), output_ref.shape[1]
    size = sizes_ref[row]

    @pl.when(size <= count)
    def take_all() -> None:
        places = jnp.arange(pl.next_power_of_2(count))
        backend.store(output_ref.at[row, places], jnp.where(places < size, places, -1), mask=places < count)

    @pl.when(size > count)
    def take_best() -> None:
        places = jnp.arange(block)
        if groups_ref is not None:
            listed = lax.div(places, group)
            places = backend.load(groups_ref.at[row, listed], listed < count, -1) * group + lax.rem(places, group)
        ranks = backend.load(ranks_ref.at[row, places], (places >= 0) & (places < size), ABSENT)

        def settle(bit: Array, cut: Array) -> Array:
            higher = cut + (jnp.int32(1) << (31 - bit))  # The first step wraps round to 0.
            return lax.select((ranks >= higher).astype(jnp.int32).sum() >= count, higher, cut)

        cut = lax.fori_loop(0, 32, settle, jnp.int32(ABSENT))
        above, tied = (ranks > cut).astype(jnp.int32), (ranks == cut).astype(jnp.int32)
        room, ties = count - above.sum(), jnp.cumsum(tied)
        taken = (ranks > cut) | ((ranks == cut) & (ties <= room))
        slots = jnp.where(taken, jnp.cumsum(above) + jnp.minimum(ties, room) - 1, count)
        backend.store(output_ref.at[row, slots], places, mask=taken)
