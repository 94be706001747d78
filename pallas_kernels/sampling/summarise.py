"""The kernels that make a summary: one pass over the vocabulary, then a visit to the groups that a row edits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.sampling.cut import Filters
from pallas_kernels.sampling.noise import GROUP
from pallas_kernels.sampling.scores import Adjustment, Edits, Penalties, Scoring, has_bit, nan_to_inf
from pallas_kernels.sampling.summary import Summary, log_sum_exp, token_ids


class _Tiles(NamedTuple):
    steps: int
    rows: int  # In a step.
    groups: int
    warps: int


def _strengths(refs: Penalties, batch: Array) -> Penalties:
    """One sequence's scalars, with the tables still unread."""
    return Penalties._make([*(ref[batch] for ref in refs[:5]), *refs[5:]])


def _read_tables(own: Penalties, batch: Array, groups: Array) -> Penalties:
    """Tables that the sequence does not use are not read."""
    ids = token_ids(groups)
    present = ids < own.bias.shape[-1]
    return own._replace(
        bias=backend.load(own.bias.at[batch, ids], present & own.biased),
        counts=backend.load(own.counts.at[batch, ids], present & own.counting),
        window_counts=backend.load(own.window_counts.at[batch, ids], present & (own.window != 1)),
        also_seen=has_bit(own.also_seen[batch, groups][:, :, None], ids),
    )


def _read_logits(ref: Ref, batch: Array, rows: Array, groups: Array) -> Array:
    ids, vocab_size = token_ids(groups), ref.shape[-1]
    present = jnp.broadcast_to(ids < vocab_size, (len(rows), *ids.shape[1:])) if vocab_size % GROUP else None
    return backend.load(ref.at[batch, rows[:, :, None], ids], present, -jnp.inf)


def _masked(scores: Array, words: Array, groups: Array) -> Array:
    return jnp.where(has_bit(words[:, :, None], token_ids(groups)), scores, -jnp.inf)


def _tile_kernel(x: Scoring, filter_refs: Filters, wants_lse_ref: Ref, out: Summary, *, tiles: _Tiles) -> None:
    """Some groups, in rows that share one sequence's penalties. Past an end, the last row or group repeats."""
    (_, row_count, group_count), batch = x.mask.shape, pl.program_id(2)
    groups = jnp.minimum(pl.program_id(1) * tiles.groups + jnp.arange(tiles.groups), group_count - 1)[None, :]
    first_row = pl.program_id(0) * tiles.steps * tiles.rows

    def rows_from(step: Array | int, count: int = tiles.rows) -> Array:
        start = first_row + jnp.minimum(step, tiles.steps - 1) * tiles.rows
        return jnp.minimum(start + jnp.arange(count), row_count - 1)[:, None]

    first = _read_logits(x.logits, batch, rows_from(0), groups)
    filters, wants_lse = Filters(*(ref[batch] for ref in filter_refs)), wants_lse_ref[batch]
    penalties, neutral = _strengths(x.penalties, batch), Adjustment._make([1, 1, 0])
    adjustment = backend.only_if(
        penalties.active, lambda: _read_tables(penalties, batch, groups).adjustment(), neutral, (*groups.shape, GROUP)
    )
    adjusted = ((adjustment.below != 1) | (adjustment.shift != 0)).astype(jnp.int32).max(axis=2) > 0
    any_adjusted = adjusted.astype(jnp.int32).max() > 0
    any_masked = (x.mask[batch, rows_from(0, tiles.steps * tiles.rows), groups] != -1).astype(jnp.int32).max() > 0

    def turn(step: Array, logits: Array, *, untouched: bool) -> Array:
        following = _read_logits(x.logits, batch, rows_from(step + 1), groups)
        at, logits = (batch, rows_from(step), groups), logits.astype(jnp.float32)
        words = backend.load(x.mask.at[at], jnp.full(logits.shape[:2], any_masked), -1)
        changed = adjusted | (words != -1)
        if not untouched:
            logits = lax.cond(any_masked, lambda: _masked(logits, words, groups), lambda: logits)

        @pl.when(wants_lse)
        def write_lses() -> None:
            out.lses[at] = log_sum_exp(logits)

        scores = nan_to_inf(logits if untouched else adjustment.apply(logits))
        if not untouched:
            out.keep(at, scores, changed)
        out.write(at, scores, changed, filters)
        return following

    def loop(*, untouched: bool) -> None:
        lax.fori_loop(0, tiles.steps, functools.partial(turn, untouched=untouched), first)

    lax.cond(any_masked | any_adjusted, lambda: loop(untouched=False), lambda: loop(untouched=True))


def _edit_kernel(_: Summary, x: Scoring, edit_refs: Edits, filter_refs: Filters, out: Summary) -> None:
    """Scores again the groups of some of a row's edits. Programs that meet on a group write the same values."""
    count, (part, row, batch) = edit_refs.left.shape[-1], map(pl.program_id, range(3))

    def read(ref: Ref, places: Array) -> Array:
        return backend.load(ref.at[batch, row, places], places < count, -1)

    penalties, filters = _strengths(x.penalties, batch), Filters(*(ref[batch] for ref in filter_refs))
    edits = Edits(*(read(ref, jnp.arange(backend.block_size(count, 2**30))) for ref in edit_refs))
    # Whatever enters the window is also counted, so two of the lists name every group.
    slots = jnp.arange(2 * backend.MIN_BLOCK)
    places = part * backend.MIN_BLOCK + slots // 2
    tokens = jnp.where(slots % 2 == 0, read(edit_refs.counted, places), read(edit_refs.left, places))
    groups = jnp.clip(tokens, 0, x.logits.shape[-1] - 1) // GROUP

    def occurrences(ids: Array) -> Array:
        in_group = (groups[:, None] == (ids // GROUP)[None, :]) & (ids >= 0)[None, :]
        in_lane = (ids % GROUP)[:, None] == jnp.arange(GROUP)[None, :]
        return backend.dot(in_group.astype(jnp.float16), in_lane.astype(jnp.float16)).astype(jnp.int32)[None]

    @pl.when(penalties.counting | (penalties.window != 1))
    def rescore() -> None:
        at, own = (batch, jnp.full((1, 1), row), groups[None, :]), _read_tables(penalties, batch, groups[None, :])
        own = own._replace(
            counts=own.counts + occurrences(edits.counted),
            window_counts=own.window_counts + occurrences(edits.entered) - occurrences(edits.left),
        )
        logits = _masked(_read_logits(x.logits, *at).astype(jnp.float32), x.mask[at], at[2])
        scores, changed = nan_to_inf(own.adjustment().apply(logits)), at[2] >= 0
        out.keep(at, scores, changed)
        out.write(at, scores, changed, filters)


def _choose_tiles(batch: int, rows: int, groups: int) -> _Tiles:
    rows = min(pl.next_power_of_2(rows), 16 if batch > 2 else 4)
    return _Tiles(pl.cdiv(rows, 2), min(rows, 2), min(pl.next_power_of_2(groups), 16), 2)


def summarise(x: Scoring, filters: Filters, wants_lse: Array) -> Summary:
    batch, rows, groups = x.mask.shape
    tiles = _choose_tiles(batch, rows, groups)

    def array(dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        # An odd width stops wide stores, which cost registers.
        return jax.ShapeDtypeStruct((batch, rows, groups | 1), dtype)

    scores = jax.ShapeDtypeStruct((batch, rows, groups * GROUP), jnp.float32)
    outputs, unedited = [Summary(array(), array(), array(), array(jnp.int8), scores, array())], x._replace(edits=None)
    grid = pl.cdiv(rows, tiles.steps * tiles.rows), pl.cdiv(groups, tiles.groups), batch
    kernel = functools.partial(_tile_kernel, tiles=tiles)
    [summary] = backend.launch(kernel, outputs, name="summarise_scores", grid=grid, warps=tiles.warps)(
        unedited, filters, wants_lse
    )
    if x.edits is None:
        return summary
    grid = pl.cdiv(x.edits.left.shape[-1], backend.MIN_BLOCK), rows, batch
    rescore = backend.launch(_edit_kernel, outputs, name="rescore_edits", grid=grid, warps=4, in_place=len(summary))
    return rescore(summary, unedited, x.edits, filters)[0]
