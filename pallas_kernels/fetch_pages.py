"""Copies pages to the device from pinned host memory, which a kernel can address and XLA's gather cannot."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref

_TILE_ROWS = 64


def fetch_pages(
    key_pages: Float[Array, "1 pages kv_heads page_size dim"],
    value_pages: Float[Array, "1 pages kv_heads page_size dim"],
    ids: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Pools of the pages `ids`, in order. Only each sequence's first `lengths` slots are sure to be copied."""
    ids = jnp.clip(ids, 0, key_pages.shape[1] - 1)
    if backend.uses_triton(implementation):
        return _triton((key_pages, value_pages), ids, lengths)
    return key_pages[:, ids.ravel()], value_pages[:, ids.ravel()]


def _kernel(pools: tuple[Ref, Ref], ids: Ref, lengths: Ref, *fetched: Ref) -> None:
    """One KV head of one page."""
    (*_, page_size, dim), width = pools[0].shape, ids.shape[1]
    kv_head, column, sequence = map(pl.program_id, range(3))
    page, rows = ids[sequence, column], min(pl.next_power_of_2(page_size), _TILE_ROWS)
    channels, has_channel = backend.block(0, pl.next_power_of_2(dim), dim)
    wanted = jnp.clip(lengths[sequence] - column * page_size, 0, page_size)

    def copy(tile: Array, _: None) -> None:
        slots, has_slot = backend.block(tile, rows, page_size)
        present, layer = has_slot[:, None] & has_channel[None, :], jnp.int32(0)
        read = [backend.load(pool.at[layer, page, kv_head, slots, channels], present) for pool in pools]
        for ref, block in zip(fetched, read, strict=True):
            backend.store(ref.at[layer, sequence * width + column, kv_head, slots, channels], block, mask=present)

    lax.fori_loop(0, pl.cdiv(wanted, rows), copy, None)


@jax.jit
def _triton(pools: tuple[Array, Array], ids: Array, lengths: Array) -> tuple[Array, Array]:
    fetched = jax.ShapeDtypeStruct((1, ids.size, *pools[0].shape[2:]), pools[0].dtype)
    grid = pools[0].shape[2], *ids.shape[::-1]
    return backend.launch(_kernel, (fetched, fetched), name="fetch_pages", grid=grid, warps=8)(pools, ids, lengths)
