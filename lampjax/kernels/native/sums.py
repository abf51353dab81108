"""Cumulative sums in one pass over memory, where XLA makes several."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library


def _supports(axis: int | None, x: Array) -> bool:
    return (
        axis == x.ndim - 1
        and x.size >= 2**14
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and mesh_of(x) is None
    )


def _sums(x: Array, backwards: bool) -> Array:
    return library.call("running_sums", [x], [library.like(x)], [backwards])[0]


NATIVE_RUNNING_SUMS = OpaqueImplementation(
    "native running sums",
    "cpu",
    lambda _, x: (_sums(x, False), None),
    lambda _, arrays, saved, g: (_sums(g, True),),
    _supports,
    library.available,
)
