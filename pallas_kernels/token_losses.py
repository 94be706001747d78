"""Losses on rows of logits. The kernel writes their gradient over the logits, in the launch that reads them."""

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
from pallas_kernels.running_softmax import NO_SCORE

# A program reads its row again from L2, so the programs at work must be few and large.
_BLOCK, _WARPS = 16384, 16


class Mix(NamedTuple):
    """The weight of each loss."""

    cross_entropy: float = 1.0
    kl: float = 0.0
    total_variation: float = 0.0


class _Operands(NamedTuple):
    """Arrays outside a kernel, references inside it."""

    logits: Any
    wanted: Any
    labels: Any
    weights: Any


def token_losses(
    logits: Float[Array, "rows vocab"],
    labels: Int32[Array, " rows"],
    weights: Float32[Array, " rows"],
    mix: Mix,
    wanted: Float[Array, "rows vocab"] | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Float32[Array, ""], Float32[Array, " rows"]]:
    """The weighted sum of the rows' losses, and each row's chance of being accepted. The arithmetic is float32.

    `wanted` holds the logits to come close to; without it, all is wanted on the label. A label of -1 has no
    cross-entropy. Only the sum is differentiable, and only in `logits`.
    """
    rows = logits.shape[:1]
    checks.shapes(labels=(labels, rows), weights=(weights, rows), wanted=(wanted, logits.shape))
    if wanted is None and (mix.kl or mix.total_variation):
        raise ValueError("kl and total_variation need the wanted logits")
    x = _Operands(logits, *lax.stop_gradient((wanted, labels, weights)))
    return _triton(x, mix) if backend.uses_triton(implementation) else _reference(x, mix)


def _reference(x: _Operands, mix: Mix) -> tuple[Array, Array]:
    logits, labelled = x.logits.astype(jnp.float32), x.labels >= 0
    log_q = logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    # A mask, because a gather's gradient would be a scatter into another array of this size.
    surprise = -jnp.where(jnp.arange(logits.shape[1]) == x.labels[:, None], log_q, 0).sum(axis=-1)
    losses, acceptance = mix.cross_entropy * surprise, jnp.exp(-surprise) * labelled
    if x.wanted is not None:
        log_p = jax.nn.log_softmax(x.wanted.astype(jnp.float32))
        acceptance = jnp.exp(jnp.where(log_q < log_p, log_q, log_p)).sum(axis=-1)
        losses += mix.kl * (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1) if mix.kl else 0
        losses += mix.total_variation * (1 - acceptance) if mix.total_variation else 0
    return (x.weights * losses).sum(), lax.stop_gradient(acceptance)


def _kernel(x: _Operands, slopes_ref: Ref, losses_ref: Ref, acceptance_ref: Ref, *, mix: Mix) -> None:
    """One row. Its own distribution is q and the wanted one p, with logarithms in base 2."""
    row, width = pl.program_id(0), x.logits.shape[1]
    size, label, weight = backend.block_size(width, _BLOCK), x.labels[row], x.weights[row]
    labelled = (label >= 0).astype(jnp.float32)
    at_label = x.logits[row, jnp.maximum(label, 0)].astype(jnp.float32) * math.log2(math.e)

    def sweep[T](turn: Callable[[Array, T], T], carry: T) -> T:
        return lax.fori_loop(0, pl.cdiv(width, size), turn, carry)

    def read(ref: Ref, index: Array) -> Array:
        span, present = backend.block(index, size, width)
        return backend.load(ref.at[row, span], present, NO_SCORE).astype(jnp.float32) * math.log2(math.e)

    def log_total(ref: Ref) -> Array:
        def turn(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            scores = read(ref, index)
            top = jnp.maximum(carry[0], scores.max())
            return top, carry[1] * jnp.exp2(carry[0] - top) + backend.exp2(scores - top).sum()

        top, total = sweep(turn, (jnp.float32(NO_SCORE), jnp.float32(0)))
        return top + jnp.log(total) * math.log2(math.e)

    of_q = log_total(x.logits)
    loss = mix.cross_entropy * math.log(2) * (of_q - at_label) * labelled
    acceptance = jnp.exp2(at_label - of_q) * labelled

    if x.wanted is not None:
        of_p = log_total(x.wanted)

        def compare(index: Array, sums: Any) -> Any:
            log_q, log_p = read(x.logits, index) - of_q, read(x.wanted, index) - of_p
            least = backend.exp2(jnp.minimum(log_q, log_p))
            divergence = (backend.exp2(log_p) * (log_p - log_q)).sum() if mix.kl else 0
            return sums[0] + least.sum(), sums[1] + (least * (log_q < log_p)).sum(), sums[2] + divergence

        acceptance, short_mass, divergence = sweep(compare, (jnp.float32(0),) * 3)
        loss += mix.kl * math.log(2) * divergence + mix.total_variation * (1 - acceptance)
    losses_ref[row], acceptance_ref[row] = weight * loss, acceptance

    def write(index: Array, _: None) -> None:
        (span, present), log_q = backend.block(index, size, width), read(x.logits, index) - of_q
        q, is_label = backend.exp2(log_q), span.start + jnp.arange(size) == label
        slopes = mix.cross_entropy * labelled * jnp.where(is_label, q - 1, q)
        if x.wanted is not None:
            log_p = read(x.wanted, index) - of_p
            slopes += mix.kl * (q - backend.exp2(log_p)) if mix.kl else 0
            slopes += mix.total_variation * q * (short_mass - (log_q < log_p))
        backend.store(slopes_ref.at[row, span], (weight * slopes).astype(slopes_ref.dtype), mask=present)

    sweep(write, None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _triton(x: _Operands, mix: Mix) -> tuple[Array, Array]:
    return _forward(x, mix)[0]


def _forward(x: _Operands, mix: Mix) -> tuple[tuple[Array, Array], Array]:
    by_row = jax.ShapeDtypeStruct(x.labels.shape, jnp.float32)
    outputs = jax.ShapeDtypeStruct(x.logits.shape, x.logits.dtype), by_row, by_row
    kernel = functools.partial(_kernel, mix=mix)
    run = backend.launch(kernel, outputs, name="token_losses", grid=by_row.shape, warps=_WARPS, in_place=1)
    slopes, losses, acceptance = run(x)
    return (losses.sum(), acceptance), slopes


def _backward(mix: Mix, slopes: Array, cotangents: tuple[Array, Array]) -> tuple[_Operands]:
    return (_Operands(slopes * cotangents[0].astype(slopes.dtype), None, None, None),)


_triton.defvjp(_forward, _backward)
