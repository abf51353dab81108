"""The ops behind Python's arithmetic and comparison operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import is_half, widened
from lampjax.core.op import Floats, Mask, Tensor, op
from lampjax.core.shapes import check_broadcast

if TYPE_CHECKING:
    from lampjax.variable import Variable


def broadcasting(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`fn(x, y)`. The gradient of a broadcast is a sum, which half precision does in float32."""
    check_broadcast(x, y)
    dtype = jnp.result_type(x, y)
    if x.shape != y.shape and is_half(dtype) and not (x.weak_type or y.weak_type):
        return fn(widened(x), widened(y)).astype(dtype)
    return fn(x, y)


@op
def add(x: Tensor, y: Tensor) -> Array:
    """x + y, elementwise, with broadcasting.

    >>> lj.add([1.0, 2.0], 10).numpy()
    array([11., 12.], dtype=float32)
    """
    return broadcasting(jnp.add, x, y)


@op
def subtract(x: Tensor, y: Tensor) -> Array:
    """x - y, elementwise, with broadcasting.

    >>> lj.subtract(10, [1.0, 2.0]).numpy()
    array([9., 8.], dtype=float32)
    """
    return broadcasting(jnp.subtract, x, y)


@op
def multiply(x: Tensor, y: Tensor) -> Array:
    """x * y, elementwise, with broadcasting.

    >>> lj.multiply([1.0, 2.0], 3).numpy()
    array([3., 6.], dtype=float32)
    """
    return broadcasting(jnp.multiply, x, y)


@op
def divide(x: Floats, y: Floats) -> Array:
    """x / y, elementwise, with broadcasting.

    >>> lj.divide([1, 2], 4).numpy()
    array([0.25, 0.5 ], dtype=float32)
    """
    return broadcasting(jnp.divide, x, y)


@op
def negative(x: Tensor) -> Array:
    """-x, elementwise.

    >>> lj.negative([1.0, -2.0]).numpy()
    array([-1.,  2.], dtype=float32)
    """
    return -x


@op
def where(mask: Mask, x: Tensor, y: Tensor) -> Array:
    """x where `mask` is true and y elsewhere. All three broadcast.

    >>> lj.where([True, False], [1.0, 2.0], 0).numpy()
    array([1., 0.], dtype=float32)
    """
    check_broadcast(mask, x, y)
    return jnp.where(mask, x, y)


def operator_op(fn: Callable[[Array, Array], Array], name: str) -> "Callable[[Any, Any], Variable]":
    """An op for an operator that has no free function, such as `<`."""

    def body(x: Tensor, y: Tensor) -> Array:
        check_broadcast(x, y)
        return fn(x, y)

    return op(name=name)(body)
