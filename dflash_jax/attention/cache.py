"""A pool of KV pages, and the table that says which of them hold each sequence."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int32

from dflash_jax.sharding import across, along
from pallas_kernels import Implementation, paged_attention, write_pages

PAGE_SIZE = 128
# The axis of heads: in a pool, in new rows, and in results.
_HEADS = 2

type Layers = Float[Array, "layers batch new kv_heads dim"] | Sequence[Float[Array, "batch new kv_heads dim"]]


class PageTable(struct.PyTreeNode):
    """Position p of sequence b lies in page `pages[b, p // page_size]`. One table can serve several pools."""

    pages: Int32[Array, "batch width"]
    lengths: Int32[Array, " batch"]
    # Where a stateful model keeps each sequence's state. By default that is the sequence's index.
    slots: Int32[Array, " batch"] | None = None

    @classmethod
    def consecutive(cls, page_counts: Sequence[int], width: int | None = None) -> Self:
        """Empty sequences that take the pool's first pages in turn. A shorter one repeats its last, not another's."""
        counts, columns = np.array(page_counts)[:, None], np.arange(width or max(page_counts))
        pages = (counts.cumsum(axis=0) - counts + np.minimum(columns, counts - 1)).clip(0).astype(np.int32)
        return cls(jnp.asarray(pages), jnp.asarray(np.zeros(len(page_counts), np.int32)))

    def advance(self, counts: Int32[Array, " batch"]) -> Self:
        return self.replace(lengths=self.lengths + counts)

    def slots_among(self, count: int) -> Int32[Array, " batch"]:
        if self.slots is None and len(self.lengths) > count:
            raise ValueError(f"{len(self.lengths)} sequences need as many slots, and the cache has {count}")
        return jnp.arange(len(self.lengths)) if self.slots is None else self.slots

    def next_positions(self, rows: int) -> Int32[Array, "batch rows"]:
        return self.lengths[:, None] + jnp.arange(rows)


class KVCache(struct.PyTreeNode):
    """Every layer's pages in one pair of arrays, so that a commit is one write. A `mesh` divides the KV heads."""

    keys: Float[Array, "layers pages kv_heads page_size dim"]
    values: Float[Array, "layers pages kv_heads page_size dim"]
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def empty(
        cls,
        *,
        layers: int,
        pages: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        page_size: int = PAGE_SIZE,
        mesh: Mesh | None = None,
    ) -> Self:
        shape = layers, pages, kv_heads, page_size, head_dim
        if layers * pages * kv_heads * page_size >= 2**31:
            raise ValueError(f"a pool of shape {shape} has too many rows for 32-bit indices; use fewer pages")
        keys, values = (jnp.zeros(shape, dtype, device=along(mesh, _HEADS)) for _ in range(2))
        return cls(keys, values, mesh)

    def attend(
        self,
        table: PageTable,
        layer: int,
        queries: Float[Array, "batch new heads dim"],
        keys: Float[Array, "batch new kv_heads dim"] | None = None,
        values: Float[Array, "batch new kv_heads dim"] | None = None,
        **options: Any,
    ) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"]]:
        """`paged_attention` over this pool. It writes nothing."""
        attend = across(self.mesh, paged_attention, (*[_HEADS] * 5, None, None), _HEADS)
        return attend(queries, keys, values, self.keys, self.values, table.pages, table.lengths, layer=layer, **options)

    def write(
        self,
        table: PageTable,
        keys: Layers,
        values: Layers,
        counts: Int32[Array, " batch"],
        *,
        order: Int32[Array, "batch new"] | None = None,
        implementation: Implementation = None,
    ) -> Self:
        """`write_pages` into this pool: each sequence's first `counts` rows. `table.advance` then commits them."""
        arrays = self.keys, self.values, list(keys), list(values), table.pages, table.lengths, counts
        write = across(self.mesh, write_pages, (*[_HEADS] * 4, None, None, None), _HEADS)
        key_pages, value_pages = write(*arrays, order=order, implementation=implementation)
        return self.replace(keys=key_pages, values=value_pages)
