"""An embedding's rows, copied whole. XLA works out the place of each number."""

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.rows import Read, look_up


def _supports(_: Read, table: Array, ids: Array, valid: Array) -> bool:
    return (
        table.ndim == 2
        and table.shape[1] >= 16
        and ids.size * table.shape[1] >= 2**15
        and max(len(table), ids.size) < 2**31
        and table.dtype in (jnp.float32, jnp.bfloat16)
        and mesh_of((table, ids, valid)) is None
    )


def _forward(_: Read, table: Array, ids: Array, valid: Array) -> tuple[Array, None]:
    result = library.like(table, (*ids.shape, table.shape[1]))
    return library.call("look_up", [table, ids.astype(jnp.int32), valid], [result])[0], None


def _backward(
    read: Read, arrays: tuple[Array, Array, Array], _: None, g: Array
) -> tuple[Array, None, None]:
    table, ids, valid = arrays
    if table.dtype == jnp.float32:  # XLA can scatter straight onto the table's other gradients.
        (of_table,) = jax.vjp(lambda x: look_up(read, x, ids, valid), table)[1](g)
    else:
        operands = [g, ids.astype(jnp.int32), valid]
        (of_table,) = library.call("look_up_backward", operands, [library.like(table)])
    return of_table, None, None


NATIVE_LOOKUP = OpaqueEntry(
    "native lookup", "cpu", _forward, _backward, _supports, library.available
)
