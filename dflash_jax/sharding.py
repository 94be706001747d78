"""What generation and training need of a mesh. Arrays keep their whole shapes, and only kernels see a device's part.

Each function takes None for the mesh, which means one device, and then does nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "tensor"


def flattened(mesh: Mesh | None) -> Mesh | None:
    """All of its devices along `AXIS`, with shardings left out of types so that a drafter can ignore them."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    if not mesh.local_devices:
        raise ValueError(f"the mesh has no device of process {jax.process_index()}")
    return Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))


def line_of(mesh: Mesh | None) -> Mesh | None:
    """`flattened`, for a mesh that generation can use."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.size not in mesh.axis_sizes:
        raise ValueError(f"mesh must be a jax.sharding.Mesh with all of its devices on one axis, not {mesh!r}")
    if mesh.is_multi_process:
        raise ValueError("generation needs a mesh of this process's own devices; use jax.local_devices()")
    return flattened(mesh)


def check_no_other(mesh: Mesh | None) -> None:
    if mesh and (ambient := jax.sharding.get_abstract_mesh()).axis_names and ambient != mesh.abstract_mesh:
        raise ValueError("jax.set_mesh clashes with mesh=; make this call inside `with jax.set_mesh(None):`")


def device_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def along(mesh: Mesh | None, axis: int | None) -> NamedSharding | None:
    """That axis is divided among the devices. With None, each has the whole array."""
    return None if mesh is None else NamedSharding(mesh, _spec(axis))


def across(mesh: Mesh | None, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
    """`function`, run by each device on its parts. Axes are given as to `vmap`, and keyword arguments are whole."""
    if mesh is None:
        return function
    check_no_other(mesh)
    in_specs, out_specs = jax.tree.map(_spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)

    def run(*parts: Any, **options: Any) -> Any:
        def own(arrays: dict[str, Array], parts: tuple[Any, ...]) -> Any:
            return function(*parts, **options | arrays)

        # An array that is only closed over keeps a type that does not suit the inside.
        arrays = {name: value for name, value in options.items() if isinstance(value, Array)}
        # A kernel's result does not say whether it varies among the devices, so that cannot be checked.
        mapped = jax.shard_map(own, mesh=mesh, in_specs=(_spec(None), in_specs), out_specs=out_specs, check_vma=False)
        return mapped(arrays, parts)

    return run


def kept_whole[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Stops XLA from dividing the work that makes an array, just because its reader takes it in parts."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, along(mesh, None))


def shardings_of(tree: Any, mesh: Mesh | None) -> Any:
    """Each array's own if it is on the mesh, and otherwise that of a whole copy on each device."""

    def of(array: Array) -> Any:
        own = getattr(array, "sharding", None)
        return own if getattr(own, "mesh", None) == mesh else along(mesh, None)

    return None if mesh is None else jax.tree.map(of, tree)


def placed[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """With `shardings_of` it. An array that was left on one device would be copied at each dispatch."""
    return tree if mesh is None else jax.device_put(tree, shardings_of(tree, mesh))


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)
