"""Where generation keeps its arrays: on the device, or the mesh, of the params.

A program is recompiled if its arguments are sharded differently. So each array gets its final
sharding from the start, whether it comes from the host or from an earlier call.
"""

import dataclasses
import math
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lampjax.core import devices
from lampjax.core.sharding import replicated
from lampjax.params import Registry
from lampjax.params.sharding import mesh_under

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    #: The sharding of a replicated array. None leaves every sharding to the compiler.
    whole: Any = None
    #: The axes of the mesh that split weights.
    weight_axes: frozenset[str] = frozenset()

    @staticmethod
    def of(params: Registry) -> "CacheLayout":
        arrays = [x for x in jax.tree.leaves(params) if getattr(x, "sharding", None) is not None]
        if (mesh := mesh_under(arrays)) is not None:
            specs = {getattr(x.sharding, "spec", ()) for x in arrays}
            axes = jax.tree.leaves([tuple(spec) for spec in specs])
            return CacheLayout(replicated(mesh), frozenset(axes))
        placed = [x for x in arrays if getattr(x, "committed", True)] or [jax.device_put(0)]
        return CacheLayout(jax.sharding.make_single_device_sharding(*placed[0].sharding.device_set))

    @property
    def mesh(self) -> Any:
        return getattr(self.whole, "mesh", None)

    @property
    def is_gpu(self) -> bool:
        return devices.gpu_among(self.whole.device_set) is not None

    @property
    def is_one_cpu(self) -> bool:
        return [device.platform for device in self.whole.device_set] == ["cpu"]

    def put(self, tree: Tree) -> Tree:
        """Puts `tree` on the devices. An array that is already committed to devices stays there."""
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, map(self._placed, leaves))

    def _placed(self, x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and x.committed:
            return x
        # For an array that is already in place, this takes a third of the time of `device_put`.
        if isinstance(x, jax.Array) and x.sharding == self.whole:
            return jax.make_array_from_single_device_arrays(x.shape, self.whole, [x])
        return jax.device_put(x, self.whole)

    def replicate(self, tree: Tree) -> Tree:
        """Inside a compiled program, replicates results that the host will read."""
        return tree if self.mesh is None else jax.lax.with_sharding_constraint(tree, self.whole)

    def split(self, tree: Tree) -> Tree:
        """Inside a compiled program, shards a cache over the mesh."""
        if self.mesh is None:
            return tree
        shardings = jax.tree.map(lambda x: self._of_cache(self.mesh, x.shape), tree)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def _of_cache(self, mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
        """Shards a cache array: by head over mesh axes that split weights, else preferably by row.

        A vector of positions stays replicated, as it is when the host sets it.
        """
        chosen: list[tuple[str, ...]] = [()] * (2 if len(shape) == 4 else int(len(shape) > 1))
        for name in mesh.axis_names:
            for i in sorted(range(len(chosen)), reverse=name in self.weight_axes):
                if shape[i] % math.prod(mesh.shape[x] for x in (*chosen[i], name)) == 0:
                    chosen[i] += (name,)
                    break
        return NamedSharding(mesh, PartitionSpec(*chosen))
