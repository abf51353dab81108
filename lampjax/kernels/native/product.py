"""A layer's product with its weight."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library


def multiply(a: Array, b: Array, turn_a: bool = False, turn_b: bool = False) -> Array:
    """a @ b in float32, with either transposed first. b may be in bfloat16."""
    shape = (a.shape[turn_a], b.shape[not turn_b])
    return library.call("product", [widened(a), b], [shape], [turn_a, turn_b])[0]


def _supports(transposed: bool, rows: Array, weight: Array) -> bool:
    if rows.dtype != weight.dtype or mesh_of((rows, weight)) is not None:
        return False
    if weight.dtype == jnp.bfloat16:
        return len(rows) <= 16 and weight.size >= 2**14
    return weight.dtype == jnp.float32 and len(rows) * weight.size >= 2**20 and "P" in __import__("os").environ


def _forward(transposed: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    return multiply(rows, weight, turn_b=transposed).astype(rows.dtype), None


def _backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    of_weight = multiply(*((g, rows) if transposed else (rows, g)), turn_a=True)
    return _forward(not transposed, g, weight)[0], of_weight.astype(weight.dtype)


NATIVE_PRODUCT = OpaqueEntry(
    "native product", "cpu", _forward, _backward, _supports, library.available
)
