"""The first kernel, and the only pass over the whole vocabulary: scores, reduced to a few numbers for each group."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.sampling.cut import Filters
from pallas_kernels.sampling.noise import GROUP
from pallas_kernels.sampling.scores import Penalties, Scoring, has_bit, nan_to_inf


class Summary(NamedTuple):
    """Arrays over (batch, rows, groups) outside a kernel, references inside. What a row does not need is unwritten."""

    heads: Any  # The largest score.
    seconds: Any  # The next, which equals it in a tie. For top-k and top-p.
    masses: Any  # The sum of exp((score - head) / temperature). For top-p.
    changed: Any  # Whether the scores differ from the logits.
    scores: Any  # By token, for the changed groups alone: few are, and writing all would triple the traffic.
    lses: Any  # By tile, of the masked logits. For rows that ask.


class _Tiles(NamedTuple):
    rows: int
    groups: int
    warps: int


def exp_over(temperature: Array, gaps: Array) -> Array:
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


def _kernel(x: Scoring, filter_refs: Filters, wants_lse_ref: Ref, out: Summary, *, tiles: _Tiles) -> None:
    """One tile of the vocabulary, for a few rows of one sequence, which share its penalty tables."""
    (_, row_count, vocab_size), tile, batch = x.logits.shape, pl.program_id(1), pl.program_id(2)
    # A row past the end repeats the last one.
    rows = jnp.minimum(pl.program_id(0) * tiles.rows + jnp.arange(tiles.rows), row_count - 1)
    groups = tile * tiles.groups + jnp.arange(tiles.groups)
    ids = groups[None, :, None] * GROUP + jnp.arange(GROUP)[None, None, :]
    words, present = jnp.minimum(groups, x.mask.shape[-1] - 1)[None, :, None], ids < vocab_size
    by_token, by_group = (batch, rows[:, None, None], ids), (batch, rows[:, None], groups[None, :])

    whole = jnp.broadcast_to(present, (tiles.rows, tiles.groups, GROUP))
    logits = backend.load(x.logits.at[by_token], whole, -jnp.inf).astype(jnp.float32)
    allowed = has_bit(x.mask[batch, rows[:, None, None], words], ids)
    filters = Filters(*(ref[batch] for ref in filter_refs))
    penalties = _penalties_at(x.penalties, batch, ids, words, present)

    def penalise() -> Array:
        scores = penalties.apply(logits)
        if x.edits is None:
            return scores
        edit, has_edit = backend.block(0, pl.next_power_of_2(x.edits.left.shape[-1]), x.edits.left.shape[-1])
        index = batch, rows[:, None], jnp.arange(edit.size)[None, :]
        edits = [backend.load(ref.at[index], (rows >= 0)[:, None] & has_edit[None, :], -1) for ref in x.edits]
        start, end = tile * tiles.groups * GROUP, jnp.minimum((tile + 1) * tiles.groups * GROUP, vocab_size)

        def first_edit(start: Array) -> Array:
            return functools.reduce(jnp.minimum, (jnp.where(each >= start, each, end) for each in edits)).min()

        def rescore(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            token, scores = carry
            counted, entered, left = ((each == token).astype(jnp.int32) for each in edits)
            own = _penalties_at(x.penalties, batch, token, token // GROUP, token >= 0)
            own = own._replace(
                counts=own.counts + counted.sum(axis=1), window_counts=own.window_counts + (entered - left).sum(axis=1)
            )
            edited = own.apply(x.logits[batch, rows, token].astype(jnp.float32))
            return first_edit(token + 1), jnp.where(ids == token, edited[:, None, None], scores)

        return lax.while_loop(lambda carry: carry[0] < end, rescore, (first_edit(start), scores))[1]

    @pl.when(wants_lse_ref[batch])
    def _() -> None:
        out.lses[batch, rows, tile] = log_sum_exp(jnp.where(allowed, logits, -jnp.inf).reshape(tiles.rows, -1))

    scores = jnp.where(allowed, nan_to_inf(lax.cond(penalties.active, penalise, lambda: logits)), -jnp.inf)
    heads = scores.max(axis=2)
    is_head = scores == heads[:, :, None]
    # One reduction counts both the ties and, in the higher bits, the changes.
    marks = (is_head.astype(jnp.int32) + jnp.where(scores == logits, 0, 2 * GROUP)).sum(axis=2)
    changed = marks >= 2 * GROUP
    out.heads[by_group], out.changed[by_group] = heads, changed.astype(out.changed.dtype)
    backend.store(out.scores.at[by_token], scores, mask=jnp.broadcast_to(changed[:, :, None], scores.shape))

    @pl.when(filters.uses_top_k | filters.uses_top_p)
    def _() -> None:
        tied = marks & (2 * GROUP - 1) > 1
        out.seconds[by_group] = jnp.where(tied, heads, jnp.where(is_head, -jnp.inf, scores).max(axis=2))

    @pl.when(filters.uses_top_p)
    def _() -> None:
        finite = jnp.where(heads == -jnp.inf, 0.0, heads)
        out.masses[by_group] = exp_over(filters.temperature, scores - finite[:, :, None]).sum(axis=2)


def log_sum_exp(values: Array) -> Array:
    """Over the last axis of a matrix."""
    top = values.max(axis=1)
    top = jnp.where(top == -jnp.inf, 0.0, top)
    return top + jnp.log(jnp.exp(values - top[:, None]).sum(axis=1))


def _choose_tiles(batch: int, rows: int, groups: int) -> _Tiles:
    return _Tiles(min(pl.next_power_of_2(rows), 4), min(pl.next_power_of_2(groups), 32), 4)


def summarise(x: Scoring, filters: Filters, wants_lse: Array) -> Summary:
    batch, rows, groups = x.mask.shape
    tiles = _choose_tiles(batch, rows, groups)
    count = pl.cdiv(groups, tiles.groups)

    def array(width: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, rows, width), dtype)

    padded = count * tiles.groups
    return backend.launch(
        functools.partial(_kernel, tiles=tiles),
        [Summary(*[array(padded)] * 3, array(padded, jnp.int8), array(padded * GROUP), array(count))],
        name="summarise_scores",
        grid=(pl.cdiv(rows, tiles.rows), count, batch),
        warps=tiles.warps,
    )(x, filters, wants_lse)[0]
