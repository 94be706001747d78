"""Attention of long chunks on Hopper, in Mosaic GPU. Unlike Triton, it can overlap softmax with the products."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jax.typing import DTypeLike
from jaxtyping import BFloat16, Float, Float32, Int32

from pallas_kernels import backend
from pallas_kernels.backend import Ref
from pallas_kernels.ferry import Ferry

# A program takes one block of a head's queries, a half for each of two warpgroups, and keys a block at a time.
BLOCK, _HALF = 128, 64
_SLOTS = 2


class _Stream(NamedTuple):
    """Where keys, or values, come from."""

    pages: Any
    last: Any  # Each sequence's last block of committed tokens, which may be partial.
    new: Any


class _Ring(NamedTuple):
    """Blocks in shared memory. Step i uses slot i % _SLOTS."""

    blocks: Any
    filled: Any
    emptied: Any

    def await_slot(self, step: Array) -> None:
        pl.when(step >= _SLOTS)(lambda: gpu.barrier_wait(self.emptied.at[lax.rem(step, _SLOTS)]))

    def fill(self, step: Array, source: Ref) -> None:
        self.await_slot(step)
        slot = lax.rem(step, _SLOTS)
        gpu.copy_gmem_to_smem(source, self.blocks.at[slot], self.filled.at[slot])

    def take(self, step: Array) -> Ref:
        gpu.barrier_wait(self.filled.at[lax.rem(step, _SLOTS)])
        return self.blocks.at[lax.rem(step, _SLOTS)]

    def release(self, step: Array) -> None:
        gpu.barrier_arrive(self.emptied.at[lax.rem(step, _SLOTS)])


class _Work(NamedTuple):
    """A program's steps: its own block if there are new keys, the last committed one, then those that need no mask."""

    sequence: Array
    block: Array
    earlier_blocks: Array
    length: Array
    has_new: bool

    @property
    def whole_blocks(self) -> Array:
        return lax.div(jnp.maximum(self.length - 1, 0), BLOCK)

    @property
    def masked_steps(self) -> Array:
        return 1 + (self.length > 0).astype(jnp.int32) * self.has_new

    @property
    def steps(self) -> Array:
        return self.masked_steps + self.whole_blocks + self.earlier_blocks


@jax.jit(static_argnames=("scale", "dtype"))
def prefill_attention(
    queries: BFloat16[Array, "batch new heads dim"],
    keys: BFloat16[Array, "batch new kv_heads dim"] | None,
    values: BFloat16[Array, "batch new kv_heads dim"] | None,
    key_pages: BFloat16[Array, "layers pages kv_heads page_size dim"],
    value_pages: BFloat16[Array, "layers pages kv_heads page_size dim"],
    page_table: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
    layer: Int32[Array, " 1"],
    scale: float,
    dtype: DTypeLike,
    ferry: Ferry | None = None,
) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"]]:
    """`paged_attention` with `causal=True`, where the chunk and the page size are multiples of `BLOCK`.

    With a `ferry`, the pools are references to two layers, and it loads the one that is not `layer`.
    """
    batch, new, heads, dim = queries.shape
    counts = counts * (lengths > 0) if values is None else counts
    real = jnp.arange(new)[:, None] < counts[:, None, None]
    # Copies move whole blocks, and a weight of 0 would not hide a NaN among the values.
    values = None if values is None else jnp.where(real[..., None], values, 0)
    streams = tuple(
        _Stream(pool, _last_block(pool[...], page_table, lengths, layer), rows)
        for pool, rows in ((key_pages, keys), (value_pages, values))
    )

    def shared(*shape: int) -> Any:
        layout = gpu.TilingTransform((8, 64)), gpu.SwizzleTransform(128)  # type: ignore[abstract]
        return gpu.SMEM(shape, jnp.bfloat16, transforms=layout)

    barriers = functools.partial(gpu.Barrier, num_barriers=_SLOTS)
    ring = _Ring(shared(_SLOTS, BLOCK, dim), barriers(), barriers(num_arrivals=2))
    # Untiled, because a tiled copy can only start at every eighth row.
    staging = None if ferry is None else gpu.SMEM((2, BLOCK, dim), jnp.bfloat16)
    output, lse = gpu.kernel(
        functools.partial(_kernel, scale=scale * math.log2(math.e)),
        out_type=(jax.ShapeDtypeStruct(queries.shape, dtype), jax.ShapeDtypeStruct((batch, heads, new), jnp.float32)),
        scratch_types=(shared(2, _HALF, dim), gpu.Barrier(num_barriers=2), (ring, ring), staging),
        grid=(batch, new // BLOCK + (ferry is not None), heads),
        grid_names=("sequence", "block", "head"),
        num_threads=3,
        thread_name="warpgroup",
        kernel_name="prefill_attention",
        compiler_params=gpu.CompilerParams(approx_math=True, lowering_semantics=gpu.LoweringSemantics.Lane),
        interpret=None if backend.on_gpu() else gpu.InterpretGPUParams(detect_races=True),
    )(queries, streams, page_table, lengths, counts, layer, ferry)
    return output, jnp.where(real, lse.swapaxes(1, 2), -jnp.inf)


def _last_block(pool: Array, page_table: Array, lengths: Array, layer: Array) -> Array:
    """With zeros past each length."""
    (_, pages, kv_heads, page_size, dim), start = pool.shape, jnp.maximum(lengths[:, None] - 1, 0) // BLOCK * BLOCK
    page = layer * pages + jnp.take_along_axis(page_table, start // page_size, axis=1, mode="clip").clip(0, pages - 1)
    first = (page * kv_heads + jnp.arange(kv_heads)) * page_size + start % page_size
    blocks = jnp.take(pool.reshape(-1, BLOCK, dim), first // BLOCK, axis=0, mode="clip")
    return jnp.where((start + jnp.arange(BLOCK) < lengths[:, None])[:, None, :, None], blocks, 0)


def _kernel(
    queries: Ref,
    streams: tuple[_Stream, ...],
    page_table: Ref,
    lengths: Ref,
    counts: Ref,
    layer: Ref,
    ferry: Ferry | None,
    output: Ref,
    lse: Ref,
    halves: Ref,
    loaded: Ref,
    rings: tuple[_Ring, _Ring],
    staging: Ref,
    *,
    scale: float,
) -> None:
    sequence, order, head, half = map(lax.axis_index, ("sequence", "block", "head", "warpgroup"))
    # The ferry starts first, then late blocks, which have the most keys.
    (_, new, heads, _), has_new = queries.shape, streams[0].new is not None
    block, count = new // BLOCK - (ferry is None) - order, counts[sequence]
    attending = block < new // BLOCK
    # A block of padding takes just its first step.
    wanted = block * BLOCK < count
    work = _Work(sequence, block, block * wanted * has_new, lengths[sequence] * wanted, has_new)

    def carry(index: int, ferry: Ferry) -> None:
        ring, buffer = streams[index].pages.at[1 - layer[0]], (staging.at[index], loaded.at[index])
        ferry.run(ferry.host[index], ring, streams[index].new, sequence, head, heads, buffer)

    if ferry is not None:
        for index in range(2):
            pl.when(~attending & (half == index))(functools.partial(carry, index, ferry))

    @pl.when(attending & (half == 2))
    def fetch() -> None:
        gpu.set_max_registers(24, action="decrease")
        _fetch(work, streams, rings, page_table, layer[0], lax.div(head, heads // streams[0].pages.shape[2]))

    @pl.when(attending & (half < 2))
    def attend() -> None:
        gpu.set_max_registers(240, action="increase")
        first, own = block * BLOCK + half * _HALF, halves.at[half]
        gpu.copy_gmem_to_smem(queries.at[sequence, pl.ds(first, _HALF), head], own, loaded.at[half])
        gpu.barrier_wait(loaded.at[half])
        top, total, weighted = _attend(work, own, *rings, half * _HALF, scale)
        result = jnp.where(first + _index(weighted, 0) < count, weighted * _across(1 / total, weighted), 0)
        if output.dtype == own.dtype:
            own[...] = result.astype(own.dtype)
            gpu.commit_smem()
            gpu.copy_smem_to_gmem(own, output.at[sequence, pl.ds(first, _HALF), head])
        else:
            output[sequence, pl.ds(first, _HALF), head] = result
        lse[sequence, head, pl.ds(first, _HALF)] = top * math.log(2) + jnp.log(total)
        gpu.wait_smem_to_gmem(0)


def _fetch(
    work: _Work, streams: tuple[_Stream, ...], rings: tuple[_Ring, ...], page_table: Ref, layer: Array, kv_head: Array
) -> None:
    sequence, whole, page_size = work.sequence, work.whole_blocks, streams[0].pages.shape[3]

    def fill(step: Array, sources: list[Ref]) -> None:
        for ring, source in zip(rings, sources, strict=True):
            ring.fill(step, source)

    def new(block: Array) -> list[Ref]:
        return [each.new.at[sequence, pl.ds(block * BLOCK, BLOCK), kv_head] for each in streams]

    def committed(block: Array) -> list[Ref]:
        page = page_table[sequence, jnp.minimum(lax.div(block * BLOCK, page_size), page_table.shape[1] - 1)]
        slot = lax.rem(block * BLOCK, page_size)
        return [each.pages.at[layer, page, kv_head, pl.ds(slot, BLOCK)] for each in streams]

    start, last = work.masked_steps, [each.last.at[sequence, kv_head] for each in streams]
    fill(jnp.int32(0), new(work.block) if work.has_new else last)
    pl.when(start > 1)(lambda: fill(jnp.int32(1), last))
    pl.loop(start, start + whole)(lambda step: fill(step, committed(step - start)))
    if work.has_new:
        pl.loop(start + whole, work.steps)(lambda step: fill(step, new(step - start - whole)))
    for ring in rings:  # A barrier must not end with arrivals that nobody awaited.
        pl.loop(work.steps, work.steps + _SLOTS)(ring.await_slot)


def _attend(work: _Work, queries: Ref, keys: _Ring, values: _Ring, first: Array, scale: float) -> list[Array]:
    """Each row's top score in base 2, the sum of its weights, and its weighted values."""
    scores_like = gpu.ACC((_HALF, BLOCK), jnp.float32)

    def weigh(scores: Array, top: Array) -> tuple[Array, ...]:
        weights = jnp.exp2(scores * scale - _across(top, scores))
        return top, weights.sum(axis=1), weights

    def within_length(scores: Array) -> Array:
        """A first step must see something, so a block of padding sees one key."""
        return _index(scores, 1) < jnp.maximum(work.length - work.whole_blocks * BLOCK, 1)

    def begin(step: Array, scores_ref: Ref) -> tuple[Array, ...]:
        gpu.wgmma(scores_ref, queries, keys.take(step).transpose((1, 0)))
        scores = scores_ref[...]
        keys.release(step)
        visible = _index(scores, 1) <= first + _index(scores, 0) if work.has_new else within_length(scores)
        scores = jnp.where(visible, scores, -jnp.inf)
        return weigh(scores, scores.max(axis=1) * scale)

    def absorb(masked: bool, step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """This step's softmax runs while the last step's weights multiply their values."""
        top, total, last_weights, so_far = carry
        key_block, value_block = keys.take(step), values.take(step - 1)

        def softmax(scores_ref: Ref) -> tuple[Array, ...]:
            scores = gpu.wgmma_accumulator_load(scores_ref, wait_n=1)
            keys.release(step)
            if masked:
                scores = jnp.where(within_length(scores), scores, -jnp.inf)
            return lax.optimization_barrier(weigh(scores, jnp.maximum(top, scores.max(axis=1) * scale)))

        def overlap(scores_ref: Ref) -> tuple[Any, Array]:
            gpu.wgmma(scores_ref, queries, key_block.transpose((1, 0)))
            return _add_product(so_far, last_weights, value_block, meanwhile=lambda: softmax(scores_ref))

        (new_top, mass, weights), weighted = pl.run_scoped(overlap, scores_like)
        values.release(step - 1)
        decay = jnp.exp2(top - new_top)
        return new_top, total * decay + mass, weights.astype(queries.dtype), weighted * _across(decay, weighted)

    top, total, weights = pl.run_scoped(functools.partial(begin, jnp.int32(0)), scores_like)
    carry = top, total, weights.astype(queries.dtype), gpu.layout_cast(jnp.zeros(queries.shape), gpu.Layout.WGMMA)
    if work.has_new:
        carry = lax.fori_loop(1, work.masked_steps, functools.partial(absorb, True), carry)
    top, total, weights, so_far = lax.fori_loop(work.masked_steps, work.steps, functools.partial(absorb, False), carry)
    _, weighted = _add_product(so_far, weights, values.take(work.steps - 1), meanwhile=tuple)
    values.release(work.steps - 1)
    return [top, total, weighted]


def _add_product(total: Array, left: Array, right: Ref, meanwhile: Callable[[], Any]) -> tuple[Any, Array]:
    """What `meanwhile` returns, and `total + left @ right`."""
    if not backend.on_gpu():  # The interpreter has no products from registers.
        product = backend.dot(left, right[...])
        gpu.wgmma_wait(0)
        gpu.commit_smem()
        return meanwhile(), total + product

    def accumulate(ref: Ref) -> tuple[Any, Array]:
        ref[...] = total
        gpu.wgmma(ref, left, right)
        return meanwhile(), ref[...]

    return pl.run_scoped(accumulate, gpu.ACC((len(left), right.shape[1]), jnp.float32))


def _index(like: Array, axis: int) -> Array:
    iota = (
        functools.partial(gpu.broadcasted_iota, layout=gpu.Layout.WGMMA) if backend.on_gpu() else lax.broadcasted_iota
    )
    return iota(jnp.int32, like.shape, axis)


def _across(by_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(by_row, like.shape, [0])
