"""Programs that move blocks to and from pinned host memory, within a launch of `prefill_attention`.

That launch leaves no room on a multiprocessor for another, and XLA does not reliably run two side by side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from pallas_kernels.backend import Ref

# For each direction. These fill the bus.
_PROGRAMS = 3


class Ferry(NamedTuple):
    """Loads the first `loads` tokens of the host's pages `ids`, and stores `stores` new rows after `skipped`."""

    host: Any  # The keys' and the values' pools.
    ids: Any
    loads: Any
    page_table: Any
    lengths: Any
    skipped: Any  # These bring each length to a multiple of the block.
    stores: Any

    def run(
        self, host: Ref, ring: Ref, new: Ref | None, sequence: Array, program: Array, programs: int, staging: Any
    ) -> None:
        """One warpgroup's part, for keys or for values. The sequence has consecutive pages in `ring`."""
        (buffer, arrived), (_, _, kv_heads, page_size, _) = staging, host.shape
        size, width, team = buffer.shape[0], self.ids.shape[1], min(_PROGRAMS, programs)

        def slots(position: Array) -> tuple[Array, Any]:
            return lax.div(position, page_size), pl.ds(lax.rem(position, page_size), size)

        def load(position: Array, kv_head: Array) -> tuple[Ref, Ref]:
            column, span = slots(position)
            page = self.ids[sequence, column]
            return host.at[0, page, kv_head, span], ring.at[sequence * width + column, kv_head, span]

        def store(position: Array, kv_head: Array) -> tuple[Ref, Ref]:
            position += self.skipped[sequence]
            column, span = slots(self.lengths[sequence] + position)
            page = self.page_table[sequence, column]
            return new.at[sequence, pl.ds(position, size), kv_head], host.at[0, page, kv_head, span]  # type: ignore[union-attr]

        def share(route: Callable[[Array, Array], tuple[Ref, Ref]], tokens: Array, member: Array) -> None:
            turns = pl.cdiv(pl.cdiv(tokens, size) * kv_heads - member, team)

            @pl.loop(0, turns * (member < team).astype(jnp.int32))
            def move(turn: Array) -> None:
                index = member + turn * team
                source, destination = route(lax.div(index, kv_heads) * size, lax.rem(index, kv_heads))
                gpu.copy_gmem_to_smem(source, buffer, arrived)
                gpu.barrier_wait(arrived)
                gpu.copy_smem_to_gmem(buffer, destination)
                gpu.wait_smem_to_gmem(0, wait_read_only=True)

        share(load, self.loads[sequence], program)
        if new is not None:
            share(store, self.stores[sequence], programs - 1 - program)
        gpu.wait_smem_to_gmem(0)
