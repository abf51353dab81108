"""A layer's product with its weight, for the shapes at which XLA's own product is slower."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.products import as_rows

#: These constants match source/product.h. A sum of `_DEEP` terms or more is split among threads,
#: which needs a float32 result.
FEW_ROWS, _DEEP = 4, 1536


def multiply(
    a: Array,
    b: Array,
    turn_a: bool = False,
    turn_b: bool = False,
    *,
    bias: Array | None = None,
    dtype: DTypeLike = jnp.float32,
    stacks: bool = False,
) -> Array:
    """`a @ b + bias`, where `turn_a` and `turn_b` transpose a factor first.

    Both factors are float32, or both bfloat16. With `stacks`, their leading axes are equal batch
    axes. Otherwise the leading axes count as more rows.
    """
    stack = a.shape[:-2] if stacks else ()
    rows = (*stack, a.shape[-1]) if turn_a else a.shape[:-1]
    result = jax.ShapeDtypeStruct((*rows, b.shape[-1 - turn_b]), dtype)
    return library.call("product", [a, b, bias], [result], [turn_a, turn_b, math.prod(stack)])[0]


def weight_gradient(transposed: bool, x: Array, g: Array) -> Array:
    """A weight's gradient, from the input x (..., in) and the result's gradient, in their dtype."""
    (a, b), rows = (g, x) if transposed else (x, g), math.prod(x.shape[:-1])
    if x.dtype == jnp.float32 and rows <= FEW_ROWS:
        # With so few rows, writing the result takes most of the time, and XLA writes it
        # sequentially, which is fast.
        return functools.reduce(jnp.add, map(jnp.outer, as_rows(a), as_rows(b)))
    dtype = jnp.float32 if rows >= _DEEP else x.dtype
    return multiply(a, b, turn_a=True, dtype=dtype).astype(x.dtype)


def _is_medium(transposed: bool, rows: Array, weight: Array) -> bool:
    """Whether the product is of medium size, where XLA's time to start its threads matters.

    For up to 64 rows, XLA is also slower to read a large weight.
    """
    if len(rows) <= 64 and weight.size >= 2**16:
        suits = len(rows) > FEW_ROWS
    else:
        most = 2**16 * (3 if len(rows) <= 128 else 1)
        suits = len(rows) >= 48 and len(rows) * weight.size >= 2**21 and weight.size <= most
    return (
        suits
        and rows.dtype == weight.dtype == jnp.float32
        and min(weight.shape) >= 64
        and mesh_of((rows, weight)) is None
    )


def _forward(transposed: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    return multiply(rows, weight, turn_b=transposed), None


def _backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    return _forward(not transposed, g, weight)[0], weight_gradient(transposed, rows, g)


def _is_short(transposed: bool, rows: Array, weight: Array) -> bool:
    """Whether there are few rows, as in decoding, and a weight that XLA is slow to read.

    For one row in float32, XLA is as fast, but compiles a kernel for every layer.
    """
    in_float32 = 2**20 if transposed else 2**16 if len(rows) == 1 else 2**18
    least = {"bfloat16": 2**16, "float32": in_float32}.get(weight.dtype.name)
    return (
        rows.dtype == weight.dtype
        and len(rows) <= FEW_ROWS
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
    return _short_forward(not transposed, g, weight)[0], weight_gradient(transposed, rows, g)


def _has_few_outputs(transposed: bool, rows: Array, weight: Array) -> bool:
    """Whether the layer has few outputs, like the last layer of a regression."""
    return (
        not transposed
        and weight.shape[1] <= FEW_ROWS < len(rows)
        and len(weight) >= 64
        and rows.size >= 2**16
        and rows.dtype in (jnp.float32, jnp.bfloat16)
        and rows.dtype == weight.dtype
        and mesh_of((rows, weight)) is None
    )


def _turned_forward(_: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    """Computes the transpose of the result, which is a product with few rows."""
    return _short_forward(True, weight.T, rows)[0].T, None


def _turned_backward(
    _: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    return multiply(g, weight.T, dtype=g.dtype), _short_forward(False, g.T, rows)[0].T


FEW_OUTPUTS = OpaqueImplementation(
    "native product with few outputs",
    "cpu",
    _turned_forward,
    _turned_backward,
    _has_few_outputs,
    library.available,
)
MEDIUM_PRODUCT = OpaqueImplementation(
    "native product", "cpu", _forward, _backward, _is_medium, library.available
)
SHORT_PRODUCT = OpaqueImplementation(
    "native product of few rows",
    "cpu",
    _short_forward,
    _short_backward,
    _is_short,
    library.available,
)
