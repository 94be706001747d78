"""DeepSeek-V4's own multi-token prediction head: one more layer, run once for each draft."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Float32

from dflash_jax import checks
from dflash_jax.drafters.base import Committed, Drafter, History
from dflash_jax.models import DeepseekV4, Target
from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.models.deepseek.attention import Context
from dflash_jax.models.deepseek.cache import Cache, Windows
from dflash_jax.models.deepseek.config import Config, Kind
from dflash_jax.models.deepseek.files import MTP_PREFIX, open_tensors, read_head_connection, read_layer
from dflash_jax.models.deepseek.model import Layer
from dflash_jax.models.deepseek.streams import Connection, Streams
from dflash_jax.tree import Tree
from pallas_kernels import linear, rms_norm, write_rows
from pallas_kernels.sampling import best_token

# Each draft is another copy of the layer in the round's program.
_MOST_NODES = 32


class MTPCache(struct.PyTreeNode):
    windows: Windows
    last: Float[Array, "1 slots streams_times_hidden"]  # The layer's input at the last committed position.


class MTP(Drafter):
    """Row i joins the target's streams at position i with token i + 1, and predicts token i + 2.

    Its chain has `nodes` nodes, the anchor included.
    """

    embedding: Float[Array, "vocab hidden"]  # The target's own array.
    token_gain: Float32[Array, " hidden"]
    token_projection: Float[Array, "hidden hidden"]
    stream_gain: Float32[Array, " hidden"]
    stream_projection: Float[Array, "hidden hidden"]
    layer: Layer
    head_connection: Connection
    config: Config = struct.field(pytree_node=False)
    nodes: int = struct.field(pytree_node=False, default=4)

    stateful = stepwise = True

    @property
    def taps(self) -> tuple[int, ...]:
        return (len(self.config.kinds) - 1,)

    def check(self, target: Target) -> None:
        checks.integer("the MTP head's nodes", self.nodes, 1, _MOST_NODES)
        own = self.config, self.embedding.dtype
        if not isinstance(target, DeepseekV4) or (target.config, target.embedding.dtype) != own:
            raise ValueError("the MTP head is for another model, dtype or implementation; use load_mtp(folder, target)")

    def multiplied_weights(self, target: Target) -> Any:
        return self.token_projection, self.stream_projection, self.layer, target.head

    def empty_cache(self, pages: int, page_size: int, slots: int = 1) -> MTPCache:
        config, dtype = self.config, self.embedding.dtype
        last = jnp.zeros((1, slots, config.streams * config.hidden_size), dtype)
        return MTPCache(Windows.empty(config, 1, slots, dtype), last)

    def observe(self, cache: MTPCache, committed: Committed) -> MTPCache:
        """A lone layer's keys follow from its inputs, so nothing here attends."""
        config, table, counts, tokens = self.config, committed.table, committed.counts, committed.next_tokens
        positions = table.next_positions(tokens.shape[1])
        streams = self._inputs(committed.taps.reshape(*tokens.shape, config.streams, -1), tokens, positions)
        keys = self.layer.attention.keys(self.layer.attention_connection.read(streams, config), positions, config)
        slots = jnp.where(counts > 0, table.slots_among(cache.last.shape[1]), -1)
        rows, places = [streams.reshape(*tokens.shape, -1)], (counts[:, None] - 1, slots[:, None])
        last = write_rows(cache.last, rows, *places, implementation=config.implementation)
        return MTPCache(cache.windows.write(table, [keys], counts, config.implementation), last)

    def propose(self, cache: MTPCache, target: Target, history: History) -> Tree:
        config, shortlist = self.config, history.shortlist
        # The last committed row runs first, now that its output is wanted.
        table = history.table.replace(lengths=jnp.maximum(history.table.lengths - 1, 0))
        streams = cache.last.at[0, table.slots_among(cache.last.shape[1])].get(mode="clip")
        streams = streams.reshape(len(streams), 1, config.streams, -1)
        tokens, keys = [history.anchor[:, None]], None
        for step in range(min(history.nodes or self.nodes, self.nodes) - 1):
            if step:
                streams = self._inputs(streams, tokens[-1], table.lengths[:, None] + step)
            context = Context(Cache(cache.windows, {}), table, (history.budgets > 0) * (step + 1), True, keys)
            streams, (keys, _) = self.layer(streams, tokens[-1], context, 0, config)
            states, head = self.head_connection.read(streams, config), shortlist.head if shortlist else target.head
            best = best_token(linear(states, head, out_dtype=jnp.float32, implementation=config.implementation))
            tokens.append(shortlist.ids[best] if shortlist else best)
        return Tree.chain(history.anchor, jnp.concatenate(tokens, axis=1)[:, 1:])

    def _inputs(self, streams: Streams, tokens: Array, positions: Array) -> Streams:
        def project(rows: Array, gain: Array, weight: Array) -> Array:
            return linear(rms_norm(rows, gain, self.config.eps), weight, implementation=self.config.implementation)

        embedded = jnp.where(positions[..., None] > 0, self.embedding.at[tokens].get(mode="clip"), 0)
        of_tokens = project(embedded, self.token_gain, self.token_projection)
        return project(streams, self.stream_gain, self.stream_projection) + of_tokens[:, :, None]


def load_mtp(source: Source | Checkpoint, target: Target, *, nodes: int = MTP.nodes) -> MTP:
    """Reads the head from the checkpoint that `target` came from."""
    if not isinstance(target, DeepseekV4):
        raise ValueError(f"drafter='mtp' needs a DeepSeek-V4 target, not {type(target).__name__}")
    checkpoint, config = Checkpoint.of(source), target.config
    tensors, hidden = open_tensors(checkpoint, target.embedding.dtype, mtp=True), config.hidden_size
    if f"{MTP_PREFIX}e_proj.weight" not in tensors:
        raise ValueError(
            f"{checkpoint.name} has no MTP head ({MTP_PREFIX}e_proj.weight), which transformers' save_pretrained "
            "leaves out; use drafter='ngram' or None"
        )
    head = MTP(
        embedding=target.embedding,
        token_gain=tensors.take(f"{MTP_PREFIX}enorm.weight", hidden, dtype=jnp.float32),
        token_projection=tensors.take(f"{MTP_PREFIX}e_proj.weight", hidden, hidden),
        stream_gain=tensors.take(f"{MTP_PREFIX}hnorm.weight", hidden, dtype=jnp.float32),
        stream_projection=tensors.take(f"{MTP_PREFIX}h_proj.weight", hidden, hidden),
        layer=read_layer(tensors, MTP_PREFIX, config, Kind.WINDOW, hashed=False),
        head_connection=read_head_connection(tensors, MTP_PREFIX, config),
        config=config,
        nodes=nodes,
    )
    tensors.finish(unused=("emb.tok_emb.weight", ".head.weight"))  # Copies of the target's.
    head.check(target)
    return head
