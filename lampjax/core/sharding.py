"""How arrays are laid out over a mesh of devices."""

from collections.abc import Sequence
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from lampjax.core.types import PyTree

TreeT = TypeVar("TreeT")


def checked_mesh(mesh: Mesh) -> Mesh:
    """Checks `mesh`, and returns it with Auto axes, on which the compiler shards each op."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. "
            'For all devices: jax.make_mesh((jax.device_count(),), ("data",)).'
        )
    devices = list(mesh.devices.flat)
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"the mesh must hold distinct devices, but holds {devices}.")
    if all(device.process_index != jax.process_index() for device in devices):
        raise ValueError(f"the mesh holds no device of this process ({jax.process_index()}).")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def meshes_of(arrays: PyTree) -> list[AbstractMesh]:
    """The mesh of `jax.set_mesh`, and the mesh in the type of each array. Any may be empty."""
    own = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return [jax.sharding.get_abstract_mesh(), *own]


def mesh_of(arrays: PyTree) -> AbstractMesh | None:
    """The mesh of several devices that the compiler may split the arrays over, if there is one."""
    return next((mesh for mesh in meshes_of(arrays) if mesh.size > 1 and mesh.auto_axes), None)


def devices_sharing(arrays: PyTree) -> int:
    """The number of devices that the compiler may split the arrays over."""
    mesh = mesh_of(arrays)
    return 1 if mesh is None else mesh.size


def shapes_of(tree: TreeT) -> TreeT:
    """A `jax.ShapeDtypeStruct` for each array, with no sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def split_along(mesh: Mesh, axis: int) -> NamedSharding:
    """The sharding that splits one axis of an array over all the devices of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names))


def split_weight(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """The sharding that splits a weight's longest axis that divides evenly, or else replicates."""
    even = [axis for axis, length in enumerate(shape) if length and length % mesh.size == 0]
    if not even:
        return replicated(mesh)
    return split_along(mesh, max(even, key=lambda axis: shape[axis]))
