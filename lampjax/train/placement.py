"""Where state and batches live: on the default device, or over a mesh that may span processes."""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh, NamedSharding

from lampjax.core.keys import on_data
from lampjax.core.sharding import checked_mesh, replicated, split_along, split_weight


class Placement:
    def __init__(self, mesh: Mesh | None = None, shard_params: bool = False) -> None:
        if shard_params and mesh is None:
            raise ValueError("shard_params=True needs a mesh to split the weights over.")
        self.mesh = None if mesh is None else checked_mesh(mesh)
        self.shard_params = shard_params
        owners = [] if self.mesh is None else [d.process_index for d in self.mesh.devices.flat]
        #: How many processes feed the mesh.
        self.processes = len(set(owners)) or 1
        if self.processes > 1:
            share = len(owners) // jax.process_count()
            if owners != [p for p in range(jax.process_count()) for _ in range(share)]:
                raise ValueError(
                    "a mesh across processes needs as many devices from each of them, in the order "
                    f"of jax.devices(); its devices belong to processes {owners}."
                )

    @property
    def leads(self) -> bool:
        """Whether this process shows progress and looks after the checkpoint folder."""
        return self.processes == 1 or jax.process_index() == 0

    # State

    def sharding(self, x: Any) -> NamedSharding | None:
        if self.mesh is None:
            return None
        return split_weight(self.mesh, x.shape) if self.shard_params else replicated(self.mesh)

    def put(self, tree: Any) -> Any:
        """`tree` laid out as state is. Arrays already in place are not copied."""
        if self.mesh is None:
            return tree

        def one(x: Any) -> Any:
            sharding = self.sharding(x)
            if isinstance(x, jax.core.Tracer) or getattr(x, "sharding", None) == sharding:
                return x
            if self.processes > 1 and getattr(x, "is_fully_addressable", False):
                return on_data(lambda data: jax.device_put(np.asarray(data), sharding), x)
            return jax.device_put(x, sharding)

        return jax.tree.map(one, tree)

    def constrain(self, tree: Any) -> Any:
        """Inside a compiled function: `tree` laid out as state is."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(self.sharding, tree))

    def share(self, tree: Any) -> Any:
        """Inside a compiled function: `tree` whole on every device, for each process to read."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, replicated(self.mesh))

    # Batches

    def batch(self, x: Any, axis: int = 0) -> Any:
        """This process's examples, along `axis` of `x`, as part of the whole batch."""
        if self.mesh is None or isinstance(x, jax.core.Tracer):
            return x
        if not getattr(x, "is_fully_addressable", True):
            return x
        has_examples = np.ndim(x) > axis
        divides = has_examples and x.shape[axis] * self.processes % self.mesh.size == 0
        sharding = split_along(self.mesh, axis) if divides else replicated(self.mesh)
        if self.processes == 1:
            return jax.device_put(x, sharding)
        x = np.asarray(x)
        if has_examples and not divides:
            x = np.concatenate(list(_from_all(x)), axis)
        return jax.make_array_from_process_local_data(sharding, x)

    def chunk(self, x: npt.NDArray[Any], count: int) -> jax.Array:
        """A buffer of batches on the devices. Only its first `count` batches are ever read."""
        if self.mesh is None and jax.default_backend() == "cpu":
            return jax.device_put(x)  # Shares the memory, so the unused part costs nothing.
        sent = self.batch(x[: _round_up(count)], axis=1)
        return _lengthener(getattr(sent, "sharding", None))(sent, len(x))

    def local(self, x: jax.Array) -> npt.NDArray[Any]:
        """This process's examples out of a whole batch."""
        whole = self.to_host(x)
        return (
            whole if self.processes == 1 else np.split(whole, self.processes)[jax.process_index()]
        )

    def to_host(self, x: jax.Array) -> npt.NDArray[Any]:
        if self.mesh is not None and not x.is_fully_addressable and not x.is_fully_replicated:
            x = jax.device_put(x, replicated(self.mesh))
        return np.asarray(x)

    # Agreement between processes

    def agree(self, what: str, value: object) -> None:
        """Raises in every process unless `value` prints the same in all of them."""
        if self.processes == 1:
            return
        text = str(value).encode()
        message = (hashlib.sha256(text).digest() + text[:200]).ljust(232)
        views = [bytes(row) for row in _from_all(np.frombuffer(message, np.uint8))]
        if len(set(views)) > 1:
            told = "; ".join(
                f"process {i} has {view[32:].decode(errors='replace').rstrip()}"
                for i, view in enumerate(views)
            )
            raise ValueError(f"the processes disagree on {what}: {told}.")

    def anywhere(self, condition: bool) -> bool:
        """Whether `condition` holds in any process."""
        return condition if self.processes == 1 else bool(_from_all(np.array(condition)).any())


def _from_all(x: npt.NDArray[Any]) -> npt.NDArray[Any]:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(x)


def _round_up(count: int) -> int:
    """A power of four, so that there are few lengths to compile for."""
    return 4 ** (((count - 1).bit_length() + 1) // 2)


def _lengthened(x: jax.Array, length: int) -> jax.Array:
    return jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


@functools.cache
def _lengthener(sharding: NamedSharding | None) -> Any:
    return jax.jit(_lengthened, static_argnums=1, out_shardings=sharding)
