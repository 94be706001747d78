"""A state's vectors cross to the device as one array, because each upload costs the host more than its bytes do."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int32


def bundle[State](state: State) -> tuple[State, Int32[np.ndarray, " words"]]:
    """The state with None for each vector that is on the host, and those vectors end to end."""
    leaves, structure = jax.tree.flatten(state)
    words = [leaf if leaf.dtype == bool else leaf.view(np.int32) for leaf in leaves if _is_bundled(leaf)]
    rest = [None if _is_bundled(leaf) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, rest), np.concatenate(words)


def unbundler[State](like: State) -> Callable[[State, Int32[Array, " words"]], State]:
    """What undoes `bundle` on the device, for states like this one."""
    vectors = jax.tree.map(lambda leaf: leaf if _is_bundled(leaf) else False, like)
    ends = list(itertools.accumulate(len(leaf) for leaf in jax.tree.leaves(vectors) if _is_bundled(leaf)))

    def unbundle(state: State, words: Array) -> State:
        parts = iter(jnp.split(words, ends[:-1]))

        def restore(vector: Any, leaf: Any) -> Array:
            if not _is_bundled(vector):
                return leaf
            return next(parts) != 0 if vector.dtype == bool else lax.bitcast_convert_type(next(parts), vector.dtype)

        return jax.tree.map(restore, vectors, state)

    return unbundle


def _is_bundled(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim == 1 and (leaf.itemsize == 4 or leaf.dtype == bool)
