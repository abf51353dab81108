"""Products in bfloat16.

XLA's own widen a transposed factor or a stack, and round their result in a second pass.
"""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.native.batch_norm import column_sums
from lampjax.kernels.native.product import FEW_ROWS, multiply, weight_gradient
from lampjax.kernels.reference.products import Projection

_Arrays = tuple[Array, Array, Array | None]


def _supports_layer(how: Projection, x: Array, weight: Array, bias: Array | None = None) -> bool:
    rows = x.size // x.shape[-1]
    return (
        all(a is None or a.dtype == jnp.bfloat16 for a in (x, weight, bias))
        and (rows > FEW_ROWS or how.widens)
        and rows * weight.size >= 2**18
        and min(weight.shape) >= 8
        and mesh_of((x, weight, bias)) is None
    )


def _layer_forward(
    how: Projection, x: Array, weight: Array, bias: Array | None = None
) -> tuple[Array, None]:
    dtype, bias = jnp.float32 if how.widens else x.dtype, None if bias is None else widened(bias)
    return multiply(x, weight, turn_b=how.transposed, bias=bias, dtype=dtype), None


def _layer_backward(how: Projection, arrays: _Arrays, _: None, g: Array) -> _Arrays:
    (x, weight, bias), narrow = arrays, g.astype(jnp.bfloat16)
    of_x = multiply(narrow, weight, turn_b=not how.transposed, dtype=x.dtype)
    of_bias = None if bias is None else column_sums(g, jnp.zeros_like(bias), g)[0]
    of_weight = weight_gradient(how.transposed, x, narrow)
    return of_x, of_weight, None if of_bias is None else of_bias.astype(x.dtype)


def _supports_matmul(_: None, x: Array, y: Array) -> bool:
    if y.ndim == 2:
        return _supports_layer(Projection(), x, y)
    return (
        x.ndim == y.ndim > 2
        and x.shape[:-2] == y.shape[:-2]
        and x.dtype == y.dtype == jnp.bfloat16
        and x.size * y.shape[-1] >= 2**18
        and min(*x.shape[-2:], y.shape[-1]) >= 8
        and mesh_of((x, y)) is None
    )


def _matmul_forward(_: None, x: Array, y: Array) -> tuple[Array, None]:
    return multiply(x, y, dtype=x.dtype, stacks=y.ndim > 2), None


def _matmul_backward(
    _: None, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    x, y = arrays
    if y.ndim == 2:
        return _layer_backward(Projection(), (x, y, None), saved, g)[:2]
    return (
        multiply(g, y, turn_b=True, dtype=x.dtype, stacks=True),
        multiply(x, g, turn_a=True, dtype=x.dtype, stacks=True),
    )


NATIVE_BFLOAT16_LAYER = OpaqueEntry(
    "native bfloat16 layer",
    "cpu",
    _layer_forward,
    _layer_backward,
    _supports_layer,
    library.multiplies_bfloat16,
)
NATIVE_BFLOAT16_MATMUL = OpaqueEntry(
    "native bfloat16 matmul",
    "cpu",
    _matmul_forward,
    _matmul_backward,
    _supports_matmul,
    library.multiplies_bfloat16,
)
