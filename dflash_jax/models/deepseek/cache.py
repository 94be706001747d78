"""What DeepSeek-V4 keeps of a sequence: in its slot the windows and open chunks, and in its pages the entries."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from dflash_jax import compression
from dflash_jax.attention import PageTable
from dflash_jax.compression import CompressedState, Speculation
from dflash_jax.models.deepseek.config import Config, Kind
from dflash_jax.tree import pick
from pallas_kernels import Implementation, PagedEntries, Window, write_rows
from pallas_kernels.checks import within


class Windows(struct.PyTreeNode):
    """A ring of each layer's latest keys, for each slot."""

    rings: Float[Array, "layers slots window dim"]

    @classmethod
    def empty(cls, config: Config, layers: int, slots: int, dtype: DTypeLike) -> Self:
        return cls(jnp.zeros((layers, slots, config.window, config.head_dim), dtype))

    def of_layer(self, layer: int, table: PageTable) -> Window:
        return Window(self.rings, jnp.array([layer]), table.slots_among(self.rings.shape[1]), table.lengths)

    def write(
        self, table: PageTable, keys: Sequence[Array], counts: Int32[Array, " batch"], implementation: Implementation
    ) -> Self:
        """Of each sequence's first `counts` keys, as many of the last as fit."""
        _, slots, size, _ = self.rings.shape
        sources = counts[:, None] - 1 - jnp.arange(min(size, keys[0].shape[1]))
        places = table.slots_among(slots)[:, None] * size + (table.lengths[:, None] + sources) % size
        places = jnp.where(sources >= 0, places, -1)
        return self.replace(rings=write_rows(self.rings, keys, sources, places, implementation=implementation))


class Closed(NamedTuple):
    """A layer's speculation, and its entries as attention reads them."""

    speculation: Speculation
    entries: Float[Array, "batch most dim"]


class Compressed(struct.PyTreeNode):
    """All the layers of one kind of compressor."""

    pages: Float[Array, "layers pages per_page dim"]
    state: CompressedState

    def of_layer(self, layer: int, table: PageTable, closed: Closed, positions: Array) -> PagedEntries:
        """A chunk's last token already sees its entry."""
        committed, visible = closed.speculation.entries.first, (positions + 1) // self.state.ratio
        return PagedEntries(self.pages, jnp.array([layer]), table.pages, committed, closed.entries, visible)

    def write(
        self, table: PageTable, layers: Sequence[Closed], counts: Int32[Array, " batch"], implementation: Implementation
    ) -> Self:
        (speculations, entries), ratio, per_page = zip(*layers, strict=True), self.state.ratio, self.pages.shape[2]
        sources = jnp.broadcast_to(jnp.arange(entries[0].shape[1]), entries[0].shape[:2])
        numbers = table.lengths[:, None] // ratio + sources
        column, slot = jnp.divmod(numbers, per_page)
        kept = (numbers < (table.lengths + counts)[:, None] // ratio) & within(column, table.pages.shape[1])
        places = jnp.where(kept, pick(table.pages, column) * per_page + slot, -1)
        return self.replace(
            pages=write_rows(self.pages, entries, sources, places, implementation=implementation),
            state=compression.commit(self.state, speculations, counts, implementation=implementation),
        )


class Cache(struct.PyTreeNode):
    windows: Windows
    compressed: dict[str, Compressed]  # By the names in `compressors`, if any layer has that one.

    @classmethod
    def empty(cls, config: Config, pages: int, page_size: int, slots: int, dtype: DTypeLike) -> Self:
        def compressed(kind: Kind, sizes: "Sizes") -> Compressed:
            layers, (dim, ratio, overlap) = config.kinds.count(kind), sizes
            state = CompressedState.empty(layers=layers, slots=slots, dim=dim, ratio=ratio, overlap=overlap)
            return Compressed(jnp.zeros((layers, pages, page_size // ratio, dim), dtype), state)

        kinds = dict.fromkeys(config.kinds)
        if page_size % (
            least := math.lcm(*(each.ratio for kind in kinds for each in compressors(config, kind).values()))
        ):
            raise ValueError(f"page_size={page_size} must be a multiple of {least}, to hold this model's whole chunks")
        each = {name: compressed(kind, sizes) for kind in kinds for name, sizes in compressors(config, kind).items()}
        return cls(Windows.empty(config, len(config.kinds), slots, dtype), each)


class Sizes(NamedTuple):
    dim: int
    ratio: int
    overlap: bool

    @property
    def width(self) -> int:
        return self.dim * (1 + self.overlap)


def compressors(config: Config, kind: Kind) -> dict[str, Sizes]:
    """Those of a layer of that kind."""
    sparse = Sizes(config.head_dim, config.sparse_ratio, overlap=True)
    return {
        Kind.WINDOW: {},
        Kind.SPARSE: {"sparse": sparse, "index": sparse._replace(dim=config.index_dim)},
        Kind.DENSE: {"dense": Sizes(config.head_dim, config.dense_ratio, overlap=False)},
    }[kind]
