"""A pool of KV pages in pinned host memory, for contexts that the device cannot hold."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int32

from dflash_jax import checks
from dflash_jax.attention.cache import PAGE_SIZE, Layers, PageTable
from pallas_kernels import Implementation, backend
from pallas_kernels.offloaded_attention import offloaded_attention, write_host_pages

BLOCK = 16_384

type Rows = Float[Array, "batch new kv_heads dim"]


class HostKVCache(struct.PyTreeNode):
    """Works as a `KVCache` does. Attention brings a layer's pages to the device `block` tokens at a time."""

    keys: tuple[Float[Array, "1 pages kv_heads page_size dim"], ...]
    values: tuple[Float[Array, "1 pages kv_heads page_size dim"], ...]
    block: int = struct.field(pytree_node=False)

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
        block: int = BLOCK,
    ) -> Self:
        checks.integer("block", block, 1)
        shape = 1, pages, kv_heads, page_size, head_dim
        # A CPU's own memory is the host's.
        place = jnp.zeros(0).sharding.with_memory_kind("pinned_host") if backend.on_gpu() else None
        keys, values = (tuple(jax.device_put(np.zeros(shape, dtype), place) for _ in range(layers)) for _ in range(2))
        return cls(keys, values, block)

    def attend(
        self,
        table: PageTable,
        layer: int,
        queries: Float[Array, "batch new heads dim"],
        keys: Rows | None = None,
        values: Rows | None = None,
        **options: Any,
    ) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"]]:
        """As `KVCache.attend`. It writes nothing."""
        return self._attend(table, layer, queries, keys, values, **options)[:2]

    def attend_and_write(
        self,
        table: PageTable,
        layer: int,
        queries: Float[Array, "batch new heads dim"],
        keys: Rows,
        values: Rows,
        **options: Any,
    ) -> tuple[Float[Array, "batch new heads dim"], Float32[Array, "batch new heads"], Self]:
        """`attend`, and `write` for that layer, so that a prefill holds only one layer's rows on the device."""
        output, lse, (key_pages, value_pages) = self._attend(table, layer, queries, keys, values, store=True, **options)
        all_keys, all_values = list(self.keys), list(self.values)
        all_keys[layer], all_values[layer] = key_pages, value_pages
        return output, lse, self.replace(keys=tuple(all_keys), values=tuple(all_values))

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
        """As `KVCache.write`. Whatever the `implementation`, a GPU takes the kernel, for XLA cannot reach the host."""
        if not len(keys) == len(values) == len(self.keys):
            raise ValueError(
                f"the pool has {len(self.keys)} layers, not {len(keys)} of keys and {len(values)} of values"
            )
        layers = zip(zip(self.keys, self.values, strict=True), zip(keys, values, strict=True), strict=True)
        written = [write_host_pages(*layer, table.pages, table.lengths, counts, order=order) for layer in layers]
        key_pages, value_pages = zip(*written, strict=True)
        return self.replace(keys=key_pages, values=value_pages)

    def _attend(self, table: PageTable, layer: int, *qkv: Array | None, **options: Any) -> Any:
        layer = checks.integer("layer", layer, 0, len(self.keys) - 1)
        pools = self.keys[layer], self.values[layer]
        return offloaded_attention(*qkv, *pools, table.pages, table.lengths, block=self.block, **options)
