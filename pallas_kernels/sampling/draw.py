"""The two public operations, each as kernels and as an XLA reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32, UInt32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.sampling.cut import LOWEST, Filters, reference_cuts
from pallas_kernels.sampling.noise import GROUP, Noise
from pallas_kernels.sampling.race import race
from pallas_kernels.sampling.row import Layout, Row
from pallas_kernels.sampling.scores import Scoring, masked_logits, nan_to_inf, reference_scores
from pallas_kernels.sampling.summarise import summarise
from pallas_kernels.sampling.summary import FEW, Summary, log_sum_exp


class Draw(NamedTuple):
    tokens: Int32[Array, "batch rows"]
    tops: Float32[Array, "batch rows"]  # The best score. If it is not finite, the token means nothing.
    lses: Float32[Array, "batch rows"]  # Of the masked logits, or 0 where not asked for.


def draw_tokens(
    scoring: Scoring,
    filters: Filters,
    seeds: UInt32[Array, "batch 2"],
    positions: Int32[Array, "batch rows"],
    wants_lse: Bool[Array, " batch"],
    *,
    implementation: Implementation = None,
) -> Draw:
    """Each row's argmax of `kept_scores + temperature * noise`, the lowest id among ties."""
    scoring.check()
    draw = _triton_draw if backend.uses_triton(implementation) else _reference_draw
    return draw(scoring, filters, seeds, positions, wants_lse)


def kept_scores(
    scoring: Scoring, filters: Filters, *, implementation: Implementation = None
) -> Float32[Array, "batch rows vocab"]:
    """The scores before temperature, with -inf for each token that a mask or filter drops."""
    scoring.check()
    scores, cuts = (_triton_cuts if backend.uses_triton(implementation) else _reference_cuts)(scoring, filters)
    return jnp.where(scores >= cuts[..., None], scores, -jnp.inf)


def best_token(scores: Float32[Array, "*rows vocab"]) -> Int32[Array, "*rows"]:
    """Each row's argmax. On a CPU, two plain reductions beat `argmax` severalfold."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.float32)
    top = nan_to_inf(scores).max(axis=-1, keepdims=True)
    return jnp.where(scores < top, ids[-1], ids).min(axis=-1).astype(jnp.int32)


@jax.jit
def _reference_cuts(x: Scoring, filters: Filters) -> tuple[Array, Array]:
    scores = reference_scores(x)
    return scores, reference_cuts(scores, filters)


@jax.jit
def _reference_draw(x: Scoring, filters: Filters, seeds: Array, positions: Array, wants_lse: Array) -> Draw:
    scores = reference_scores(x)
    tops = scores.max(axis=-1)

    def noisy() -> Array:
        noise = Noise.at(seeds[:, :1], seeds[:, 1:], positions).gumbels(scores.shape[-1])
        kept = jnp.where(scores >= reference_cuts(scores, filters)[..., None], scores, -jnp.inf)
        return best_token(kept - tops[..., None] + filters.temperature[:, None, None] * noise)

    def lses() -> Array:
        return jnp.where(wants_lse[:, None], jax.nn.logsumexp(masked_logits(x), axis=-1), 0)

    tokens = lax.cond((filters.temperature > 0).any(), noisy, lambda: best_token(scores))
    return Draw(tokens, tops, lax.cond(wants_lse.any(), lses, lambda: jnp.zeros_like(tops)))


def _draw_kernel(row: Row, summary: Summary, seeds: Ref, positions: Ref, wants_lse: Ref, out: Draw) -> None:
    batch = row.at[0]
    noise = Noise.at(seeds[batch, 0], seeds[batch, 1], positions[row.at])
    sampled = (row.filters.temperature > 0) & jnp.isfinite(row.top)

    def lse() -> Array:
        return log_sum_exp(row.read(summary.lses)[None, :]).sum()

    out.tokens[row.at] = lax.cond(sampled, lambda: race(row, noise), row.first_best)
    out.tops[row.at] = row.top
    out.lses[row.at] = backend.only_if(wants_lse[batch], lse, 0)


def _cut_kernel(row: Row, summary: Summary, out: Ref) -> None:
    def cut() -> Array:
        low, quota = row.survivors()
        return lax.cond(row.filters.uses_top_p, lambda: row.cut(quota, low)[0], lambda: low)

    searching = row.filters.searches & jnp.isfinite(row.top)
    out[row.at] = jnp.maximum(backend.only_if(searching, cut, LOWEST), row.filters.min_p_cut(row.top))


def _choose_layout(groups: int) -> Layout:
    groups = pl.next_power_of_2(groups)
    return Layout(warps=min(max(groups // 128, 1), 16), chunk=min(groups, 2 * FEW))


def _for_each_row(
    kernel: Callable[..., None],
    name: str,
    outputs: Any,
    logits: Array,
    summary: Summary,
    filters: Filters,
    *rest: Array,
) -> Any:
    (batch, rows, _), groups = logits.shape, pl.cdiv(logits.shape[-1], GROUP)
    layout = _choose_layout(groups)

    def run(logits: Ref, summary: Summary, filters: Filters, rest: tuple[Ref, ...], out: Any, queue: Ref) -> None:
        kernel(Row(logits, summary, filters, queue, layout), summary, *rest, out)

    queue = jax.ShapeDtypeStruct((batch, rows, groups + 1), jnp.int32)
    launch = backend.launch(run, (outputs, queue), name=name, grid=(rows, batch), warps=layout.warps)
    return launch(logits, summary, filters, rest)[0]


@jax.jit
def _triton_draw(x: Scoring, filters: Filters, seeds: Array, positions: Array, wants_lse: Array) -> Draw:
    outputs = Draw._make(jax.ShapeDtypeStruct(positions.shape, dtype) for dtype in ("int32", "float32", "float32"))
    summary = summarise(x, filters, wants_lse)
    return _for_each_row(_draw_kernel, "draw_tokens", outputs, x.logits, summary, filters, seeds, positions, wants_lse)


@jax.jit
def _triton_cuts(x: Scoring, filters: Filters) -> tuple[Array, Array]:
    batch, rows, vocab_size = x.logits.shape
    summary = summarise(x, filters, jnp.zeros(batch, bool))
    output = jax.ShapeDtypeStruct((batch, rows), jnp.float32)
    changed = jnp.repeat(summary.changed != 0, GROUP, axis=-1)[..., :vocab_size]
    scores = jnp.where(changed, summary.scores[..., :vocab_size], x.logits.astype(jnp.float32))
    return scores, _for_each_row(_cut_kernel, "find_cuts", output, x.logits, summary, filters)
