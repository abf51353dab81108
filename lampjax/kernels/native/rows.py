"""Gathers and scatter-adds that move a whole row at a time, where XLA indexes each number."""

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.rows import Read, look_up


def _suits(rows: int, vectors: Array, ids: Array) -> bool:
    """Whether to use the kernel for a table with this many rows, each like those of `vectors`."""
    return (
        vectors.ndim == 2
        and vectors.shape[1] >= 16
        and ids.size * vectors.shape[1] >= 2**15
        and 0 < rows < 2**31
        and ids.size < 2**31
        and vectors.dtype in (jnp.float32, jnp.bfloat16)
        and mesh_of((vectors, ids)) is None
    )


def _read(table: Array, ids: Array, valid: Array) -> Array:
    result = library.like(table, (*ids.shape, table.shape[1]))
    return library.call("look_up", [table, ids.astype(jnp.int32), valid], [result])[0]


def _added(rows: int, vectors: Array, ids: Array, valid: Array) -> Array:
    result = library.like(vectors, (rows, vectors.shape[-1]))
    return library.call("look_up_backward", [vectors, ids.astype(jnp.int32), valid], [result])[0]


def _lookup_backward(
    read: Read, arrays: tuple[Array, Array, Array], _: None, g: Array
) -> tuple[Array, None, None]:
    table, ids, valid = arrays
    if table.dtype == jnp.float32:  # XLA can scatter straight onto the table's other gradients.
        return jax.vjp(lambda x: look_up(read, x, ids, valid), table)[1](g)[0], None, None
    return _added(len(table), g, ids, valid), None, None


NATIVE_LOOKUP = OpaqueImplementation(
    "native lookup",
    "cpu",
    lambda _, *arrays: (_read(*arrays), None),
    _lookup_backward,
    lambda _, table, ids, valid: _suits(len(table), table, ids),
    library.available,
)
NATIVE_SUMS_BY_INDEX = OpaqueImplementation(
    "native sums by index",
    "cpu",
    lambda place, *arrays: (_added(place[1], *arrays), None),
    lambda _, arrays, saved, g: (_read(g, *arrays[1:]), None, None),
    lambda place, x, ids, valid: place[0] == 0 and _suits(place[1], x, ids),
    library.available,
)
