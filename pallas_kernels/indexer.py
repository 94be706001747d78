"""Chooses the entries that each row will attend to."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.entries import PagedEntries, Places, sweep
from pallas_kernels.top_indices import ABSENT, ranks_of, top_indices

_REFERENCE_KEYS = 256
# A long chunk's rows take turns, so that their scores for a whole table need no more than 512 MiB.
_MOST_SCORES = 2**27


class _Tiles(NamedTuple):
    rows: int
    keys: int
    splits: int
    warps: int
    stages: int


def choose_entries(
    queries: Float[Array, "batch new heads dim"],
    weights: Float[Array, "batch new heads"],
    entries: PagedEntries,
    count: int,
    *,
    implementation: Implementation = None,
) -> Int32[Array, "batch new count"]:
    """The numbers of each row's `count` best visible entries, in rising order and padded with -1.

    An entry scores the float32 sum over heads of weight * relu(query . entry). Ties go to the earlier entry.
    """
    checks.shapes(weights=(weights, queries.shape[:3]))
    entries.check(queries)
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    most = jnp.minimum(entries.committed[:, None] + entries.new.shape[1], entries.capacity)
    entries = entries._replace(visible=jnp.clip(entries.visible, 0, most))
    choose = _triton if backend.uses_triton(implementation) else _reference
    return choose(queries, weights.astype(jnp.float32), entries, count)


@jax.jit(static_argnames="count")
def _reference(queries: Array, weights: Array, entries: PagedEntries, count: int) -> Array:
    """Keeps the best so far, so its cost follows the longest sequence and not the table's width."""
    shape, size = (*queries.shape[:2], count), max(count, _REFERENCE_KEYS)

    def absorb(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.broadcast_to(block * size + jnp.arange(size), (*shape[:2], size))
        keys, precision = entries.gather(numbers[:, 0]), backend.precision(queries.dtype)
        products = jnp.einsum("bnhd,bkd->bnhk", queries, keys, precision=precision, preferred_element_type=jnp.float32)
        scores = (jnp.maximum(products, 0) * weights[..., None]).sum(axis=2)
        ranks = jnp.where(numbers < entries.visible[..., None], ranks_of(scores), ABSENT)
        ranks, kept = lax.top_k(jnp.concatenate([best[0], ranks], axis=-1), count)
        return ranks, jnp.take_along_axis(jnp.concatenate([best[1], numbers], axis=-1), kept, axis=-1)

    # -1 is the highest unsigned number, so it sorts last.
    nothing = jnp.full(shape, ABSENT, jnp.int32), jnp.full(shape, -1, jnp.int32)
    _, numbers = lax.fori_loop(0, pl.cdiv(entries.visible.max(), size), absorb, nothing)
    return jnp.sort(numbers.astype(jnp.uint32)).astype(jnp.int32)


def _kernel(queries_ref: Ref, weights_ref: Ref, entries: PagedEntries, ranks_ref: Ref, *, tiles: _Tiles) -> None:
    """A few rows against one split of the entries. What a row cannot see is left unwritten, or holds anything."""
    (_, new, heads, dim), (block, split, sequence) = queries_ref.shape, map(pl.program_id, range(3))
    head, channels = jnp.arange(backend.block_size(heads, 2**30)), backend.block_size(dim, 2**30)
    # Rows past the last repeat it.
    rows = [jnp.minimum(block * tiles.rows + each, new - 1) for each in range(tiles.rows)]
    queries = [Places((sequence, row), (head,), head < heads).load(queries_ref, 0, channels) for row in rows]
    weights = [backend.load(weights_ref.at[sequence, row, head], head < heads) for row in rows]
    visible = functools.reduce(jnp.maximum, [entries.visible[sequence, row] for row in rows])
    committed, layer = jnp.minimum(entries.committed[sequence], visible), entries.layer[0]

    def numbers(block: Array) -> Array:
        return block * tiles.keys + jnp.arange(tiles.keys)

    def in_pages(block: Array) -> Places:
        return Places((layer,), entries.in_pages(sequence, numbers(block)), numbers(block) < committed)

    def in_new(block: Array) -> Places:
        return Places((sequence,), (numbers(block),), numbers(block) < visible - committed)

    def score(ref: Ref, first: Array | int, block: Array, places: Places, _: None) -> None:
        keys = places.load(ref, 0, channels)
        for row, query, weight in zip(rows, queries, weights, strict=True):
            scores = (jnp.maximum(backend.dot(keys, query, transpose_b=True), 0.0) * weight[None, :]).sum(axis=1)
            backend.store(ranks_ref.at[sequence, row, first + numbers(block)], ranks_of(scores), mask=places.present)

    sources = (entries.pages, in_pages, 0, committed), (entries.new, in_new, committed, visible)
    for ref, find, first, end in sources:
        start, stop = (lax.div(pl.cdiv(end - first, tiles.keys) * each, tiles.splits) for each in (split, split + 1))
        sweep(find, functools.partial(score, ref, first), start, stop, None)


def _choose_tiles(queries: Array, capacity: int) -> _Tiles:
    batch, new, heads, dim = queries.shape
    roomy = queries.dtype == jnp.bfloat16 and heads * dim <= 8192 and not backend.small_shared_memory()
    rows, keys, warps, stages = (min(new, 4), 64, 4, 3) if roomy else (1, 32, 4, 1)
    splits = min(2 * backend.MULTIPROCESSORS // (batch * pl.cdiv(new, rows)), capacity // (4 * keys))
    return _Tiles(rows, keys, max(splits, 1), warps, stages)


@jax.jit(static_argnames="count")
def _triton(queries: Array, weights: Array, entries: PagedEntries, count: int) -> Array:
    (batch, new, _, _), width = queries.shape, pl.cdiv(entries.capacity, 16) * 16

    def choose(rows: tuple[Array, Array, Array]) -> Array:
        (queries, weights, visible), tiles = rows, _choose_tiles(rows[0], width)
        ranks = backend.launch(
            functools.partial(_kernel, tiles=tiles),
            jax.ShapeDtypeStruct((*visible.shape, width), jnp.int32),
            name="score_entries",
            grid=(pl.cdiv(visible.shape[1], tiles.rows), tiles.splits, batch),
            warps=tiles.warps,
            stages=tiles.stages,
        )(queries, weights, entries._replace(visible=visible))
        return top_indices(ranks.reshape(-1, width), visible.ravel(), count).reshape(batch, -1, count)

    rows, size = (queries, weights, entries.visible), max(_MOST_SCORES // (batch * width), 1)
    if size >= new:
        return choose(rows)

    def in_turns(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0), (0, -new % size), *[(0, 0)] * (array.ndim - 2)])
        return array.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    return lax.map(choose, jax.tree.map(in_turns, rows)).swapaxes(0, 1).reshape(batch, -1, count)[:, :new]
