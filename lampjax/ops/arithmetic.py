"""The ops behind Python's arithmetic and comparison operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.convert import is_float, is_half, widened
from lampjax.core.op import Inexact, Mask, Reals, Tensor, op
from lampjax.core.shapes import check_broadcast
from lampjax.core.storage import TensorLike
from lampjax.ops.checks import require

if TYPE_CHECKING:
    from lampjax.variable import Variable


def broadcasting(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`fn(x, y)`. The gradient of a broadcast is a sum, which half precision does in float32."""
    check_broadcast(x, y)
    dtype = jnp.result_type(x, y)
    if is_half(dtype) and (x.shape != y.shape or x.dtype != y.dtype):
        return fn(widened(x), widened(y)).astype(dtype)
    return fn(x, y)


def roomy(x: Array) -> Array:
    """x, as int32 if it is a shorter integer: 0 - 128 on the bytes of an image must not wrap."""
    return x.astype(jnp.int32) if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else x


def with_room(*xs: Array) -> tuple[Array, ...]:
    """Operands for arithmetic. Beside a float, an integer is converted anyway."""
    return tuple(map(roomy, xs)) if jnp.result_type(*xs).kind in "iu" else xs


@op
def add(x: Tensor, y: Tensor) -> Array:
    """x + y, elementwise, with broadcasting.

    >>> lj.add([1.0, 2.0], 10).numpy()
    array([11., 12.], dtype=float32)
    """
    return broadcasting(jnp.add, *with_room(x, y))


@op
def subtract(x: Tensor, y: Tensor) -> Array:
    """x - y, elementwise, with broadcasting.

    >>> lj.subtract(10, [1.0, 2.0]).numpy()
    array([9., 8.], dtype=float32)
    """
    return broadcasting(jnp.subtract, *with_room(x, y))


@op
def multiply(x: Tensor, y: Tensor) -> Array:
    """x * y, elementwise, with broadcasting.

    >>> lj.multiply([1.0, 2.0], 3).numpy()
    array([3., 6.], dtype=float32)
    """
    return broadcasting(jnp.multiply, *with_room(x, y))


@op(widen=True)
def divide(x: Inexact, y: Inexact) -> Array:
    """x / y, elementwise, with broadcasting.

    >>> lj.divide([1, 2], 4).numpy()
    array([0.25, 0.5 ], dtype=float32)
    """
    return broadcasting(jnp.divide, x, y)


@op(checks=True)
def floor_divide(x: Reals, y: Reals) -> Array:
    """x // y, elementwise, with broadcasting. An integer division by zero raises.

    >>> lj.floor_divide([7, -7], 2).tolist()
    [3, -4]
    """
    return _dividing(jnp.floor_divide, x, y, "floor_divide")


@op(checks=True)
def remainder(x: Reals, y: Reals) -> Array:
    """x % y, which has y's sign; elementwise, with broadcasting. An integer y of zero raises.

    >>> lj.remainder([7, -7], 3).tolist()
    [1, 2]
    """
    return _dividing(jnp.remainder, x, y, "remainder")


def _dividing(fn: Callable[[Array, Array], Array], x: Array, y: Array, name: str) -> Array:
    result = broadcasting(fn, x, y)
    if is_float(result.dtype):
        return result
    return poison(result, require(y != 0, name, "integer division by zero."))


def pow(x: TensorLike, y: TensorLike) -> "Variable":
    """x ** y, elementwise, with broadcasting. A whole-number y allows x <= 0.

    Integers stay integers when y is a Python int that is not negative.

    >>> lj.pow([-2.0, 3.0], 2).tolist()
    [4.0, 9.0]
    """
    if isinstance(y, int | float) and abs(y) < 2**31 and y == int(y):
        return _whole_power(x, y)
    return _power(x, y)


@op(widen=True, name="pow")
def _whole_power(x: Tensor, y: float) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact) and (y < 0 or isinstance(y, float)):
        x = x.astype(jnp.float32)
    return roomy(x) ** int(y)


@op(widen=True, name="pow")
def _power(x: Inexact, y: Inexact) -> Array:
    check_broadcast(x, y)
    # The slope y * x ** (y - 1) would be 0 * inf at 0 ** 0.
    return jnp.where((x == 0) & (y == 0), 1, x) ** y


def _choosing(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    # On CPU, XLA's minimum and maximum skip NaN once they are fused into a large reduction.
    return poison(broadcasting(fn, x, y), ~(jnp.isnan(x) | jnp.isnan(y)))


@op
def minimum(x: Reals, y: Reals) -> Array:
    """The smaller of x and y, elementwise, with broadcasting. A tie halves the gradient.

    >>> lj.minimum([1.0, 5.0], 3).tolist()
    [1.0, 3.0]
    """
    return _choosing(jnp.minimum, x, y)


@op
def maximum(x: Reals, y: Reals) -> Array:
    """The larger of x and y, elementwise, with broadcasting. A tie halves the gradient.

    >>> lj.maximum([1.0, 5.0], 3).tolist()
    [3.0, 5.0]
    """
    return _choosing(jnp.maximum, x, y)


@op
def negative(x: Tensor) -> Array:
    """-x, elementwise.

    >>> lj.negative([1.0, -2.0]).numpy()
    array([-1.,  2.], dtype=float32)
    """
    return -roomy(x)


@op(widen=True)
def where(mask: Mask, x: Tensor, y: Tensor) -> Array:
    """x where `mask` is true and y elsewhere. All three broadcast.

    >>> lj.where([True, False], [1.0, 2.0], 0).numpy()
    array([1., 0.], dtype=float32)
    """
    check_broadcast(mask, x, y)
    return jnp.where(mask, x, y)


@op
def invert(x: Tensor) -> Array:
    """~x, elementwise: the opposite of a mask, or an integer with its bits flipped."""
    return ~x


@op
def real(x: Tensor) -> Array:
    return x.real


@op
def imag(x: Tensor) -> Array:
    return x.imag


@op
def conj(x: Tensor) -> Array:
    """The complex conjugate, elementwise."""
    return x.conj()


def operator_op(
    fn: Callable[[Array, Array], Array], name: str, kind: Any = Reals
) -> "Callable[[Any, Any], Variable]":
    """An op for an operator that has no free function, such as `<`."""

    def body(x: kind, y: kind) -> Array:
        check_broadcast(x, y)
        return fn(x, y)

    return op(name=name)(body)
