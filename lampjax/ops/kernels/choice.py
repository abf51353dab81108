"""Choosing between an op's plain form and its form for the CPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from lampjax.core import context

T = TypeVar("T")

#: In these versions XLA gives a convolution's batch to one thread, and hands a product whose left
#: side is transposed to a slower library.
EARLY_XLA = jax.__version_info__ < (0, 11)


def tunable(*arrays: Any) -> bool:
    """Whether a tuned form may take `arrays`.

    Those forms plan by sizes, so they need concrete ones, and they do not follow the sharding
    that `shard_map` and explicit meshes put in an array's type.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)]
    return (
        not context.current().portable
        and all(isinstance(n, int) and n > 0 for t in types for n in t.shape)
        and not any(t.dtype.kind == "c" for t in types)
        and not any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    )


def on_several_devices(*arrays: Any) -> bool:
    """Whether the batch may be split over a mesh, so that a form should leave its axis alone."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    return any(mesh.size > 1 for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def by_platform(*arrays: Any, cpu: Callable[..., T], plain: Callable[..., T]) -> T:
    """`cpu(*arrays)` when compiled for a CPU, and `plain(*arrays)` for any other device."""
    if not tunable(*arrays):
        return plain(*arrays)
    return lax.platform_dependent(*arrays, cpu=cpu, default=plain)
