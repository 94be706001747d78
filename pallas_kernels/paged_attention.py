"""Attention of new rows over their sequence's committed pages and over each other."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Float32, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.merge import merge_attention, merge_pair
from pallas_kernels.running_softmax import NO_SCORE, RunningSoftmax

_REFERENCE_KEYS = 128
_DECODE_ROWS = 64
# Over no more keys than this, Mosaic's kernel would hardly earn back the seconds that it takes to compile.
SHORT_CONTEXT = 2048


class _Operands(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    queries: Any
    keys: Any
    values: Any
    key_pages: Any
    value_pages: Any
    page_table: Any
    lengths: Any
    counts: Any
    layer: Any
    ancestors: Any
    depths: Any


class _Rule(NamedTuple):
    causal: bool
    window: int | None
    scale: float


class _Tiles(NamedTuple):
    rows: int
    keys: int
    splits: int
    warps: int
    stages: int
    # Gives whole blocks a loop with no mask. That pays only when arithmetic, not memory, is the limit.
    peel: bool


def paged_attention(
    queries: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch new kv_heads dim"] | None,
    values: Float[Array, "batch new kv_heads dim"] | None,
    key_pages: Float[Array, "layers pages kv_heads page_size dim"],
    value_pages: Float[Array, "layers pages kv_heads page_size dim"],
    page_table: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    *,
    layer: int | Int32[Array, ""] = 0,
    counts: Int32[Array, " batch"] | None = None,
    causal: bool = True,
    ancestors: Bool[Array, "batch new new"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"]]:
    """Returns the output and the natural-log LSE of the scaled scores. Softmax and sums are float32.

    Sequence b has `lengths[b]` committed tokens, in the pages `page_table[b]` of `layer`, and `counts[b]` new rows
    (default: all). A new row sees every committed token, and of the new `keys` (None: there are none):

    - its ancestors and itself, if `ancestors[b, row, key]` is given; its position is the length plus its depth;
    - else those up to itself if `causal`, or all of them; its position is the length plus its index.

    `window` keeps only keys fewer than that many positions away. A row that is past its count or sees no key
    gives (0, -inf). Slots past a length and rows past a count may hold anything, NaN included.
    """
    batch, new, _, dim = queries.shape
    counts = jnp.full(batch, new, jnp.int32) if counts is None else counts
    depths = None if ancestors is None or window is None else ancestors.sum(-1, dtype=jnp.int32) - 1
    operands = _Operands(
        queries, keys, values, key_pages, value_pages, page_table, lengths, counts,
        jnp.asarray(layer, jnp.int32).reshape(1), ancestors, depths,
    )  # fmt: skip
    rule = _Rule(causal and ancestors is None, window, dim**-0.5 if scale is None else float(scale))
    _check(operands, rule)
    if isinstance(layer, int | np.integer) and not 0 <= layer < len(key_pages):
        raise ValueError(f"layer {layer} is outside the pool's {len(key_pages)} layers")
    attend = _triton if backend.uses_triton(implementation) else _reference
    dtype = jnp.dtype(out_dtype or queries.dtype)
    long = max(new, page_table.shape[1] * key_pages.shape[3]) > SHORT_CONTEXT
    if implementation is None and rule.causal and window is None and long and suits_mosaic(queries, key_pages, dtype):
        from pallas_kernels.prefill_attention import prefill_attention  # Mosaic is slow to import.

        return prefill_attention(*operands[:9], rule.scale, dtype)
    return attend(operands, rule, dtype)


def _check(x: _Operands, rule: _Rule) -> None:
    batch, new, heads, dim = x.queries.shape
    checks.paging(x.key_pages, x.value_pages, x.page_table, x.lengths, x.counts, batch)
    kv_heads = x.key_pages.shape[2]
    checks.shapes(
        keys=(x.keys, (batch, new, kv_heads, dim)),
        values=(x.values, (batch, new, kv_heads, dim)),
        key_pages=(x.key_pages, (*x.key_pages.shape[:4], dim)),
        ancestors=(x.ancestors, (batch, new, new)),
    )
    checks.one_dtype(x.queries, x.keys, x.values, x.key_pages, x.value_pages)
    if (x.keys is None) != (x.values is None):
        raise ValueError("give both keys and values, or neither")
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} KV heads")
    if rule.window is not None and rule.window < 1:
        raise ValueError(f"window must be at least 1, not {rule.window}")
    if rule.scale <= 0:
        raise ValueError(f"scale must be positive, not {rule.scale}")


def suits_mosaic(queries: Array, key_pages: Array, out_dtype: DTypeLike) -> bool:
    """Whether they make whole blocks, and enough to fill the chip: only the Triton kernel can split the keys."""
    batch, new, heads, dim = queries.shape
    fits = queries.dtype == jnp.bfloat16 and dim in (64, 128) and new % 128 == key_pages.shape[3] % 128 == 0
    fits &= out_dtype in (jnp.bfloat16, jnp.float32)
    return fits and batch * heads * new // 128 >= 100 and backend.runs_mosaic()


def reads_once(queries: Array, key_pages: Array) -> bool:
    """Whether the Triton kernel takes all of a KV head's queries in one block, and so reads each key once."""
    _, new, heads, _ = queries.shape
    return queries.dtype == jnp.bfloat16 and new * heads // key_pages.shape[2] <= _DECODE_ROWS


def _within_window(visible: Array, distance: Array, rule: _Rule) -> Array:
    return visible if rule.window is None else visible & (jnp.abs(distance) < rule.window)


def _first_visible(length: Array, rule: _Rule) -> Array:
    return jnp.zeros_like(length) if rule.window is None else jnp.maximum(length - rule.window + 1, 0)


@jax.jit(static_argnames=("rule", "dtype"))
def _reference(x: _Operands, rule: _Rule, dtype: DTypeLike) -> tuple[Array, Array]:
    """Loops over just the pages in use, so its cost follows the longest sequence and not the table's width."""
    batch, new, _, dim = x.queries.shape
    _, _, kv_heads, page_size, _ = x.key_pages.shape
    queries = x.queries.reshape(batch, new, kv_heads, -1, dim)
    index = jnp.arange(new)
    real = index < x.counts[:, None]
    depths = index[None] if x.depths is None else x.depths
    einsum = functools.partial(
        jnp.einsum, precision=backend.precision(queries.dtype), preferred_element_type=jnp.float32
    )

    def absorb(merged: tuple[Array, Array], keys: Array, values: Array, present: Array, visible: Array) -> Any:
        visible = (visible & present[:, None] & real[..., None])[:, None, :, None]
        scores = jnp.where(visible, einsum("bnhgd,bhkd->bhngk", queries, keys) * rule.scale, -jnp.inf)
        lse = jax.nn.logsumexp(scores, axis=-1)
        weights = jnp.where(visible, jnp.exp(scores - lse[..., None]), 0).astype(values.dtype)
        output = einsum("bhngk,bhkd->bhngd", weights, jnp.where(present[:, None, :, None], values, 0))
        return merge_pair(merged, (output, lse))

    pages = pl.cdiv(_REFERENCE_KEYS, page_size)
    span = pages * page_size

    def absorb_pages(block: Array, merged: tuple[Array, Array]) -> Any:
        ids = jnp.take(x.page_table, block * pages + jnp.arange(pages), axis=1, mode="clip")
        keys, values = (
            pool.at[x.layer[0], ids].get(mode="clip").swapaxes(1, 2).reshape(batch, kv_heads, span, dim)
            for pool in (x.key_pages, x.value_pages)
        )
        offset = block * span + jnp.arange(span) - x.lengths[:, None]
        visible = _within_window(jnp.array(True), depths[..., None] - offset[:, None], rule)
        return absorb(merged, keys, values, offset < 0, visible)

    shape = queries.swapaxes(1, 2).shape
    merged = jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], -jnp.inf, jnp.float32)
    if x.keys is not None:
        visible = jnp.tri(new, dtype=bool) | (not rule.causal) if x.ancestors is None else x.ancestors
        visible = _within_window(visible, depths[..., None] - depths[:, None], rule)
        merged = absorb(merged, x.keys.swapaxes(1, 2), x.values.swapaxes(1, 2), real, visible)
    first, last = _first_visible(x.lengths, rule).min() // span, pl.cdiv(x.lengths.max(), span)
    output, lse = lax.fori_loop(first, last, absorb_pages, merged)
    return output.swapaxes(1, 2).reshape(x.queries.shape).astype(dtype), lse.swapaxes(1, 2).reshape(batch, new, -1)


def _kernel(x: _Operands, output_ref: Ref, lse_ref: Ref, *, rule: _Rule, tiles: _Tiles) -> None:
    """One block of one KV head's queries against one split of the keys. The last split takes the new keys."""
    _, new, heads, dim = x.queries.shape
    _, _, kv_heads, page_size, _ = x.key_pages.shape
    group = heads // kv_heads
    kv_head, sequence = pl.program_id(0), pl.program_id(2)
    # Late rows of a causal chunk have the most keys, so they start first.
    order = pl.num_programs(1) - 1 - pl.program_id(1)
    first_row, split = lax.div(order, tiles.splits) * tiles.rows, lax.rem(order, tiles.splits)

    # A KV head's queries are packed token by token, so any group size fills the block.
    rows = first_row + jnp.arange(tiles.rows)
    token, head = lax.div(rows, group), kv_head * group + lax.rem(rows, group)
    first_token, in_array = lax.div(first_row, group), token < new
    channel = jnp.arange(dim)[None, :]
    own_rows = sequence, token[:, None], head[:, None], channel
    queries = backend.load(x.queries.at[own_rows], in_array[:, None])
    depth = token if x.depths is None else backend.load(x.depths.at[sequence, token], in_array)
    layer, count = x.layer[0], jnp.minimum(x.counts[sequence], new)
    length = x.lengths[sequence] * (first_token < count)

    one_page = page_size % tiles.keys == 0

    def find_page(block: Array) -> Array:
        """The page of a block, or of each of its keys if it spans several."""
        position = block * tiles.keys + (0 if one_page else jnp.arange(tiles.keys)[:, None])
        return x.page_table[sequence, jnp.minimum(lax.div(position, page_size), x.page_table.shape[1] - 1)]

    def absorb_pages(block: Array, carry: tuple[RunningSoftmax, Array], masked: bool) -> tuple[RunningSoftmax, Array]:
        # The page is looked up a turn early: a load that waits for another halves Triton's pipeline.
        (softmax, page), next_page = carry, find_page(block + 1)
        position = block * tiles.keys + jnp.arange(tiles.keys)
        present = position < length
        slot = (
            lax.rem(block * tiles.keys, page_size) + jnp.arange(tiles.keys)
            if one_page
            else lax.rem(position, page_size)
        )
        keys, values = (
            backend.load(pool.at[layer, page, kv_head, slot[:, None], channel], present[:, None] if masked else None)
            for pool in (x.key_pages, x.value_pages)
        )
        visible = _within_window(present[None, :], length + depth[:, None] - position[None, :], rule)
        return softmax.absorb(queries, keys, values, visible if masked else None, rule.scale), next_page

    new_keys = backend.block_size(new, tiles.keys)

    def absorb_new(block: Array, softmax: RunningSoftmax, masked: bool) -> RunningSoftmax:
        index, span = block * new_keys + jnp.arange(new_keys), pl.ds(block * new_keys, new_keys)
        present = index < count
        keys, values = (
            backend.load(array.at[sequence, span, kv_head, :], present[:, None] if masked else None)
            for array in (x.keys, x.values)
        )
        visible = present[None, :]
        if x.ancestors is not None:
            visible = backend.load(
                x.ancestors.at[sequence, token[:, None], index[None, :]], in_array[:, None] & visible
            )
        elif rule.causal:
            visible &= index[None, :] <= token[:, None]
        key_depth = index if x.depths is None else backend.load(x.depths.at[sequence, span], present)
        visible = _within_window(visible, depth[:, None] - key_depth[None, :], rule)
        return softmax.absorb(queries, keys, values, visible if masked else None, rule.scale)

    def sweep[T](absorb: Callable[..., T], carry: T, start: Any, whole: Any, end: Array) -> T:
        """Blocks start..end, of which those before `whole` need no mask."""
        if tiles.peel and rule.window is None and whole is not None:
            whole = jnp.clip(whole, start, end)
            carry, start = lax.fori_loop(start, whole, functools.partial(absorb, masked=False), carry), whole
        return lax.fori_loop(start, end, functools.partial(absorb, masked=True), carry)

    zeros = jnp.zeros(tiles.rows, jnp.float32)
    # Given a constant, ptxas finds it rewritten between the peeled loops and serialises every product.
    weighted = queries.astype(jnp.float32) * 0 if tiles.peel else jnp.zeros(queries.shape, jnp.float32)
    softmax = RunningSoftmax(zeros + NO_SCORE, zeros, weighted)

    # The new keys count as one more block when the blocks are dealt out.
    first, last = lax.div(_first_visible(length, rule), tiles.keys), pl.cdiv(length, tiles.keys)
    start, end = (jnp.minimum(first + lax.div((last - first + 1) * s, tiles.splits), last) for s in (split, split + 1))
    softmax, _ = sweep(absorb_pages, (softmax, find_page(start)), start, lax.div(length, tiles.keys), end)

    if x.keys is not None:
        seen_by_all = seen_by_any = count * ((first_token < count) & (split == tiles.splits - 1))
        if rule.causal:
            seen_by_all = jnp.minimum(seen_by_all, first_token + 1)
            seen_by_any = jnp.minimum(seen_by_any, lax.div(first_row + tiles.rows - 1, group) + 1)
        whole = lax.div(seen_by_all, new_keys) if x.ancestors is None else None
        softmax = sweep(absorb_new, softmax, 0, whole, pl.cdiv(seen_by_any, new_keys))

    output, lse = softmax.result((token >= count) | (softmax.total == 0))
    backend.store(output_ref.at[split, *own_rows], output.astype(output_ref.dtype), mask=in_array[:, None])
    backend.store(lse_ref.at[split, sequence, token, head], lse, mask=in_array)


def _choose_tiles(x: _Operands) -> _Tiles:
    batch, new, heads, dim = x.queries.shape
    _, _, kv_heads, page_size, _ = x.key_pages.shape
    packed_rows, is_prefill = new * heads // kv_heads, new > 64
    rows_per_multiprocessor = batch * new * heads // backend.MULTIPROCESSORS
    if x.queries.dtype == jnp.float32:
        rows, keys, warps, stages = 16, 32, 4, 1
    elif dim > 128 or backend.small_shared_memory():
        rows, keys, warps, stages = backend.block_size(packed_rows, _DECODE_ROWS), 32, 4, 2 if dim > 128 else 3
    elif is_prefill and rows_per_multiprocessor >= 100:
        rows, keys, warps, stages = 256 if rows_per_multiprocessor >= 200 else 128, 64, 8, 4
    else:
        rows, keys, warps, stages = backend.block_size(packed_rows, _DECODE_ROWS), 64, 4, 3
    # Split the keys until the chip is full, but no further than the table has blocks or the merge is cheap.
    programs = batch * kv_heads * pl.cdiv(packed_rows, rows)
    splits = min(backend.MULTIPROCESSORS // programs, pl.cdiv(x.page_table.shape[1] * page_size, keys) + 1, 16)
    return _Tiles(rows, keys, max(splits, 1), warps, stages, peel=is_prefill)


@jax.jit(static_argnames=("rule", "dtype"))
def _triton(x: _Operands, rule: _Rule, dtype: DTypeLike) -> tuple[Array, Array]:
    batch, new, heads, dim = x.queries.shape
    kv_heads = x.key_pages.shape[2]
    backend.check_head_size(dim)
    tiles = _choose_tiles(x)
    outputs, lses = backend.launch(
        functools.partial(_kernel, rule=rule, tiles=tiles),
        (
            jax.ShapeDtypeStruct((tiles.splits, *x.queries.shape), dtype if tiles.splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((tiles.splits, batch, new, heads), jnp.float32),
        ),
        name="paged_attention",
        grid=(kv_heads, tiles.splits * pl.cdiv(new * heads // kv_heads, tiles.rows), batch),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x)
    if tiles.splits == 1:
        return outputs[0], lses[0]
    return merge_attention(outputs, lses, out_dtype=dtype, implementation="triton")
