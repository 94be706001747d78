"""Attention in which every head reads the same rows as both key and value: a window of tokens, and entries."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.entries import PagedEntries, Places, sweep
from pallas_kernels.merge import merge_attention, merge_pair
from pallas_kernels.running_softmax import NO_SCORE, RunningSoftmax

_REFERENCE_KEYS = 128


class Window(NamedTuple):
    """The latest committed tokens. Position p of sequence b is at `ring[layer, slots[b], p % size]`."""

    ring: Any  # [layers, slots, size, dim]
    layer: Any  # [1]
    slots: Any  # [batch]
    lengths: Any  # [batch]


class _Operands(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    queries: Any
    keys: Any
    counts: Any
    sinks: Any
    window: Window
    entries: PagedEntries | None
    chosen: Any


class _Tiles(NamedTuple):
    heads: int
    keys: int
    channels: int  # Of the output. A program's share of a wider one would not fit in its registers.
    splits: int
    stages: int


def latent_attention(
    queries: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch most dim"],
    counts: Int32[Array, " batch"],
    sinks: Float[Array, " heads"],
    window: Window,
    entries: PagedEntries | None = None,
    chosen: Int32[Array, "batch new top"] | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"]]:
    """Returns the output and the natural-log LSE, from one float32 softmax with a scale of dim ** -0.5.

    `keys` follow the committed tokens in order, and the queries are those of the last of them. A query sees its
    head's sink, which is a score with no value; its own key and those just before it, as many in all as the ring
    holds; and its visible entries, or just those among them that are `chosen`, where -1 pads.
    A row past its count of keys gives (0, -inf). What no query sees may hold anything, NaN included.
    """
    batch, new, heads, dim = queries.shape
    checks.shapes(
        keys=(keys, (batch, max(keys.shape[1], new), dim)),
        counts=(counts, (batch,)),
        sinks=(sinks, (heads,)),
        ring=(window.ring, (*window.ring.shape[:3], dim)),
        layer=(window.layer, (1,)),
        slots=(window.slots, (batch,)),
        lengths=(window.lengths, (batch,)),
        chosen=(chosen, (batch, new, 0 if chosen is None else chosen.shape[-1])),
    )
    checks.one_dtype(queries, keys, window.ring)
    if entries is not None:
        entries.check(queries)
    elif chosen is not None:
        raise ValueError("chosen has no meaning without entries")
    attend = _triton if backend.uses_triton(implementation) else _reference
    return attend(_Operands(queries, keys, counts, sinks.astype(jnp.float32), window, entries, chosen))


@jax.jit
def _reference(x: _Operands) -> tuple[Array, Array]:
    """Loops over just the entries in use, so its cost follows the longest sequence and not the table's width."""
    (batch, new, _, dim), (ring, layer, slots, lengths), entries = x.queries.shape, x.window, x.entries
    size, index = ring.shape[2], jnp.arange(x.keys.shape[1])
    rows = index[-new:, None]
    einsum = functools.partial(jnp.einsum, precision=backend.precision(ring.dtype), preferred_element_type=jnp.float32)

    def absorb(merged: tuple[Array, Array], keys: Array, visible: Array) -> tuple[Array, Array]:
        """The keys are the same for all rows, or else they have an axis for the row."""
        axes, seen = ("bkd", visible.any(axis=1)) if keys.ndim == 3 else ("bnkd", visible)
        keys, visible = jnp.where(seen[..., None], keys, 0), visible[:, :, None]
        scores = jnp.where(visible, einsum(f"bnhd,{axes}->bnhk", x.queries, keys) * dim**-0.5, -jnp.inf)
        lse = jax.nn.logsumexp(scores, axis=-1)
        weights = jnp.where(visible, jnp.exp(scores - lse[..., None]), 0).astype(keys.dtype)
        return merge_pair(merged, (einsum(f"bnhk,{axes}->bnhd", weights, keys), lse))

    real = rows < x.counts[:, None, None]
    merged = jnp.zeros(x.queries.shape, jnp.float32), jnp.where(real, x.sinks, -jnp.inf)
    merged = absorb(merged, x.keys, real & checks.within(rows - index, size))
    age = ((lengths[:, None] - 1 - jnp.arange(size)) % size + 1)[:, None]
    in_window = real & (age <= lengths[:, None, None]) & (age + rows < size)
    merged = absorb(merged, ring.at[layer[0], slots].get(mode="clip"), in_window)

    def absorb_entries(block: Array, merged: tuple[Array, Array]) -> tuple[Array, Array]:
        assert entries is not None
        numbers = block * _REFERENCE_KEYS + jnp.arange(_REFERENCE_KEYS)
        if x.chosen is None:
            keys = entries.gather(jnp.tile(numbers, (batch, 1)))
        else:
            numbers = jnp.take(x.chosen, numbers[: x.chosen.shape[2]], axis=2, fill_value=-1)
            keys = entries.gather(numbers.reshape(batch, -1)).reshape(*numbers.shape, dim)
        return absorb(merged, keys, real & checks.within(numbers, entries.visible[..., None]))

    if entries is not None:
        most = entries.visible.max() if x.chosen is None else x.chosen.shape[2]
        merged = lax.fori_loop(0, pl.cdiv(most, _REFERENCE_KEYS), absorb_entries, merged)
    return merged[0].astype(x.queries.dtype), merged[1]


class _Source(NamedTuple):
    """Blocks `first` to `last` of an array's keys."""

    ref: Ref
    find: Callable[[Array], Places]
    first: Any
    last: Any


def _window_sources(x: _Operands, sequence: Array, row: Array, size: int) -> list[_Source]:
    ring, layer, slots, lengths = x.window
    span, length, slot = ring.shape[2], lengths[sequence], jnp.clip(slots[sequence], 0, ring.shape[1] - 1)
    old, oldest_new = jnp.clip(span - 1 - row, 0, length), jnp.maximum(row + 1 - span, 0)

    def in_ring(block: Array) -> Places:
        back = block * size + jnp.arange(size)
        return Places((layer[0], slot), (lax.rem(length - 1 - back, span),), back < old)

    def in_keys(block: Array) -> Places:
        index = oldest_new + block * size + jnp.arange(size)
        return Places((sequence,), (index,), index <= row)

    blocks = pl.cdiv(old, size), pl.cdiv(row + 1 - oldest_new, size)
    return [_Source(ring, in_ring, 0, blocks[0]), _Source(x.keys, in_keys, 0, blocks[1])]


def _entry_sources(entries: PagedEntries, chosen: Ref, sequence: Array, query: Array, size: int) -> list[_Source]:
    committed, layer = entries.committed[sequence], entries.layer[0]
    visible = jnp.minimum(entries.visible[sequence, query], committed + entries.new.shape[1])
    spans = (0, jnp.minimum(committed, visible)), (committed, visible)

    def numbers(places: Array) -> Array:
        return (
            places if chosen is None else backend.load(chosen.at[sequence, query, places], places < chosen.shape[2], -1)
        )

    def among(each: Array, start: Any, end: Array) -> Array:
        return (each >= start) & (each < end)

    def blocks(start: Any, end: Array) -> tuple[Array, Array]:
        """Those that hold any entry from `start` to `end`."""
        if chosen is not None:
            places = jnp.arange(pl.next_power_of_2(chosen.shape[2]))
            wanted = among(numbers(places), start, end)
            start, end = jnp.where(wanted, places, len(places)).min(), jnp.where(wanted, places + 1, 0).max()
        return lax.div(jnp.int32(start), size), pl.cdiv(end, size) * (end > start)

    def in_pages(block: Array) -> Places:
        each = numbers(block * size + jnp.arange(size))
        return Places((layer,), entries.in_pages(sequence, each), among(each, *spans[0]))

    def in_new(block: Array) -> Places:
        each = numbers(block * size + jnp.arange(size))
        return Places((sequence,), (each - committed,), among(each, *spans[1]))

    return [_Source(entries.pages, in_pages, *blocks(*spans[0])), _Source(entries.new, in_new, *blocks(*spans[1]))]


def _kernel(x: _Operands, output_ref: Ref, lse_ref: Ref, *, tiles: _Tiles) -> None:
    """A block of one query's heads and of its output's channels, against one split of the keys."""
    (_, new, heads, dim), (block, sequence, split) = x.queries.shape, map(pl.program_id, range(3))
    parts, head_blocks = pl.cdiv(dim, tiles.channels), pl.cdiv(heads, tiles.heads)
    part, query = lax.rem(block, parts), lax.div(block, parts * head_blocks)
    head = lax.rem(lax.div(block, parts), head_blocks) * tiles.heads + jnp.arange(tiles.heads)
    row = query + x.keys.shape[1] - new
    real, own = row < x.counts[sequence], Places((sequence, query), (head,), head < heads)
    # Its own channels come first, and serve as the values.
    firsts = [lax.rem(part + each, parts) * tiles.channels for each in range(parts)]
    queries = [own.load(x.queries, first, tiles.channels) for first in firsts]

    def absorb(ref: Ref, _: Array, places: Places, softmax: RunningSoftmax) -> RunningSoftmax:
        keys = [places.load(ref, first, tiles.channels) for first in firsts]
        scores = functools.reduce(jnp.add, map(functools.partial(backend.dot, transpose_b=True), queries, keys))
        return softmax.weigh(scores, keys[0], places.present[None, :], dim**-0.5)

    has_sink = own.present & real & (split == 0)
    sinks = backend.load(x.sinks.at[head], has_sink, -jnp.inf) * math.log2(math.e)
    top = jnp.maximum(sinks, NO_SCORE)
    softmax = RunningSoftmax(top, backend.exp2(sinks - top), queries[0].astype(jnp.float32) * 0)

    sources = _window_sources(x, sequence, row, tiles.keys)
    sources += [] if x.entries is None else _entry_sources(x.entries, x.chosen, sequence, query, tiles.keys)
    counts = [jnp.maximum(source.last - source.first, 0) * real for source in sources]
    start, end = (lax.div(sum(counts) * each, tiles.splits) for each in (split, split + 1))
    for source, count in zip(sources, counts, strict=True):
        first, last = (source.first + jnp.clip(each, 0, count) for each in (start, end))
        softmax = sweep(source.find, functools.partial(absorb, source.ref), first, last, softmax)
        start, end = start - count, end - count

    output, lse = softmax.result(softmax.total == 0)
    columns = (firsts[0] + jnp.arange(tiles.channels))[None, :]
    place, present = (split, sequence, query, head[:, None], columns), own.present[:, None] & (columns < dim)
    backend.store(output_ref.at[place], output.astype(output_ref.dtype), mask=present)
    pl.when(part == 0)(lambda: backend.store(lse_ref.at[split, sequence, query, head], lse, mask=own.present))


def _choose_tiles(x: _Operands) -> _Tiles:
    batch, new, heads, dim = x.queries.shape
    roomy = x.queries.dtype == jnp.bfloat16 and dim <= 512 and not backend.small_shared_memory()
    block_heads, keys, stages = (backend.block_size(heads, 64), 32, 3) if roomy else (16, 16, 1)
    channels = backend.block_size(dim, 256)
    most_keys = x.window.ring.shape[2]
    if x.entries is not None:
        most_keys += x.entries.capacity if x.chosen is None else x.chosen.shape[2]
    programs = batch * new * pl.cdiv(heads, block_heads) * pl.cdiv(dim, channels)
    splits = min(backend.MULTIPROCESSORS // programs, most_keys // keys, 16)
    return _Tiles(block_heads, keys, channels, max(splits, 1), stages)


@jax.jit
def _triton(x: _Operands) -> tuple[Array, Array]:
    (batch, new, heads, dim), dtype, tiles = x.queries.shape, x.queries.dtype, _choose_tiles(x)
    outputs, lses = backend.launch(
        functools.partial(_kernel, tiles=tiles),
        (
            jax.ShapeDtypeStruct((tiles.splits, *x.queries.shape), dtype if tiles.splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((tiles.splits, batch, new, heads), jnp.float32),
        ),
        name="latent_attention",
        grid=(new * pl.cdiv(heads, tiles.heads) * pl.cdiv(dim, tiles.channels), batch, tiles.splits),
        warps=4,
        stages=tiles.stages,
    )(x)
    if tiles.splits == 1:
        return outputs[0], lses[0]
    return merge_attention(outputs, lses, out_dtype=dtype, implementation="triton")
