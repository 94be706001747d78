"""The likeliest few tokens of each row, without sorting the vocabulary.

Column c falls in bucket `c % buckets`, and only a bucket's best can be chosen. So the first choice is exact, and with
some hundreds of buckets a later one is seldom lost. Neighbouring ids, such as the digits, never hide each other.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

_MAX_BUCKETS = 1024
_TILE_BUCKETS = 32  # One cache line of float32.
_HUGE = 1e30  # Stands for infinity, so that differences stay numbers.
_LOG2_E = math.log2(math.e)


@jax.jit(static_argnames=("count", "skip", "implementation"))
def top_tokens(
    logits: Float[Array, "batch rows width"],
    ids: Int32[Array, " width"] | None,
    count: int,
    *,
    skip: int = 0,
    implementation: Implementation = None,
) -> tuple[Int32[Array, "batch rows-skip count"], Float32[Array, "batch rows-skip count"]]:
    """Tokens and their log-probabilities, best first, for each row after the first `skip`. `count` is a power of 2.

    `ids` names each column's token. From the first column that repeats the first or the previous id, all is padding.
    A place with no token to hold has log-probability -inf. NaN logits count as -inf.
    """
    _, rows, width = logits.shape
    if not 0 <= skip < rows:
        raise ValueError(f"skip must leave at least one of the {rows} rows, not {skip}")
    if ids is not None and ids.shape != (width,):
        raise ValueError(f"logits of shape {logits.shape} need ids of shape {(width,)}, not {ids.shape}")
    if count != pl.next_power_of_2(count) or not 1 <= count <= _TILE_BUCKETS:
        raise ValueError(f"count must be a power of 2 up to {_TILE_BUCKETS}, not {count}")
    depth = pl.next_power_of_2(pl.cdiv(width, _MAX_BUCKETS))
    buckets = pl.cdiv(width, depth * _TILE_BUCKETS) * _TILE_BUCKETS
    used = None if ids is None else _unpadded_width(ids)
    choose = _triton if backend.uses_triton(implementation) else _reference
    return choose(logits, ids, used, count=count, skip=skip, depth=depth, buckets=buckets)


def _unpadded_width(ids: Array) -> Array:
    column = jnp.arange(len(ids))
    repeats = (column > 0) & ((ids == ids[0]) | (ids == ids.at[jnp.maximum(column - 1, 0)].get(mode="clip")))
    return jnp.where(repeats, column, len(ids)).min(keepdims=True)


def _summarise(tile: Array) -> tuple[Array, Array, Array]:
    """For a tile of shape [depth, buckets], each bucket's top, its level, and the sum of exp(logit - top)."""
    tile = tile.astype(jnp.float32)
    tile = jnp.where(tile > -_HUGE, jnp.minimum(tile, _HUGE), -_HUGE)
    tops = tile.max(axis=0)
    gaps = tile - tops[None, :]
    levels = jnp.where(gaps < 0, len(tile) - 1.0, jnp.arange(len(tile)).astype(jnp.float32)[:, None]).min(axis=0)
    return tops, levels.astype(jnp.int32), jnp.exp2(gaps * _LOG2_E).sum(axis=0)


def _best_buckets(tops: Array, sums: Array, count: int) -> tuple[Array, Array, Array]:
    """The best `count` buckets, the row's top, and the log of its sum of exp(logit - top)."""
    top, place = tops.max(), jnp.arange(count)
    gaps = jnp.abs(top - tops)
    # A gap's bits sort as it does, and are finest near the top. With the bucket in the low bits, keys are distinct.
    keys = lax.bitcast_convert_type(gaps, jnp.int32) & -_MAX_BUCKETS | jnp.arange(len(tops))

    def turn(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, floor = carry
        # The keys below `floor` wrap round to the far end.
        key = floor + (keys - floor).astype(jnp.uint32).min().astype(jnp.int32)
        return jnp.where(place == index, key, chosen), key + 1

    chosen, _ = lax.fori_loop(0, count, turn, (place, jnp.int32(0)))
    return chosen & _MAX_BUCKETS - 1, top, jnp.log((sums * jnp.exp2(-gaps * _LOG2_E)).sum())


def _choose(
    read: Callable[[int, Array], Array], name: Callable[[Array], Array] | None, buckets: int, size: int, count: int
) -> tuple[Array, Array]:
    """One row's result. `read(part, buckets)` gives a part of their summaries, and `name` turns columns to tokens."""
    every = jnp.arange(size)
    best, top, log_total = _best_buckets(read(0, every), read(2, every), count)
    tops, tokens = read(0, best), read(1, best) * buckets + best
    present = tops > -_HUGE
    tokens = jnp.where(present, tokens, 0)
    if name is not None:
        tokens, place = name(tokens), jnp.arange(count)
        repeats = (tokens[:, None] == tokens[None, :]) & (place[:, None] > place[None, :])
        present &= repeats.astype(jnp.int32).max(axis=1) == 0
    return tokens, jnp.where(present, tops - top - log_total, -jnp.inf)


def _reference(
    logits: Array, ids: Array | None, used: Array | None, *, count: int, skip: int, depth: int, buckets: int
) -> tuple[Array, Array]:
    def one(row: Array) -> tuple[Array, Array]:
        row = row if used is None else jnp.where(jnp.arange(len(row)) < used, row, -jnp.inf)
        summary = _summarise(jnp.pad(row, (0, depth * buckets - len(row)), constant_values=-jnp.inf).reshape(depth, -1))
        name = None if ids is None else ids.__getitem__
        return _choose(lambda part, at: summary[part][at], name, buckets, buckets, count)

    # A request at a time, so that a CPU's temporaries stay in its cache.
    return lax.map(lambda rows: jax.vmap(one)(rows[skip:]), logits)


def _summary_kernel(logits_ref: Ref, used_ref: Ref, *outputs: Ref, skip: int, depth: int) -> None:
    (tile, row, batch), buckets = map(pl.program_id, range(3)), outputs[0].shape[-1]
    own = tile * _TILE_BUCKETS + jnp.arange(_TILE_BUCKETS)
    columns = jnp.arange(depth)[:, None] * buckets + own[None, :]
    present = columns < (logits_ref.shape[-1] if used_ref is None else used_ref[0])
    summary = _summarise(backend.load(logits_ref.at[batch, row + skip, columns], present, -jnp.inf))
    for ref, part in zip(outputs, summary, strict=True):
        ref[batch, row, own] = part


def _choice_kernel(summary_refs: tuple[Ref, ...], ids_ref: Ref, tokens_ref: Ref, log_probs_ref: Ref) -> None:
    row, batch, buckets = pl.program_id(0), pl.program_id(1), summary_refs[0].shape[-1]

    def read(part: int, at: Array) -> Array:
        return backend.load(summary_refs[part].at[batch, row, at], at < buckets, 0 if part else -_HUGE)

    name = None if ids_ref is None else ids_ref.__getitem__
    result = _choose(read, name, buckets, pl.next_power_of_2(buckets), tokens_ref.shape[-1])
    tokens_ref[batch, row], log_probs_ref[batch, row] = result


def _triton(
    logits: Array, ids: Array | None, used: Array | None, *, count: int, skip: int, depth: int, buckets: int
) -> tuple[Array, Array]:
    batch, rows = len(logits), logits.shape[1] - skip

    def arrays(size: int, *dtypes: DTypeLike) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct((batch, rows, size), dtype) for dtype in dtypes)

    summary = backend.launch(
        functools.partial(_summary_kernel, skip=skip, depth=depth),
        arrays(buckets, jnp.float32, jnp.int32, jnp.float32),
        name="summarise_buckets",
        grid=(buckets // _TILE_BUCKETS, rows, batch),
        warps=min(max(depth // 32, 1), 8),
    )(logits, used)
    outputs = arrays(count, jnp.int32, jnp.float32)
    return backend.launch(_choice_kernel, outputs, name="top_tokens", grid=(rows, batch), warps=1)(summary, ids)
