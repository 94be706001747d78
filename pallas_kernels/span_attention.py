"""Differentiable attention in which each query sees a few spans of the keys.

That covers packed texts, causal masks, windows, and a draft block that sees some context and itself. The kernels skip
the tiles that no span touches, so neighbouring queries should have like spans.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.running_softmax import NO_SCORE, RunningSoftmax

_LARGEST_TILE, _REFERENCE_ROWS = 64, 512


class _Operands(NamedTuple):
    """Arrays outside a kernel, references inside it."""

    queries: Any
    keys: Any
    values: Any
    spans: Any


class _Backward(NamedTuple):
    """Likewise. The last two are [heads, queries]."""

    cotangent: Any
    lse: Any  # In base 2.
    delta: Any  # Each output's product with its cotangent.


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def span_attention(
    queries: Float[Array, "queries heads dim"],
    keys: Float[Array, "keys kv_heads dim"],
    values: Float[Array, "keys kv_heads dim"],
    spans: Int32[Array, "spans 2 queries"],
    *,
    implementation: Implementation = None,
) -> Float[Array, "queries heads dim"]:
    """Query i sees keys `spans[n, 0, i]` up to `spans[n, 1, i]` for each n. One that sees none gives 0.

    A query's spans must not overlap, and every key and value must be finite. The softmax is float32.
    """
    (rows, heads, dim), (size, kv_heads, _) = queries.shape, keys.shape
    wanted = size, kv_heads, dim
    checks.shapes(keys=(keys, wanted), values=(values, wanted), spans=(spans, (len(spans), 2, rows)))
    checks.one_dtype(queries, keys, values)
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads are not a multiple of {kv_heads} KV heads")
    spans = jnp.clip(spans, 0, size)
    if not backend.uses_triton(implementation):
        return _reference(_Operands(queries, keys, values, spans))
    backend.check_head_size(dim)
    return _triton(_Operands(_padded(queries), _padded(keys), _padded(values), _padded(spans.T).T))[:rows]


def _padded(rows: Array) -> Array:
    return jnp.pad(rows, [(0, -len(rows) % _LARGEST_TILE)] + [(0, 0)] * (rows.ndim - 1))


def _sees(starts: Array, ends: Array, key: Array) -> Array:
    return (starts <= key) & (key < ends)


@jax.jit
def _reference(x: _Operands) -> Array:
    size, kv_heads, dim = x.keys.shape
    multiply = functools.partial(jnp.einsum, precision=backend.precision(x.keys.dtype))

    @jax.checkpoint
    def attend(row: tuple[Array, Array]) -> Array:
        query, spans = row
        visible = _sees(spans[0][:, None], spans[1][:, None], jnp.arange(size)).any(axis=0)
        scores = multiply("hgd,khd->hgk", query.reshape(kv_heads, -1, dim), x.keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(visible, scores * dim**-0.5, NO_SCORE)) * visible
        return multiply("hgk,khd->hgd", weights.astype(query.dtype), x.values).reshape(query.shape)

    return lax.map(attend, (x.queries, x.spans.T), batch_size=_REFERENCE_ROWS)


def _choose_tiles(x: _Operands) -> _Tiles:
    cramped = x.keys.dtype == jnp.float32 or x.keys.shape[2] > 128 or backend.small_shared_memory()
    return _Tiles(32, 32, 4, 1) if cramped else _Tiles(64, 64, 4, 2)


def _key_tiles(spans: Array, tiles: _Tiles) -> Array:
    """[spans, 2, query tiles]: the range of key tiles that each touches."""
    starts, ends = spans.reshape(len(spans), 2, -1, tiles.queries).swapaxes(0, 1)
    last = pl.cdiv(jnp.where(starts < ends, ends, 0).max(axis=-1), tiles.keys)
    first = jnp.where(starts < ends, starts // tiles.keys, last[..., None]).min(axis=-1)
    return jnp.stack([first, last], axis=1)


def _query_tiles(x: _Operands, tiles: _Tiles) -> Array:
    """[2, key tiles]: the range of query tiles that touch each."""
    first, last = _key_tiles(x.spans, tiles).swapaxes(0, 1)
    touches = _sees(first, last, jnp.arange(len(x.keys) // tiles.keys)[:, None, None]).any(axis=1)
    return jnp.stack([touches.argmax(axis=1), (touches * (jnp.arange(touches.shape[1]) + 1)).max(axis=1)])


def _own_queries(tiles: _Tiles) -> tuple[Any, Array]:
    """A program's rows and head. Late rows tend to see the most keys, so they start first."""
    return pl.ds((pl.num_programs(1) - 1 - pl.program_id(1)) * tiles.queries, tiles.queries), pl.program_id(0)


def _sweep[T](x: _Operands, bounds: Ref, tiles: _Tiles, absorb: Callable[[T, Array, Array, Array], T], carry: T) -> T:
    """Gives `absorb` each tile of keys and values that the program's queries touch, with its mask."""
    rows, head = _own_queries(tiles)
    kv_head, own = lax.div(head, x.queries.shape[1] // x.keys.shape[1]), lax.div(rows.start, tiles.queries)

    def turn(starts: Array, ends: Array, tile: Array, carry: T) -> T:
        at = pl.ds(tile * tiles.keys, tiles.keys)
        visible = _sees(starts[:, None], ends[:, None], (at.start + jnp.arange(tiles.keys))[None, :])
        return absorb(carry, x.keys[at, kv_head, :], x.values[at, kv_head, :], visible)

    for span in range(len(x.spans)):
        body = functools.partial(turn, x.spans[span, 0, rows], x.spans[span, 1, rows])
        carry = lax.fori_loop(bounds[span, 0, own], bounds[span, 1, own], body, carry)
    return carry


def _forward_kernel(x: _Operands, bounds: Ref, output_ref: Ref, lse_ref: Ref, *, tiles: _Tiles) -> None:
    rows, head = _own_queries(tiles)
    queries, zeros = x.queries[rows, head, :], jnp.zeros(tiles.queries, jnp.float32)

    def absorb(softmax: RunningSoftmax, keys: Array, values: Array, visible: Array) -> RunningSoftmax:
        return softmax.absorb(queries, keys, values, visible, queries.shape[1] ** -0.5)

    # Given a constant, ptxas finds it rewritten between the loops and serialises every product.
    softmax = _sweep(x, bounds, tiles, absorb, RunningSoftmax(zeros + NO_SCORE, zeros, queries.astype(jnp.float32) * 0))
    total = jnp.maximum(softmax.total, 1e-30)
    output_ref[rows, head, :] = (softmax.weighted * (1 / total)[:, None]).astype(output_ref.dtype)
    lse_ref[head, rows] = softmax.top + jnp.log(total) * math.log2(math.e)


def _weights(scores: Array, lse: Array, visible: Array, dim: int) -> Array:
    return backend.exp2(jnp.where(visible, scores * (math.log2(math.e) * dim**-0.5) - lse, -jnp.inf))


def _queries_kernel(x: _Operands, bounds: Ref, back: _Backward, gradient_ref: Ref, *, tiles: _Tiles) -> None:
    (rows, head), dim = _own_queries(tiles), x.keys.shape[2]
    queries, cotangent = x.queries[rows, head, :], back.cotangent[rows, head, :]
    lse, delta = back.lse[head, rows][:, None], back.delta[head, rows][:, None]

    def absorb(gradient: Array, keys: Array, values: Array, visible: Array) -> Array:
        weights = _weights(backend.dot(queries, keys, transpose_b=True), lse, visible, dim)
        slopes = weights * (backend.dot(cotangent, values, transpose_b=True) - delta)
        return gradient + backend.dot(slopes.astype(keys.dtype), keys)

    gradient = _sweep(x, bounds, tiles, absorb, queries.astype(jnp.float32) * 0)
    gradient_ref[rows, head, :] = (gradient * dim**-0.5).astype(gradient_ref.dtype)


def _keys_kernel(x: _Operands, bounds: Ref, back: _Backward, keys_ref: Ref, values_ref: Ref, *, tiles: _Tiles) -> None:
    """The gradients of a tile of one KV head. Its scores are transposed, [keys, queries]."""
    kv_head, own = pl.program_id(0), pl.program_id(1)
    group, dim = x.queries.shape[1] // x.keys.shape[1], x.keys.shape[2]
    at = pl.ds(own * tiles.keys, tiles.keys)
    keys, values, key = x.keys[at, kv_head, :], x.values[at, kv_head, :], (at.start + jnp.arange(tiles.keys))[:, None]

    def turn(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = pl.ds(lax.div(index, group) * tiles.queries, tiles.queries)
        head = kv_head * group + lax.rem(index, group)
        queries, cotangent = x.queries[rows, head, :], back.cotangent[rows, head, :]
        each = (_sees(x.spans[n, 0, rows][None, :], x.spans[n, 1, rows][None, :], key) for n in range(len(x.spans)))
        visible = functools.reduce(jnp.logical_or, each)
        weights = _weights(backend.dot(keys, queries, transpose_b=True), back.lse[head, rows][None, :], visible, dim)
        slopes = weights * (backend.dot(values, cotangent, transpose_b=True) - back.delta[head, rows][None, :])
        return (
            gradients[0] + backend.dot(slopes.astype(keys.dtype), queries),
            gradients[1] + backend.dot(weights.astype(keys.dtype), cotangent),
        )

    zeros = jnp.zeros(keys.shape, jnp.float32)
    of_keys, of_values = lax.fori_loop(bounds[0, own] * group, bounds[1, own] * group, turn, (zeros, zeros))
    keys_ref[at, kv_head, :] = (of_keys * dim**-0.5).astype(keys_ref.dtype)
    values_ref[at, kv_head, :] = of_values.astype(values_ref.dtype)


def _launch(kernel: Any, outputs: Any, name: str, owned: Array, tile: int, tiles: _Tiles) -> Callable[..., Any]:
    """A program for each head and tile of `owned`."""
    grid, shapes = (owned.shape[1], len(owned) // tile), jax.eval_shape(lambda: outputs)
    kernel = functools.partial(kernel, tiles=tiles)
    return backend.launch(kernel, shapes, name=name, grid=grid, warps=tiles.warps, stages=tiles.stages)


@jax.custom_vjp
def _triton(x: _Operands) -> Array:
    return _forward(x)[0]


@jax.jit
def _forward(x: _Operands) -> tuple[Array, tuple[_Operands, Array, Array]]:
    tiles = _choose_tiles(x)
    outputs = x.queries, jax.ShapeDtypeStruct(x.queries.shape[1::-1], jnp.float32)
    run = _launch(_forward_kernel, outputs, "span_attention", x.queries, tiles.queries, tiles)
    output, lse = run(x, _key_tiles(x.spans, tiles))
    return output, (x, output, lse)


@jax.jit
def _backward(saved: tuple[_Operands, Array, Array], cotangent: Array) -> tuple[_Operands]:
    x, output, lse = saved
    tiles = _choose_tiles(x)
    back = _Backward(cotangent, lse, (output.astype(jnp.float32) * cotangent).sum(axis=-1).T)
    of_queries = _launch(_queries_kernel, x.queries, "span_queries_gradient", x.queries, tiles.queries, tiles)
    of_keys = _launch(_keys_kernel, (x.keys, x.values), "span_keys_gradient", x.keys, tiles.keys, tiles)
    queries = of_queries(x, _key_tiles(x.spans, tiles), back)
    keys, values = of_keys(x, _query_tiles(x, tiles), back)
    return (_Operands(queries, keys, values, None),)


_triton.defvjp(_forward, _backward)
