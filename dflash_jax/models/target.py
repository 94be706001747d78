"""What decoding needs of the model whose text it produces."""

from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax.attention import PageTable
from pallas_kernels import Weight


class Pending(struct.PyTreeNode):
    """What a forward pass computed for its rows. None of it is in the cache yet."""

    hidden: Float[Array, "batch rows hidden"]  # Before the final norm.
    taps: Float[Array, "batch rows taps_times_hidden"]
    rows: Any  # Whatever arrays the target's `commit` takes.


class Target(Protocol):
    """A pytree whose methods are pure. A forward pass only reads the cache, so nothing is ever rolled back."""

    @property
    def embedding(self) -> Float[Array, "vocab hidden"]: ...

    @property
    def head(self) -> Weight: ...

    @property
    def layer_count(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    def empty_cache(self, pages: int, page_size: int) -> Any: ...

    def forward(
        self,
        cache: Any,
        table: PageTable,
        tokens: Int32[Array, "batch rows"],
        counts: Int32[Array, " batch"],
        *,
        ancestors: Bool[Array, "batch rows rows"] | None = None,
        taps: tuple[int, ...] = (),
    ) -> Pending:
        """Runs each sequence's first `counts` rows after its committed tokens: as a tree, or else in order.

        Tap i is the residual stream that leaves layer i, with no norm applied even after the last layer.
        Tap -1 is the embedding.
        """

    def logits(self, hidden: Float[Array, "*rows hidden"], head: Weight | None = None) -> Float32[Array, "*rows vocab"]:
        """`head` is some rows of the model's own, to compute only their logits."""

    def commit(
        self,
        cache: Any,
        table: PageTable,
        pending: Pending,
        counts: Int32[Array, " batch"],
        path: Int32[Array, "batch rows"] | None = None,
    ) -> Any:
        """The cache with the first `counts` rows of `path` (default: in order) appended. It is as wide as `pending`."""


def is_stateful(model: object) -> bool:
    """Whether a target or drafter sets `stateful`, to keep a running state for each sequence besides its pages.

    Its `empty_cache` then takes a number of `slots`, and `PageTable.slots` says whose each is. Such a state cannot
    branch, so such a target verifies only chains, and pages alone cannot give it a prefix.
    """
    return getattr(model, "stateful", False)


def mesh_of(target: object) -> Mesh | None:
    """The devices that a target's weights are divided among, if it sets `mesh`."""
    return getattr(target, "mesh", None)


def tapped(embedded: Array, outputs: list[Array], taps: tuple[int, ...]) -> Array:
    """`Pending.taps`, from each layer's output."""
    streams = [embedded, *outputs]
    return jnp.concatenate([streams[layer + 1] for layer in taps], axis=-1) if taps else embedded[..., :0]
