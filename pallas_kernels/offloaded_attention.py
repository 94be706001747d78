"""Paged attention over one layer in pinned host memory, whose pages pass through the device a block at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Float32, Int32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation
from pallas_kernels.fetch_pages import fetch_pages
from pallas_kernels.merge import merge_pair
from pallas_kernels.paged_attention import paged_attention, reads_once, suits_mosaic
from pallas_kernels.write_pages import write_pages

type Pair = tuple[Array, Array]


class _Context(NamedTuple):
    """The committed tokens that some row attends to."""

    pools: Pair
    page_table: Array
    lengths: Array

    @property
    def page_size(self) -> int:
        return self.pools[0].shape[3]

    def span(self, first: Array | int, pages: int) -> Pair:
        """The ids of some pages from column `first`, and how many tokens they hold."""
        first = jnp.broadcast_to(first, self.lengths.shape)
        ids = jnp.take_along_axis(self.page_table, first[:, None] + jnp.arange(pages), axis=1, mode="clip")
        tokens = jnp.clip(self.lengths - first * self.page_size, 0, pages * self.page_size)
        return jnp.clip(ids, 0, self.pools[0].shape[1] - 1), tokens

    def fetch(self, first: Array | int, pages: int) -> tuple[Array, ...]:
        """That span on the device, as `paged_attention` takes it."""
        ids, tokens = self.span(first, pages)
        return *fetch_pages(*self.pools, ids, tokens), _consecutive(*ids.shape), tokens

    def blocks(self, pages: int) -> Array:
        return pl.cdiv(self.lengths.max(), pages * self.page_size)


@jax.jit(static_argnames=("block", "store", "causal", "window", "scale", "out_dtype", "implementation"))
def offloaded_attention(
    queries: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch new kv_heads dim"] | None,
    values: Float[Array, "batch new kv_heads dim"] | None,
    key_pages: Float[Array, "1 pages kv_heads page_size dim"],
    value_pages: Float[Array, "1 pages kv_heads page_size dim"],
    page_table: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    *,
    block: int,
    store: bool = False,
    counts: Int32[Array, " batch"] | None = None,
    causal: bool = True,
    ancestors: Bool[Array, "batch new new"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"], Pair | None]:
    """`paged_attention`, with at most two blocks of each sequence, or its window, on the device at once.

    `block` is in tokens, and rounds up to whole pages. With `store`, the last result is the pools with the new rows
    written after the committed ones.
    """
    batch, new, _, dim = queries.shape
    counts = jnp.full(batch, new, jnp.int32) if counts is None else jnp.minimum(counts, new)
    checks.paging(key_pages, value_pages, page_table, lengths, counts, batch)
    if len(key_pages) != 1 or block < 1:
        raise ValueError(f"the pools must have one layer, not {len(key_pages)}, and block={block} must be positive")
    if store and (keys is None or ancestors is not None):
        raise ValueError("store needs new keys and values that follow one another, with no ancestors")
    context = _Context((key_pages, value_pages), page_table, lengths * (counts > 0))
    pages = min(pl.cdiv(block, context.page_size), page_table.shape[1])
    options: dict[str, Any] = {"counts": counts, "causal": causal, "ancestors": ancestors, "window": window}
    options |= {"scale": scale, "out_dtype": jnp.float32, "implementation": implementation}

    def attend(*arrays: Any) -> Pair:
        return paged_attention(queries, *arrays, **options)

    jax.eval_shape(lambda: attend(keys, values, *context.fetch(0, 1)))  # Checks the arguments.

    if store and causal and window is None and implementation is None and suits_mosaic(queries, key_pages, jnp.float32):
        output, lse, pools = _overlapped(queries, (keys, values), context, counts, pages, scale or dim**-0.5)
        return output.astype(out_dtype or queries.dtype), lse, pools
    if store:
        context = context._replace(pools=write_host_pages(context.pools, (keys, values), page_table, lengths, counts))
    if backend.uses_triton(implementation) and reads_once(queries, key_pages):
        # The kernel's own pipeline is then the ring, and overlaps the bus with the products.
        output, lse = attend(keys, values, *context.pools, page_table, context.lengths)
    elif window is None:
        output, lse = lax.fori_loop(
            1,
            context.blocks(pages),
            lambda index, merged: merge_pair(merged, attend(None, None, *context.fetch(index * pages, pages))),
            attend(keys, values, *context.fetch(0, pages)),
        )
    else:
        first = jnp.maximum(context.lengths - window + 1, 0) // context.page_size
        pages = min(pl.cdiv(window, context.page_size) + 1, page_table.shape[1])
        output, lse = attend(keys, values, *context.fetch(first, pages))
    return output.astype(out_dtype or queries.dtype), lse, context.pools if store else None


@jax.jit
def write_host_pages(pools: Pair, rows: Any, *places: Array, order: Array | None = None) -> Pair:
    """`write_pages` for one layer. On a GPU only its kernel can reach the host."""
    return _typed_like(pools, write_pages(*pools, rows[:1], rows[1:], *places, order=order))


def _typed_like(pools: Pair, results: Pair) -> Pair:
    """Pallas types every result as the device's, even one that is its input."""
    return jax.device_put(results, jax.typeof(pools[0]).memory_space) if backend.on_gpu() else results


def _storable(pool: Array) -> Any:
    """JAX 0.12.1 wants a kernel's writes declared. Earlier releases then take all its results to be on the host."""
    return jax.new_ref(pool) if jax.__version_info__ >= (0, 12, 1) else pool


def _consecutive(batch: int, pages: int) -> Array:
    return jnp.arange(batch * pages).reshape(batch, pages)


def _overlapped(
    queries: Array, rows: Any, context: _Context, counts: Array, pages: int, scale: float
) -> tuple[Array, Array, Pair]:
    """Each launch attends to one block of a ring of two, and loads the other.

    The first attends to the new rows instead, and stores them.
    """
    from pallas_kernels.ferry import Ferry  # Mosaic is slow to import.
    from pallas_kernels.prefill_attention import BLOCK, prefill_attention

    (_, page_table, lengths), batch = context, len(queries)
    # The ferry moves whole blocks, so it leaves the rows that complete the last committed one.
    skipped = jnp.minimum(-lengths % BLOCK, counts)
    stored = jnp.clip(page_table.shape[1] * context.page_size - lengths, skipped, counts) - skipped

    def write_skipped(pools: Pair, counts: Array) -> Pair:
        return write_pages(*pools, [rows[0][:, :BLOCK]], [rows[1][:, :BLOCK]], page_table, lengths, counts)

    # The ferry's stores go between two writes: the first makes the pools ours, and the second orders later reads.
    host = [_storable(pool) for pool in write_skipped(context.pools, skipped)]
    ring = [jax.new_ref(lax.empty((2, batch * pages, *pool.shape[2:]), pool.dtype)) for pool in context.pools]

    def attend(index: Array, rows: Any, tokens: Array) -> Pair:
        ferry = Ferry(host, *context.span((index + 1) * pages, pages), page_table, lengths, skipped, stored)
        paging = _consecutive(batch, pages), tokens, counts, (index % 2).reshape(1)
        return prefill_attention(queries, *rows, *ring, *paging, scale, jnp.float32, ferry)

    def absorb(index: Array, merged: Pair) -> Pair:
        return merge_pair(merged, attend(index, (None, None), context.span(index * pages, pages)[1]))

    output, lse = lax.fori_loop(0, context.blocks(pages), absorb, attend(jnp.int32(-1), rows, lengths * 0))
    after_attention = jnp.isnan(lse[:, 0, 0]) * skipped
    return output, lse, _typed_like(context.pools, write_skipped((host[0][...], host[1][...]), after_attention))
