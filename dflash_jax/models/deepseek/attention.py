"""A layer's attention: one key for all heads, over a window and compressed entries."""

import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Float32, Int32

from dflash_jax import compression
from dflash_jax.attention import PageTable
from dflash_jax.models.deepseek.cache import Cache, Closed, compressors
from dflash_jax.models.deepseek.config import Config, Kind
from dflash_jax.models.rope import Rope
from pallas_kernels import backend, choose_entries, latent_attention, linear, rms_norm


class Context(NamedTuple):
    """What a pass's rows follow."""

    cache: Cache
    table: PageTable
    counts: Int32[Array, " batch"]  # Of real rows, those of `earlier` included.
    drafted: bool  # Whether any prefix of the rows may be committed, and not just all of them.
    earlier: Float[Array, "batch pending dim"] | None = None  # Keys between the committed ones and the rows' own.

    def offsets(self, rows: int) -> Int32[Array, " rows"]:
        """From the committed length."""
        return jnp.arange(rows) + (0 if self.earlier is None else self.earlier.shape[1])


class Written(NamedTuple):
    """What a layer's commit takes."""

    keys: Float[Array, "batch rows dim"]
    closed: dict[str, Closed]


class Compressor(struct.PyTreeNode):
    bias: Float32[Array, "ratio width"]
    gain: Float32[Array, " dim"]


class Attention(struct.PyTreeNode):
    # Rows for the queries' low rank, the key, each compressor's values and gates, and any indexer's head weights.
    inputs: Float[Array, "parts hidden"]
    query_gain: Float32[Array, " rank"]
    key_gain: Float32[Array, " dim"]
    queries: Float[Array, "heads_times_dim rank"]
    index_queries: Float[Array, "index_heads_times_dim rank"] | None
    compressors: dict[str, Compressor]
    sinks: Float32[Array, " heads"]
    grouped_out: Float[Array, "groups output_rank channels"]
    out: Float[Array, "hidden groups_times_output_rank"]
    kind: Kind = struct.field(pytree_node=False)

    def __call__(
        self, inputs: Float[Array, "batch rows hidden"], context: Context, layer: int, config: Config
    ) -> tuple[Float[Array, "batch rows hidden"], Written]:
        (batch, rows, _), dtype, (cache, table, counts, *_) = inputs.shape, inputs.dtype, context
        options: dict[str, Any] = {"implementation": config.implementation}
        positions = table.lengths[:, None] + context.offsets(rows)
        rotate = functools.partial(_rotate, rope=self._rope(config), positions=positions)

        parts = self._project(inputs, config)
        low_rank = rms_norm(parts["queries"], self.query_gain, config.eps).astype(dtype)

        def heads(weight: Array, count: int) -> Array:
            return linear(low_rank, weight, **options).reshape(batch, rows, count, -1)

        queries = rotate(rms_norm(heads(self.queries, config.heads), jnp.ones(()), config.eps))
        keys = self._keys(parts, positions, config)
        keys = keys if context.earlier is None else jnp.concatenate([context.earlier, keys], axis=1)

        place = config.kinds[:layer].count(self.kind)
        closed = {name: self._compress(name, parts[name], context, place, config) for name in self.compressors}
        entries = {name: cache.compressed[name].of_layer(place, table, closed[name], positions) for name in closed}
        chosen = None
        if self.index_queries is not None:
            # The scores' positive scale is left out, because only their order counts.
            asking = rotate(heads(self.index_queries, config.index_heads))
            chosen = choose_entries(asking, parts["index weights"], entries.pop("index"), config.index_top, **options)

        seen = cache.windows.of_layer(layer, table), next(iter(entries.values()), None), chosen
        attended, _ = latent_attention(queries, keys, counts, self.sinks, *seen, **options)
        # The values are the rotated keys, so turning back leaves only their distance from the row.
        attended = rotate(attended, positions=-positions).reshape(batch, rows, config.output_groups, -1)
        grouped = jnp.einsum("brgi,goi->brgo", attended, self.grouped_out, precision=backend.precision(dtype))
        return linear(grouped.reshape(batch, rows, -1), self.out, **options), Written(keys, closed)

    def keys(
        self, inputs: Float[Array, "batch rows hidden"], positions: Int32[Array, "batch rows"], config: Config
    ) -> Float[Array, "batch rows dim"]:
        """Just what the window keeps."""
        return self._keys(self._project(inputs, config), positions, config)

    def _rope(self, config: Config) -> Rope:
        return config.window_rope if self.kind == Kind.WINDOW else config.compressed_rope

    def _project(self, inputs: Array, config: Config) -> dict[str, Array]:
        widths = {"queries": config.query_rank, "keys": config.head_dim}
        widths |= {name: 2 * sizes.width for name, sizes in compressors(config, self.kind).items()}
        whole = linear(inputs, self.inputs, out_dtype=jnp.float32, implementation=config.implementation)
        parts = jnp.split(whole, list(itertools.accumulate(widths.values())), axis=-1)
        return dict(zip([*widths, "index weights"], parts, strict=True))

    def _keys(self, parts: dict[str, Array], positions: Array, config: Config) -> Array:
        normed = rms_norm(parts["keys"], self.key_gain, config.eps)
        return _rotate(normed, self._rope(config), positions).astype(self.inputs.dtype)

    def _compress(self, name: str, rows: Array, context: Context, place: int, config: Config) -> Closed:
        own, state, table = self.compressors[name], context.cache.compressed[name].state, context.table
        speculation = compression.speculate(
            state, rows, own.bias, table.lengths, counts=context.counts, slots=table.slots_among(state.pools.shape[1]),
            layer=place, prefixes=context.drafted, implementation=config.implementation,
        )  # fmt: skip
        values, first = speculation.entries.values, speculation.entries.first
        starts = (first[:, None] + jnp.arange(values.shape[1])) * state.ratio
        entries = _rotate(rms_norm(values, own.gain, config.eps), config.compressed_rope, starts)
        return Closed(speculation, entries.astype(self.inputs.dtype))


def _rotate(rows: Float[Array, "batch rows *heads dim"], rope: Rope, positions: Int32[Array, "batch rows"]) -> Array:
    """Turns adjacent pairs of the last channels."""
    cos, sin = (each if rows.ndim == 3 else each[:, :, None] for each in rope(positions))
    kept, turning = jnp.split(rows, [rows.shape[-1] - 2 * cos.shape[-1]], axis=-1)
    x, y = turning[..., 0::2], turning[..., 1::2]
    turned = jnp.stack([x * cos - y * sin, x * sin + y * cos], axis=-1).reshape(turning.shape)
    return jnp.concatenate([kept, turned.astype(rows.dtype)], axis=-1)
