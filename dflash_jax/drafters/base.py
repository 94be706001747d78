"""What a drafter sees, and what it must do."""

import dataclasses
from typing import Any, Self

import jax
from flax import struct
from jax import Array
from jaxtyping import Float, Int32, Key, UInt32

from dflash_jax.attention import PageTable
from dflash_jax.models import Shortlist, Target
from dflash_jax.tree import Tree, pick


class History(struct.PyTreeNode):
    """The text so far: `table.lengths` committed tokens, then the anchor, which the target has not yet run."""

    tokens: Int32[Array, "batch max_context"]
    table: PageTable
    budgets: Int32[Array, " batch"]  # Tokens still wanted; 0 for an idle row.
    seeds: UInt32[Array, "batch 2"]
    shortlist: Shortlist | None = None  # If set, no other token can be accepted.
    # The nodes that will be verified, or None for the drafter's own choice. A larger tree is cut to its first nodes.
    nodes: int | None = struct.field(pytree_node=False, default=None)

    @property
    def anchor(self) -> Int32[Array, " batch"]:
        return pick(self.tokens, self.table.lengths[:, None])[:, 0]

    @property
    def keys(self) -> Key[Array, " batch"]:
        """For `jax.random`, from each request's seed and position. They are unrelated to the sampler's noise."""
        seeds = jax.random.wrap_key_data(self.seeds, impl="threefry2x32")
        return jax.vmap(jax.random.fold_in)(seeds, self.table.lengths)


class Committed(struct.PyTreeNode):
    """Rows that the target has just committed: each sequence's first `counts`, from position `table.lengths`."""

    taps: Float[Array, "batch rows taps_times_hidden"]
    next_tokens: Int32[Array, "batch rows"]
    counts: Int32[Array, " batch"]
    table: PageTable


class Drafter(struct.PyTreeNode):
    """The base of all drafters. By itself it proposes nothing, which is plain decoding.

    A subclass is a frozen dataclass and a pytree, and its methods run under `jit`.
    """

    # Whether it multiplies by its weights once for each draft, and not once for all. `tree="auto"` prices that.
    stepwise = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(field.name == "taps" and field.metadata.get("pytree_node", True) for field in dataclasses.fields(cls)):
            raise TypeError(f"{cls.__name__}.taps would be traced; declare it with struct.field(pytree_node=False)")

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose outputs `observe` receives."""
        return ()

    def check(self, target: Target) -> None:
        """Raises if this drafter cannot serve `target`."""

    def prepare(self, target: Target) -> Self:
        """The drafter with whatever is worth making once before generating. An engine calls this."""
        return self

    def multiplied_weights(self, target: Target) -> Any:
        """A pytree of the weights that a proposal multiplies by, from which `tree="auto"` prices it."""
        return ()

    def empty_cache(self, pages: int, page_size: int) -> Any:
        """Storage laid out by the target's page table. Later requests reuse it uncleared."""
        return None

    def observe(self, cache: Any, committed: Committed) -> Any:
        return cache

    def propose(self, cache: Any, target: Target, history: History) -> Tree:
        return Tree.chain(history.anchor, history.tokens[:, :0])
