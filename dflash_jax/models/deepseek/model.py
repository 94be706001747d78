"""The layers of DeepSeek-V4, and the target that they make."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax.attention import PageTable
from dflash_jax.models.deepseek.attention import Attention, Context, Written
from dflash_jax.models.deepseek.cache import Cache
from dflash_jax.models.deepseek.config import Config
from dflash_jax.models.deepseek.experts import Experts
from dflash_jax.models.deepseek.streams import Connection, Streams
from dflash_jax.models.target import Pending, tapped
from pallas_kernels import Weight, linear


class Layer(struct.PyTreeNode):
    attention_connection: Connection
    attention: Attention
    experts_connection: Connection
    experts: Experts

    def __call__(
        self, streams: Streams, tokens: Int32[Array, "batch rows"], context: Context, index: int, config: Config
    ) -> tuple[Streams, Written]:
        real = context.offsets(tokens.shape[1]) < context.counts[:, None]
        streams, written = self.attention_connection.around(
            lambda inputs: self.attention(inputs, context, index, config), streams, config
        )
        return self.experts_connection.around(
            lambda inputs: (self.experts(inputs, tokens, real, config), written), streams, config
        )


class DeepseekV4(struct.PyTreeNode):
    """Follows the `Target` protocol. Its hidden state, and each tap, is all of the streams side by side."""

    embedding: Float[Array, "vocab hidden"]
    layers: tuple[Layer, ...]
    head_connection: Connection
    untied_head: Weight | None
    config: Config = struct.field(pytree_node=False)

    stateful = True

    @property
    def head(self) -> Weight:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def max_context(self) -> int:
        return self.config.max_context

    def empty_cache(self, pages: int, page_size: int, slots: int = 1) -> Cache:
        return Cache.empty(self.config, pages, page_size, slots, self.embedding.dtype)

    def forward(
        self,
        cache: Cache,
        table: PageTable,
        tokens: Int32[Array, "batch rows"],
        counts: Int32[Array, " batch"],
        *,
        ancestors: Bool[Array, "batch rows rows"] | None = None,
        taps: tuple[int, ...] = (),
    ) -> Pending:
        """Without `ancestors`, a commit takes all of a sequence's rows or none. With them, any prefix of a chain.

        A node that leaves the chain has NaN for its hidden state.
        """
        context, written = Context(cache, table, counts, drafted=ancestors is not None), []
        streams = self.embedding.at[tokens].get(mode="clip")[:, :, None].repeat(self.config.streams, axis=2)
        outputs = [streams.reshape(*tokens.shape, -1)]
        for index, layer in enumerate(self.layers):
            streams, rows = layer(streams, tokens, context, index, self.config)
            outputs.append(streams.reshape(*tokens.shape, -1))
            written.append(rows)
        hidden = outputs[-1]
        if ancestors is not None:
            on_chain = (ancestors == jnp.tri(tokens.shape[1], dtype=bool)).all(axis=-1, keepdims=True)
            hidden = jnp.where(on_chain, hidden, jnp.nan)
        return Pending(hidden, tapped(outputs[0], outputs[1:], taps), written)

    def logits(
        self, hidden: Float[Array, "*rows streams"], head: Weight | None = None
    ) -> Float32[Array, "*rows vocab"]:
        config = self.config
        states = self.head_connection.read(hidden.reshape(*hidden.shape[:-1], config.streams, -1), config)
        head = self.head if head is None else head
        return linear(states, head, out_dtype=jnp.float32, implementation=config.implementation)

    def commit(
        self,
        cache: Cache,
        table: PageTable,
        pending: Pending,
        counts: Int32[Array, " batch"],
        path: Int32[Array, "batch rows"] | None = None,
    ) -> Cache:
        """A chain's only path is its rows in order."""
        (keys, closed), implementation = zip(*pending.rows, strict=True), self.config.implementation
        compressed = {
            name: each.write(table, [layer[name] for layer in closed if name in layer], counts, implementation)
            for name, each in cache.compressed.items()
        }
        return Cache(cache.windows.write(table, keys, counts, implementation), compressed)
