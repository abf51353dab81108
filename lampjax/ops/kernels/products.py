"""Matrix products and biases."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.ops.kernels.backward import with_backward
from lampjax.ops.kernels.choice import by_platform, on_several_devices, tunable


def promoted(*arrays: Array) -> list[Array]:
    """`arrays` in their common dtype."""
    dtype = jnp.result_type(*arrays)
    return [x.astype(dtype) for x in arrays]


def project(x: Array, weight: Array) -> Array:
    """x (..., in) times weight (in, out)."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    narrow = tunable(x, weight) and weight.shape[1] < 32 and weight.shape[0] >= 128
    if narrow and not on_several_devices(x, weight):
        # XLA's own gradient for such a weight, as a classifier's last one is, is slow on a CPU.
        y = with_backward(lambda pair, _: (pair[0] @ pair[1], pair), _backward, (rows, weight))
    else:
        y = rows @ weight
    return y.reshape(*x.shape[:-1], weight.shape[1])


def _backward(pair: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    rows, weight = pair
    return grad @ weight.T, inner_over_rows(rows, grad)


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
