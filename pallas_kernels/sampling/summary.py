"""The first kernel, and the only pass over the whole vocabulary: scores, reduced to a few numbers for each group."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.sampling.cut import Filters
from pallas_kernels.sampling.noise import GROUP
from pallas_kernels.sampling.scores import Adjustment, Penalties, Scoring, has_bit, nan_to_inf


class Summary(NamedTuple):
    """Arrays over (batch, rows, groups) outside a kernel, references inside. What a row does not need is unwritten."""

    heads: Any  # The largest score.
    seconds: Any  # The next, which equals it in a tie. For top-k and top-p.
    masses: Any  # The sum of exp((score - head) / temperature). For top-p.
    changed: Any  # Whether the scores may differ from the logits.
    scores: Any  # By token, for the changed groups alone: few are, and writing all would triple the traffic.
    lses: Any  # Of the masked logits. For rows that ask.


class _Tiles(NamedTuple):
    steps: int
    rows: int  # In a step.
    groups: int
    warps: int


def exp_over(temperature: Array | float, gaps: Array) -> Array:
    return backend.exp2(gaps * (math.log2(math.e) / temperature))


def _penalties_at(refs: Penalties, batch: Array, ids: Array, words: Array, present: Array) -> Penalties:
    """One sequence's penalties for the tokens `ids`. Tables that it does not use are not read."""
    window, repetition, frequency, presence, biased = (ref[batch] for ref in refs[:5])
    own = refs._replace(window=window, repetition=repetition, frequency=frequency, presence=presence, biased=biased)
    return own._replace(
        bias=backend.load(refs.bias.at[batch, ids], present & biased),
        counts=backend.load(refs.counts.at[batch, ids], present & own.counting),
        window_counts=backend.load(refs.window_counts.at[batch, ids], present & (window != 1)),
        also_seen=has_bit(refs.also_seen[batch, words], ids),
    )


def _edits_of(refs: Any, batch: Array, rows: Array) -> list[Array]:
    count = refs.left.shape[-1]
    columns = jnp.arange(pl.next_power_of_2(count))[None, :]
    wanted = (rows >= 0)[:, None] & (columns < count)
    return [backend.load(ref.at[batch, rows[:, None], columns], wanted, -1) for ref in refs]


def _first_edit(edits: Sequence[Array], start: Array, end: Array) -> Array:
    return functools.reduce(jnp.minimum, (jnp.where(ids >= start, ids, end) for ids in edits)).min()


def _kernel(x: Scoring, filter_refs: Filters, wants_lse_ref: Ref, out: Summary, *, tiles: _Tiles) -> None:
    """One tile of the vocabulary, for some rows of one sequence, which share its penalty tables."""
    (_, row_count, vocab_size), tile, batch = x.logits.shape, pl.program_id(1), pl.program_id(2)
    groups = (tile * tiles.groups + jnp.arange(tiles.groups))[None, :]
    ids = groups[:, :, None] * GROUP + jnp.arange(GROUP)[None, None, :]
    words, present = jnp.minimum(groups, x.mask.shape[-1] - 1), ids < vocab_size
    first_row = pl.program_id(0) * tiles.steps * tiles.rows
    end = jnp.minimum((tile + 1) * tiles.groups * GROUP, vocab_size)

    def rows_from(step: Array | int, count: int = tiles.rows) -> Array:
        first = first_row + step * tiles.rows
        return jnp.minimum(first + jnp.arange(count), row_count - 1)  # A row past the end repeats the last one.

    def fetch(step: Array | int) -> tuple[Array, Array]:
        rows, wanted = rows_from(step)[:, None], jnp.broadcast_to(present, (tiles.rows, tiles.groups, GROUP))
        logits = backend.load(x.logits.at[batch, rows[:, :, None], ids], wanted & (step < tiles.steps), -jnp.inf)
        return logits, x.mask[batch, rows, words]

    first = fetch(0)
    filters, wants_lse = Filters(*(ref[batch] for ref in filter_refs)), wants_lse_ref[batch]
    penalties = _penalties_at(x.penalties, batch, ids, words[:, :, None], present)
    adjustment = backend.only_if(penalties.active, penalties.adjustment, Adjustment._make([1, 1, 0]), ids.shape)
    adjusted = ((adjustment.below != 1) | (adjustment.shift != 0)).astype(jnp.int32).max(axis=2)
    first_edit = end
    if x.edits is not None:
        every_edit = _edits_of(x.edits, batch, rows_from(0, tiles.steps * tiles.rows))
        first_edit = jnp.where(penalties.active, _first_edit(every_edit, tile * tiles.groups * GROUP, end), end)

    def rescore(rows: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (token, scores, changed), edits = carry, _edits_of(x.edits, batch, rows)
        counted, entered, left = ((each == token).astype(jnp.int32) for each in edits)
        own = _penalties_at(x.penalties, batch, token, token // GROUP, token >= 0)
        own = own._replace(
            counts=own.counts + counted.sum(axis=1), window_counts=own.window_counts + (entered - left).sum(axis=1)
        )
        edited = own.adjustment().apply(x.logits[batch, rows, token].astype(jnp.float32))
        scores = jnp.where(ids == token, edited[:, None, None], scores)
        return _first_edit(edits, token + 1, end), scores, changed | (groups == token // GROUP).astype(jnp.int32)

    def turn(step: Array, fetched: tuple[Array, Array]) -> tuple[Array, Array]:
        (logits, mask), following, rows = fetched, fetch(step + 1), rows_from(step)
        logits, allowed, by_group = (
            logits.astype(jnp.float32),
            has_bit(mask[:, :, None], ids),
            (batch, rows[:, None], groups),
        )

        @pl.when(wants_lse)
        def write_lses() -> None:
            out.lses[by_group] = log_sum_exp(jnp.where(allowed, logits, -jnp.inf))

        scores, changed = adjustment.apply(logits), adjusted | (mask != -1).astype(jnp.int32)
        if x.edits is not None:
            carry = first_edit, scores, changed
            _, scores, changed = lax.while_loop(lambda carry: carry[0] < end, functools.partial(rescore, rows), carry)
        scores = jnp.where(allowed, nan_to_inf(scores), -jnp.inf)
        heads = scores.max(axis=2)
        out.heads[by_group], out.changed[by_group] = heads, changed.astype(out.changed.dtype)
        wanted = jnp.broadcast_to(changed[:, :, None] != 0, scores.shape)
        backend.store(out.scores.at[batch, rows[:, None, None], ids], scores, mask=wanted)

        @pl.when(filters.uses_top_k | filters.uses_top_p)
        def write_seconds() -> None:
            is_head = scores == heads[:, :, None]
            tied = is_head.astype(jnp.float32).sum(axis=2) > 1
            out.seconds[by_group] = jnp.where(tied, heads, jnp.where(is_head, -jnp.inf, scores).max(axis=2))

        @pl.when(filters.uses_top_p)
        def write_masses() -> None:
            finite = jnp.where(heads == -jnp.inf, 0.0, heads)
            out.masses[by_group] = exp_over(filters.temperature, scores - finite[:, :, None]).sum(axis=2)

        return following

    lax.fori_loop(0, tiles.steps, turn, first)


def log_sum_exp(values: Array) -> Array:
    """Over the last axis."""
    top = values.max(axis=values.ndim - 1)
    top = jnp.where(top == -jnp.inf, 0.0, top)
    return top + jnp.log(exp_over(1.0, values - top[..., None]).sum(axis=values.ndim - 1))


def _choose_tiles(batch: int, rows: int, groups: int) -> _Tiles:
    rows = min(pl.next_power_of_2(rows), 16 if batch > 2 else 4)
    return _Tiles(pl.cdiv(rows, 2), min(rows, 2), min(pl.next_power_of_2(groups), 32), 4)


def summarise(x: Scoring, filters: Filters, wants_lse: Array) -> Summary:
    batch, rows, groups = x.mask.shape
    tiles = _choose_tiles(batch, rows, groups)
    count = pl.cdiv(groups, tiles.groups)

    def array(dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        # An odd width stops wide loads, so the second kernel's threads hold single groups, which they can scatter.
        return jax.ShapeDtypeStruct((batch, rows, count * tiles.groups + 1), dtype)

    scores = jax.ShapeDtypeStruct((batch, rows, count * tiles.groups * GROUP), jnp.float32)
    return backend.launch(
        functools.partial(_kernel, tiles=tiles),
        [Summary(array(), array(), array(), array(jnp.int8), scores, array())],
        name="summarise_scores",
        grid=(pl.cdiv(rows, tiles.steps * tiles.rows), count, batch),
        warps=tiles.warps,
    )(x, filters, wants_lse)[0]
