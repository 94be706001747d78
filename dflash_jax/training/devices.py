"""Data parallelism's plumbing: a batch's rows and anchors are divided among a mesh, and all else is on every device.

Each function takes None for the mesh, which means one device.
"""

from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh

from dflash_jax.sharding import AXIS, along, device_count, flattened


def check_divisible(mesh: Mesh | None, **sizes: int) -> None:
    count = device_count(mesh)
    for name, size in sizes.items():
        if size % count:
            raise ValueError(f"{name}={size} cannot be divided among {count} devices; try {size + -size % count}")


def replicate[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """With a copy of each array on every device. Each process of the mesh must give the same values."""
    return put(tree, flattened(mesh), None)


def put[Tree](tree: Tree, mesh: Mesh | None, axis: int | None) -> Tree:
    """Divided along `axis`. Across processes, `jax.device_put` would first send every array round to compare them."""
    if (sharding := along(mesh, axis)) is None:
        return jax.device_put(tree)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__, x.dtype), tree)


def own_copy[Tree](tree: Tree) -> Tree:
    """Of replicated arrays, for work that one process does alone."""
    return jax.tree.map(lambda array: array.addressable_data(0), tree)


# The rest are for a device's own program, inside `across`.


def gathered[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Every device's rows. The gradient of each row is summed, and goes back to the device that it came from."""
    return tree if mesh is None else lax.all_gather(tree, AXIS, tiled=True)


def summed(tree: Any, mesh: Mesh | None) -> Any:
    return tree if mesh is None else lax.psum(tree, AXIS)


def in_whole(rows: Array, mesh: Mesh | None) -> Array:
    """From an index for each of this device's rows to one among every device's."""
    return rows if mesh is None else rows + lax.axis_index(AXIS) * len(rows)
