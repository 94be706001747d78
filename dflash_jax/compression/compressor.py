"""The compressor's three calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int32

from dflash_jax import checks
from dflash_jax.compression.state import CompressedState, Entries, Speculation
from pallas_kernels import Implementation, write_rows
from pallas_kernels.checks import shapes, within
from pallas_kernels.compression import Operands, pool_chunks, pool_prefixes


def extend(
    state: CompressedState,
    rows: Float[Array, "batch new channels"],
    bias: Float[Array, "ratio width"],
    lengths: Int32[ArrayLike, " batch"],
    *,
    counts: Int32[ArrayLike, " batch"] | None = None,
    slots: Int32[ArrayLike, " batch"] | None = None,
    layer: int | Int32[Array, ""] = 0,
    implementation: Implementation = None,
) -> tuple[CompressedState, Entries]:
    """Appends rows to one layer, and returns the entries that they close. The arguments are as for `speculate`."""
    options: dict[str, Any] = {"counts": counts, "slots": slots, "layer": layer, "implementation": implementation}
    whole = speculate(state, rows, bias, lengths, prefixes=False, **options)
    # To the write, the layers' slots are all one layer's.
    layers, size, *rest = state.pools.shape
    flat, places = state.pools.reshape(1, layers * size, *rest), layer * size + whole.slots
    whole = whole.replace(slots=jnp.where(within(whole.slots, size), places, -1), layer=0)
    written = commit(state.replace(pools=flat), [whole], whole.counts, implementation=implementation)
    return state.replace(pools=written.pools.reshape(state.pools.shape)), whole.entries


def speculate(
    state: CompressedState,
    rows: Float[Array, "batch new channels"],
    bias: Float[Array, "ratio width"],
    lengths: Int32[ArrayLike, " batch"],
    *,
    counts: Int32[ArrayLike, " batch"] | None = None,
    slots: Int32[ArrayLike, " batch"] | None = None,
    layer: int | Int32[Array, ""] = 0,
    prefixes: bool = True,
    implementation: Implementation = None,
) -> Speculation:
    """The state after every prefix of each draft, and the entries that close. It writes nothing.

    Args:
        state: What is committed.
        rows: Each is `width` values, then `width` gates. The width is the state's `dim`, or twice that with overlap.
        bias: Added to the gates, by position in the chunk.
        lengths: The tokens committed so far.
        counts: The rows that each sequence has (default: all). With none it is idle. Later rows may hold NaN.
        slots: Each sequence's place in the state (default: its index). Those that are not idle must differ.
        layer: The state's.
        prefixes: If false, only whole drafts can be committed, and long ones are much faster.
        implementation: "triton" or "xla". The default is the kernels on a GPU and XLA elsewhere.
    """
    if bias.shape[:1] != (state.ratio,):
        raise ValueError(f"bias must have a row for each of the state's {state.ratio} positions, not {bias.shape}")
    batch, new, (layers, size, *_) = len(rows), rows.shape[1] if rows.ndim > 1 else 0, state.pools.shape
    if slots is None and rows.ndim == 3 and batch > size:
        raise ValueError(f"{batch} sequences need as many slots, and the state has {size}")
    known_layer = checks.integer("layer", known[0], 0, layers - 1) if (known := _known(layer)) else None
    counts = np.full(batch, new) if counts is None else counts
    slots = np.arange(batch) if slots is None else slots
    x = Operands.of(state.pools, layer, rows, bias, *map(_integers, (slots, lengths, counts)))
    _check_rows(slots, lengths, counts, new, size)
    states, values = (pool_prefixes if prefixes else pool_chunks)(x, implementation)
    first, counts = lax.div(x.lengths, state.ratio), jnp.clip(x.counts, 0, new)
    entries = Entries(values, first, lax.div(x.lengths + counts, state.ratio) - first)
    return Speculation(states, entries, x.slots, jnp.ones_like(counts) if prefixes else counts, counts, known_layer)


def commit(
    state: CompressedState,
    speculations: Sequence[Speculation],
    accepted: Int32[ArrayLike, " batch"],
    *,
    implementation: Implementation = None,
) -> CompressedState:
    """The state with each draft's first `accepted` rows, in every layer. 0 leaves a slot as it is.

    There is one speculation for each layer, all on the same slots and counts. A count that they do not hold raises.
    Under `jit`, where nothing can raise, it makes that slot's state NaN, unless the sequence is idle.
    """
    if isinstance(speculations, Speculation) or len(speculations) != len(state.pools):
        raise ValueError(f"commit takes a list with a speculation for each of the state's {len(state.pools)} layers")
    if not speculations:
        return state
    first, counts = speculations[0], _integers(accepted)
    shapes(accepted=(counts, first.counts.shape))
    for layer, each in enumerate(speculations):
        if each.layer not in (layer, None):
            raise ValueError(f"speculations[{layer}] was made with layer={each.layer}, not layer={layer}")
        if (both := _known(each.slots, each.counts, first.slots, first.counts)) and both[:2] != both[2:]:
            raise ValueError(f"speculations[{layer}] has other slots or counts than the first")
    shapes(**{"a speculation's states": (first.states, (*first.states.shape[:2], *state.pools.shape[2:]))})
    if known := _known(accepted, first.least, first.counts):
        for count, least, most in zip(*known, strict=True):
            checks.integer("an accepted count", count, least if count and least > 1 else 0, most)
    sources = jnp.where(counts <= first.counts, counts - first.least, -1)
    places = jnp.where((counts != 0) & (first.counts > 0), first.slots, -1)
    pools = state.pools.reshape(*state.pools.shape[:2], -1)
    rows = [each.states.reshape(*each.states.shape[:2], -1) for each in speculations]
    pools = write_rows(pools, rows, sources[:, None], places[:, None], implementation=implementation)
    return state.replace(pools=pools.reshape(state.pools.shape))


def _integers(values: Any) -> Array:
    if not jnp.issubdtype((array := jnp.asarray(values)).dtype, jnp.integer):
        raise ValueError(f"lengths, counts and slots must be integers, not {array.dtype}")
    return array


def _known(*arrays: Any) -> list[Any] | None:
    """Their values, unless any is being traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
    return None if traced else [np.asarray(each).tolist() for each in arrays]


def _check_rows(slots: Any, lengths: Any, counts: Any, new: int, slot_count: int) -> None:
    for [length] in zip(*_known(lengths) or (), strict=True):
        checks.integer("a length", length, 0, np.iinfo(np.int32).max - new)
    for [count] in zip(*_known(counts) or (), strict=True):
        checks.integer("a count of rows", count, 0, new)
    busy = [slot for slot, count in zip(*_known(slots, counts) or (), strict=True) if count]
    for slot in busy:
        checks.integer("a slot of this state", slot, 0, slot_count - 1)
    if len(set(busy)) < len(busy):
        raise ValueError("two sequences that are not idle have the same slot")
