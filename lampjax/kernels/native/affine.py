"""A linear layer in bfloat16, with its bias.

XLA would widen a transposed factor, and would round the result in a second pass over memory.
"""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.batch_norm import column_sums
from lampjax.kernels.native.product import FEW_ROWS, multiply, weight_gradient
from lampjax.kernels.reference.products import Projection

_Arrays = tuple[Array, Array, Array | None]


def _supports(how: Projection, x: Array, weight: Array, bias: Array | None) -> bool:
    rows = x.size // x.shape[-1]
    return (
        all(a is None or a.dtype == jnp.bfloat16 for a in (x, weight, bias))
        and (rows > FEW_ROWS or how.widens)
        and rows * weight.size >= 2**18
        and weight.shape[not how.transposed] > FEW_ROWS
        and mesh_of((x, weight, bias)) is None
    )


def _forward(how: Projection, x: Array, weight: Array, bias: Array | None) -> tuple[Array, None]:
    dtype, bias = jnp.float32 if how.widens else x.dtype, None if bias is None else widened(bias)
    return multiply(x, weight, turn_b=how.transposed, bias=bias, dtype=dtype), None


def _backward(how: Projection, arrays: _Arrays, _: None, g: Array) -> _Arrays:
    (x, weight, bias), narrow = arrays, g.astype(jnp.bfloat16)
    of_x = multiply(narrow, weight, turn_b=not how.transposed, dtype=x.dtype)
    of_bias = None if bias is None else column_sums(g, jnp.zeros_like(bias), g)[0]
    of_weight = weight_gradient(how.transposed, x, narrow)
    return of_x, of_weight, None if of_bias is None else of_bias.astype(x.dtype)


NATIVE_AFFINE = OpaqueImplementation(
    "native bfloat16 layer", "cpu", _forward, _backward, _supports, library.multiplies_bfloat16
)
