"""A layer's product with its weight, where XLA's own is not the fastest."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.cpu.products import inner_over_rows
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library

#: As in source/product.h.
_FEW_ROWS = 4


def multiply(a: Array, b: Array, turn_a: bool = False, turn_b: bool = False) -> Array:
    """a @ b in float32, with either transposed first. Both are in float32, or in bfloat16."""
    shape = (a.shape[turn_a], b.shape[not turn_b])
    return library.call("product", [a, b], [shape], [turn_a, turn_b])[0]


def _is_middling(transposed: bool, rows: Array, weight: Array) -> bool:
    """XLA's product is as fast once it runs, but slower to start and to share among threads.

    For up to 64 rows, it is also slower to read a large weight.
    """
    if len(rows) <= 64 and weight.size >= 2**16:
        suits = len(rows) > _FEW_ROWS
    else:
        most = 2**16 * (3 if len(rows) <= 128 else 1)
        suits = len(rows) >= 48 and len(rows) * weight.size >= 2**21 and weight.size <= most
    return (
        suits
        and rows.dtype == weight.dtype == jnp.float32
        and min(weight.shape) >= 64
        and mesh_of((rows, weight)) is None
    )


def _is_bfloat16(transposed: bool, rows: Array, weight: Array) -> bool:
    """Without instructions for it, XLA's product of bfloat16 is far slower than of float32."""
    return (
        rows.dtype == weight.dtype == jnp.bfloat16
        and len(rows) > _FEW_ROWS
        and len(rows) * weight.size >= 2**18
        and min(weight.shape) >= 16
        and mesh_of((rows, weight)) is None
    )


def _forward(transposed: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    return multiply(rows, weight, turn_b=transposed).astype(rows.dtype), None


def _backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    of_weight = multiply(*((g, rows) if transposed else (rows, g)), turn_a=True)
    return _forward(not transposed, g, weight)[0], of_weight.astype(weight.dtype)


def _is_short(transposed: bool, rows: Array, weight: Array) -> bool:
    """As in decoding. XLA is slow to read a weight that is large or in bfloat16.

    For one row in float32 it is as fast, but compiles a kernel for every layer.
    """
    in_float32 = 2**20 if transposed else 2**16 if len(rows) == 1 else 2**18
    least = {"bfloat16": 2**16, "float32": in_float32}.get(weight.dtype.name)
    return (
        rows.dtype == weight.dtype
        and len(rows) <= _FEW_ROWS
        and least is not None
        and weight.size >= least
        and min(weight.shape) >= 64
        and mesh_of((rows, weight)) is None
    )


def _short_forward(transposed: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    shape = (len(rows), weight.shape[not transposed])
    (y,) = library.call("short_product", [widened(rows), weight], [shape], [transposed])
    return y.astype(rows.dtype), None


def _short_backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    of_weight = inner_over_rows(*((g, rows) if transposed else (rows, g)), jnp.float32)
    return _short_forward(not transposed, g, weight)[0], of_weight.astype(weight.dtype)


MIDDLING_PRODUCT = OpaqueEntry(
    "native product", "cpu", _forward, _backward, _is_middling, library.available
)
NATIVE_BFLOAT16_PRODUCT = OpaqueEntry(
    "native bfloat16 product", "cpu", _forward, _backward, _is_bfloat16, library.multiplies_bfloat16
)
SHORT_PRODUCT = OpaqueEntry(
    "native product of few rows",
    "cpu",
    _short_forward,
    _short_backward,
    _is_short,
    library.available,
)
