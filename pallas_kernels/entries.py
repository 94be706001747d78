"""A layer's compressed entries: those committed to pages, and those that the new rows have just closed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import backend, checks
from pallas_kernels.backend import Ref


class PagedEntries(NamedTuple):
    """Entry w of sequence b is in page `page_table[b, w // per_page]` if w is below `committed[b]`, and else in `new`.

    Arrays outside a kernel, references inside it.
    """

    pages: Any  # [layers, pages, per_page, dim]
    layer: Any  # [1]
    page_table: Any  # [batch, width]
    committed: Any  # [batch]
    new: Any  # [batch, most, dim]
    visible: Any  # [batch, rows]: each row sees the entries below this number.

    @property
    def capacity(self) -> int:
        return self.page_table.shape[1] * self.pages.shape[2]

    def check(self, queries: Array) -> None:
        batch, rows, _, dim = queries.shape
        checks.shapes(
            entry_pages=(self.pages, (*self.pages.shape[:3], dim)),
            layer=(self.layer, (1,)),
            page_table=(self.page_table, (batch, self.page_table.shape[-1])),
            committed=(self.committed, (batch,)),
            new_entries=(self.new, (batch, self.new.shape[1], dim)),
            visible=(self.visible, (batch, rows)),
        )
        checks.one_dtype(queries, self.pages, self.new)

    def gather(self, numbers: Array) -> Array:
        """Outside a kernel, for [batch, count] numbers. An entry that does not exist may hold anything."""
        column, slot = jnp.divmod(numbers, self.pages.shape[2])
        page = jnp.take_along_axis(self.page_table, column, axis=1, mode="clip")
        past = (numbers - self.committed[:, None])[..., None]
        new = jnp.take_along_axis(self.new, jnp.maximum(past, 0), axis=1, mode="clip")
        return jnp.where(past < 0, self.pages.at[self.layer[0], page, slot].get(mode="clip"), new)

    def in_pages(self, sequence: Array, numbers: Array) -> tuple[Array, Array]:
        """In a kernel: each entry's page and its slot there."""
        _, pages, per_page, _ = self.pages.shape
        numbers = jnp.clip(numbers, 0, self.capacity - 1)
        return jnp.clip(self.page_table[sequence, lax.div(numbers, per_page)], 0, pages - 1), lax.rem(numbers, per_page)


class Places(NamedTuple):
    """Where a block of keys lies in some array, and which of them count."""

    shared: tuple[Array, ...]  # An index on each of the first axes,
    own: tuple[Array, ...]  # and each key's on the others but the last.
    present: Array

    def load(self, ref: Ref, first: Array | int, channels: int) -> Array:
        """That many channels from `first`, which is a multiple of them."""
        columns, dim = (first + jnp.arange(channels))[None, :], ref.shape[-1]
        index = *self.shared, *(each[:, None] for each in self.own)
        return backend.load(
            ref.at[*index, columns], self.present[:, None] & (columns < dim if dim % channels else True)
        )


def sweep[T](
    find: Callable[[Array], Places], absorb: Callable[[Array, Places, T], T], start: Any, end: Any, carry: T
) -> T:
    """Over blocks of keys. Each is found a turn early: a load that waits for another halves Triton's pipeline."""

    def turn(block: Array, state: tuple[T, tuple[Array, ...], Array]) -> tuple[T, tuple[Array, ...], Array]:
        following = find(block + 1)
        return absorb(block, Places(first.shared, *state[1:]), state[0]), *following[1:]

    # Triton's pipeliner crashes on a carried value that never changes.
    first = find(start)
    return lax.fori_loop(start, end, turn, (carry, *first[1:]))[0]
