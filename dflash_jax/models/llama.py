"""The Llama family (Llama, Qwen2, Qwen3) as a target."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax.attention import HostKVCache, KVCache, PageTable
from dflash_jax.models.decoder import Convert, Decoder, Projection, convert_weights
from dflash_jax.models.target import Pending, Target, tapped
from pallas_kernels import Weight, weights

# A smaller matrix takes no time to read, and packing it would cost a launch.
_LEAST_PACKED = 2**21


class Llama(struct.PyTreeNode):
    """Follows the `Target` protocol."""

    embedding: Float[Array, "vocab hidden"]
    decoder: Decoder
    untied_head: Weight | None = None

    @property
    def head(self) -> Weight:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def layer_count(self) -> int:
        return len(self.decoder.layers)

    @property
    def max_context(self) -> int:
        return self.decoder.config.rope.max_context

    @property
    def mesh(self) -> Mesh | None:
        return self.decoder.config.mesh

    def empty_cache(self, pages: int, page_size: int) -> KVCache:
        return self.decoder.empty_cache(pages, page_size)

    def forward(
        self,
        cache: KVCache | HostKVCache,
        table: PageTable,
        tokens: Int32[Array, "batch rows"],
        counts: Int32[Array, " batch"],
        *,
        ancestors: Bool[Array, "batch rows rows"] | None = None,
        taps: tuple[int, ...] = (),
    ) -> Pending:
        config = self.decoder.config
        options: dict[str, Any] = {"counts": counts, "ancestors": ancestors, "implementation": config.implementation}

        # A long chunk's rows would crowd the device, so each layer's go to the host at once, past the committed length.
        written = cache if ancestors is None and isinstance(cache, HostKVCache) else None

        def attend(layer: int, *qkv: Array) -> Array:
            nonlocal written
            if written is not None:
                output, _, written = written.attend_and_write(
                    table, layer, *qkv, window=config.windows[layer], **options
                )
                return output
            return cache.attend(table, layer, *qkv, window=config.windows[layer], **options)[0]

        depths = jnp.arange(tokens.shape[1]) if ancestors is None else ancestors.sum(axis=-1, dtype=jnp.int32) - 1
        embedded = self.decoder.embed(self.embedding, tokens)
        outputs, new_rows = self.decoder(embedded, table.lengths[:, None] + depths, attend)
        return Pending(outputs[-1], tapped(embedded, outputs, taps), new_rows if written is None else written)

    def logits(self, hidden: Float[Array, "*rows hidden"], head: Weight | None = None) -> Float32[Array, "*rows vocab"]:
        return self.decoder.logits(hidden, self.head if head is None else head)

    def commit(
        self,
        cache: KVCache | HostKVCache,
        table: PageTable,
        pending: Pending,
        counts: Int32[Array, " batch"],
        path: Int32[Array, "batch rows"] | None = None,
    ) -> KVCache | HostKVCache:
        if isinstance(pending.rows, HostKVCache):
            return pending.rows
        keys, values = zip(*pending.rows, strict=True)
        return cache.write(table, keys, values, counts, order=path, implementation=self.decoder.config.implementation)


def quantize_target(target: Target) -> Llama:
    """With 8-bit weights in its layers and head. This is lossy: it changes the text."""
    return _converted(target, weights.quantize_all)


def pack_target(target: Target) -> Llama:
    """With the bfloat16 weights of its large matrices in about 12 bits each. Nothing is lost."""
    if isinstance(target, Llama) and target.embedding.dtype != jnp.bfloat16:
        raise ValueError(f"pack needs bfloat16 weights, not {target.embedding.dtype}; load them with dtype='bfloat16'")
    return _converted(target, functools.partial(map, weights.pack), _LEAST_PACKED)


def _converted(target: Target, convert: Convert, least_size: int = 0) -> Llama:
    if not isinstance(target, Llama):
        raise ValueError(f"only a Llama, Qwen2 or Qwen3 target can be quantized or packed, not {type(target).__name__}")
    if target.mesh:
        raise ValueError("a target on a mesh cannot be quantized or packed")
    decoder, head = convert_weights((target.decoder, Projection(target.head)), convert, least_size)
    return target.replace(decoder=decoder, untied_head=None if head.weight is target.embedding else head.weight)
