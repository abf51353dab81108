"""Where state and batches live: on the default device, or over a mesh that may span processes."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from lampjax.core import context, devices
from lampjax.core.context import Gpu
from lampjax.core.keys import on_data
from lampjax.core.shapes import Shape
from lampjax.core.sharding import checked_mesh, replicated, split_along, split_weight
from lampjax.core.tracing.marks import compiling
from lampjax.core.types import NumpyArray, PyTree
from lampjax.params import Registry
from lampjax.params.sharding import MeshLike, Sharding, divides, mesh_in
from lampjax.train.memory import copied, jit_into_huge_pages
from lampjax.train.processes import Processes

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices that a call uses, and how its state and its batches are sharded over them."""

    mesh: Mesh | None = None
    #: The axes of the mesh that batches are split over.
    batch_axes: tuple[str, ...] = ()
    shard_params: bool = False
    processes: Processes = Processes()
    rules: Sharding | None = None
    #: The shardings of the entries that do not use the default, by name and shape. `for_params`
    #: sets this.
    layouts: frozenset[tuple[tuple[str, Shape], NamedSharding]] = frozenset()
    #: The kind of GPU, if the devices are NVIDIA GPUs. Without a mesh, `for_params` sets this.
    gpu: Gpu | None = None

    @staticmethod
    def on(given: MeshLike | None, shard_params: bool = False) -> "Placement":
        if given is None:
            if shard_params:
                raise ValueError("shard_params=True needs a mesh to split the weights over.")
            return Placement()
        rules = given if isinstance(given, Sharding) else None
        mesh = mesh_in(given)
        owners = collections.Counter(device.process_index for device in mesh.devices.flat)
        if len(owners) > 1 and (len(owners) != jax.process_count() or len({*owners.values()}) > 1):
            raise ValueError(
                f"a mesh across processes needs as many devices from each of the "
                f"{jax.process_count()}, but has, by process, {dict(owners)}."
            )
        axes = rules.batch if rules else mesh.axis_names
        gpu = devices.gpu_among(mesh.devices.flat)
        return Placement(mesh, axes, shard_params, Processes(len(owners)), rules, gpu=gpu)

    def tracing(self, optimistic: bool = False) -> AbstractContextManager[None]:
        """A context in which traced ops choose their implementations for these devices.

        `optimistic` has an effect only on a GPU, as `runner.py` explains.
        """
        # Under these debugging flags, JAX would raise for an optimistic step's failure before the
        # Runner could repeat the step.
        debugs = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
        names = () if self.mesh is None else self.mesh.axis_names
        return context.changed(
            gpu=self.gpu,
            optimistic=optimistic and self.gpu is not None and not debugs,
            model_axes=tuple(name for name in names if name not in self.batch_axes),
        )

    # State

    def for_params(self, params: Registry, strict: bool = True) -> "Placement":
        """This Placement with a sharding for each entry that matches a rule or is already split.

        Without a mesh, it instead takes the kind of GPU from the devices that `params` is on. With
        `strict`, it raises for an entry whose present split does not fit this mesh.
        """
        if self.mesh is None:
            return dataclasses.replace(self, gpu=devices.gpu_among(devices.devices_of(params)))
        arrays = params.arrays()
        shapes = tuple((name, x.shape) for name, x in arrays.items())
        layouts = dict(_matched(self.rules, shapes)) if self.rules else {}
        for name, x in arrays.items():
            had = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
            if name in layouts or not isinstance(had, NamedSharding) or had.is_fully_replicated:
                continue
            if divides(self.mesh, had.spec, x.shape):
                layouts[name] = NamedSharding(self.mesh, had.spec)
            elif strict and not _is_split_evenly(had, x.shape):
                raise ValueError(
                    f"{name} is split as {had.spec} over the mesh {dict(had.mesh.shape)}, which "
                    f"cannot be kept on {dict(self.mesh.shape)}. Give it a rule: "
                    f"mesh=lj.Sharding(mesh, {{{name!r}: jax.P(...)}})."
                )
        found = frozenset(((name, arrays[name].shape), s) for name, s in layouts.items())
        return dataclasses.replace(self, layouts=found)

    def shardings(self, tree: PyTree) -> PyTree:
        """The sharding of each array of a state. An entry's moments are sharded like the entry."""
        mesh, layouts = self.mesh, dict(self.layouts)
        assert mesh is not None

        def one(path: tuple[Any, ...], x: Any) -> NamedSharding:
            name = getattr(path[-1], "key", None) if path else None
            if (name, x.shape) in layouts:
                return layouts[name, x.shape]  # type: ignore[index]
            return split_weight(mesh, x.shape) if self.shard_params else replicated(mesh)

        return jax.tree.map_with_path(one, tree)

    def put(self, tree: Tree) -> Tree:
        """Moves a state, or a part of one, to its shardings. Arrays in place are not copied."""
        return tree if self.mesh is None else jax.tree.map(self._put, tree, self.shardings(tree))

    def _put(self, x: Any, sharding: NamedSharding) -> Any:
        if isinstance(x, jax.core.Tracer) or getattr(x, "sharding", None) == sharding:
            return x
        if self.processes.count > 1 and getattr(x, "is_fully_addressable", False):
            return on_data(lambda data: jax.device_put(np.asarray(data), sharding), x)
        return jax.device_put(x, sharding)

    def put_constant(self, x: Any) -> Any:
        """Puts an array that the loss closes over on the devices, unless it is on all of them."""
        if self.gpu is not None and not self.gpu.is_present:
            return jax.ShapeDtypeStruct(x.shape, x.dtype)
        if self.mesh is None:
            return jax.device_put(x)
        is_there = devices.devices_of(x) == set(self.mesh.devices.flat)
        return x if is_there else self._put(jax.device_put(x), replicated(self.mesh))

    def on_callers_mesh(self, tree: Tree) -> Tree:
        """Moves results to the caller's `jax.set_mesh` mesh, if it is `mesh` with explicit axes."""
        if self.mesh is None or not jax.sharding.get_abstract_mesh().explicit_axes or compiling():
            return tree
        theirs = jax.sharding.get_mesh()

        def one(x: Any) -> Any:
            is_ours = isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == self.mesh
            return jax.device_put(x, NamedSharding(theirs, x.sharding.spec)) if is_ours else x

        return jax.tree.map(one, tree) if checked_mesh(theirs) == self.mesh else tree

    def constrain(self, tree: Tree) -> Tree:
        """Inside a compiled function, constrains a state to its shardings."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.shardings(tree))

    def replicate(self, tree: Tree) -> Tree:
        """Inside a compiled function, replicates `tree` so that every process can read it."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, replicated(self.mesh))

    def copy(self, tree: Tree) -> Tree:
        """A copy of a state in new buffers, with the same shardings."""
        return _copier(self)(tree)

    # Batches

    def global_shape(self, shape: Shape) -> Shape:
        """The shape of an array of the global batch, given the shape of one process's part."""
        return (shape[0] * self.processes.count, *shape[1:]) if shape else ()

    def batch_sharding(self, examples: int | None, axis: int = 0) -> NamedSharding:
        """The sharding of an array with `examples` rows of the global batch along `axis`.

        The array is replicated if its rows do not divide evenly among the devices.
        """
        assert self.mesh is not None
        if examples and examples % math.prod(self.mesh.shape[a] for a in self.batch_axes) == 0:
            return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.batch_axes))
        return replicated(self.mesh)

    def put_batch(self, x: Any, axis: int = 0) -> Any:
        """Makes an array of the global batch from `x`, this process's examples along `axis`."""
        mesh, count = self.mesh, self.processes.count
        if mesh is None or isinstance(x, jax.core.Tracer):
            return x
        if not getattr(x, "is_fully_addressable", True):
            return x
        size = x.shape[axis] * count if np.ndim(x) > axis else None
        sharding = self.batch_sharding(size, axis)
        if count == 1:
            return jax.device_put(x, sharding)
        x = np.asarray(x)
        if size is None or size % mesh.size:
            x = x if size is None else np.concatenate(list(self.processes.gather(x)), axis)
            return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])
        # The global batch is in the order of the processes, but a TPU pod's mesh may order its
        # devices differently.
        in_order = split_along(_by_process(mesh), axis)
        return jax.device_put(jax.make_array_from_process_local_data(in_order, x), sharding)

    @property
    def shares_host_memory(self) -> bool:
        """Whether the device reads batches in place in host memory, so that nothing is copied."""
        return self.mesh is None and self.gpu is None and jax.default_backend() == "cpu"

    def put_chunk(self, x: NumpyArray) -> jax.Array:
        """Puts one of a chunk's buffers, of shape `(batches, examples, ...)`, on the devices."""
        return jax.device_put(x) if self.mesh is None else self.put_batch(x, axis=1)

    def local(self, x: jax.Array) -> NumpyArray:
        """This process's rows of an array of the global batch."""
        whole, processes = self.to_host(x), self.processes
        return whole if processes.count == 1 else np.split(whole, processes.count)[processes.index]

    def to_host(self, x: ArrayLike) -> NumpyArray:
        if self.mesh is not None and not getattr(x, "is_fully_addressable", True):
            x = jax.device_put(x, replicated(self.mesh))
        return np.asarray(x)


def _is_split_evenly(sharding: NamedSharding, shape: Shape) -> bool:
    """Whether this is the sharding that `shard_params` gives, and so was not chosen by hand."""
    assert isinstance(sharding.mesh, Mesh)
    return sharding.is_equivalent_to(split_weight(sharding.mesh, shape), len(shape))


@functools.lru_cache(maxsize=16)
def _matched(rules: Sharding, shapes: tuple[tuple[str, Shape], ...]) -> Mapping[str, NamedSharding]:
    return rules.matched(dict(shapes))


@functools.lru_cache(maxsize=16)
def _copier(placement: Placement) -> Callable[[PyTree], PyTree]:
    return jit_into_huge_pages(lambda tree: placement.constrain(copied(tree)))


def _by_process(mesh: Mesh) -> Mesh:
    """The same mesh, with its devices sorted by process."""
    in_order = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    return Mesh(np.reshape(in_order, mesh.devices.shape), mesh.axis_names, mesh.axis_types)
