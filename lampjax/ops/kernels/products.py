"""Matrix products and biases."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.ops.kernels.choice import by_platform


def promoted(*arrays: Array) -> list[Array]:
    """`arrays` in their common dtype."""
    dtype = jnp.result_type(*arrays)
    return [x.astype(dtype) for x in arrays]


def project(x: Array, weight: Array) -> Array:
    """x (..., in) times weight (in, out)."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (rows @ weight).reshape(*x.shape[:-1], weight.shape[1])


def add_bias(x: Array, bias: Array | None) -> Array:
    """x (..., features) plus bias (features,). The bias's gradient is summed in float32."""
    if bias is None:
        return x
    wide = widened(x)
    return (wide + jnp.broadcast_to(widened(bias), x.shape)).astype(jnp.result_type(x, bias))


def inner_over_rows(a: Array, b: Array) -> Array:
    """a.T @ b, for a (..., rows, m) and b (..., rows, n)."""

    def cpu(a: Array, b: Array) -> Array:
        # A left factor stored by rows is faster. The barrier keeps XLA from folding the copy away.
        return lax.optimization_barrier(a.mT) @ b

    return by_platform(a, b, cpu=cpu, plain=lambda a, b: a.mT @ b)
