"""The ops behind Python's arithmetic and comparison operators."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.convert import is_float, is_half, widened
from lampjax.core.op import Inexact, Mask, Reals, Tensor, op
from lampjax.core.shapes import Shape, check_broadcast
from lampjax.core.storage import TensorLike
from lampjax.kernels import repeat_whole
from lampjax.ops.checks import require

if TYPE_CHECKING:
    from lampjax.variable import Variable


def broadcasting(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`fn(x, y)`, computed in float32 if half precision is broadcast.

    The gradient of a broadcast is a sum, which would be inaccurate in half precision.
    """
    shape, dtype = check_broadcast(x, y), jnp.result_type(x, y)
    widens = is_half(dtype) and (x.shape != y.shape or x.dtype != y.dtype)
    operands = (widened(x), widened(y)) if widens else (x, y)
    result = fn(*(_repeated(a, shape) for a in operands))
    return result.astype(dtype) if widens else result


def _repeated(x: Array, shape: Shape) -> Array:
    """`x`, broadcast by a kernel if all examples share it, as they do a table of positions.

    A vector, such as a bias, is left to `fn`.
    """
    own = tuple(itertools.dropwhile(lambda length: length == 1, x.shape))
    is_shared = 1 < len(own) < len(shape) and own == shape[-len(own) :] and x.shape != shape
    may_add_axes = x.ndim == len(shape) or jax.numpy_rank_promotion.value == "allow"
    return repeat_whole(shape, x) if is_shared and may_add_axes and is_float(x.dtype) else x


def promote_small_int(x: Array) -> Array:
    """Converts 8- and 16-bit integers to int32, so that `pixels - 128` does not wrap round."""
    return x.astype(jnp.int32) if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else x


def arithmetic_operands(*xs: Array) -> tuple[Array, ...]:
    """The operands, with small integers promoted unless the result will be a float anyway."""
    return tuple(map(promote_small_int, xs)) if jnp.result_type(*xs).kind in "iu" else xs


@op
def add(x: Tensor, y: Tensor) -> Array:
    """Computes `x + y`, elementwise, with broadcasting.

    Integers of 8 or 16 bits give int32, so that the result does not wrap round.

    Args:
        x: A tensor or a number.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If the shapes do not broadcast.

    Examples:
        >>> lj.add([1.0, 2.0], 10).numpy()
        array([11., 12.], dtype=float32)
    """
    return broadcasting(jnp.add, *arithmetic_operands(x, y))


@op
def subtract(x: Tensor, y: Tensor) -> Array:
    """Computes `x - y`, elementwise, with broadcasting.

    Integers of 8 or 16 bits give int32, so that the result does not wrap round.

    Args:
        x: A tensor or a number.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If the shapes do not broadcast, or if a column `(N, 1)` of data or of a layer's
            outputs meets `(N,)` targets, which would compare all pairs. Squeeze the column first.

    Examples:
        >>> lj.subtract(10, [1.0, 2.0]).numpy()
        array([9., 8.], dtype=float32)
    """
    return broadcasting(jnp.subtract, *arithmetic_operands(x, y))


@op
def multiply(x: Tensor, y: Tensor) -> Array:
    """Computes `x * y`, elementwise, with broadcasting.

    Integers of 8 or 16 bits give int32, so that the result does not wrap round.

    Args:
        x: A tensor or a number.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If the shapes do not broadcast.

    Examples:
        >>> lj.multiply([1.0, 2.0], 3).numpy()
        array([3., 6.], dtype=float32)
    """
    return broadcasting(jnp.multiply, *arithmetic_operands(x, y))


@op(widen=True)
def divide(x: Inexact, y: Inexact) -> Array:
    """Computes `x / y`, elementwise, with broadcasting.

    Args:
        x: A tensor or a number. Integers are converted to floats.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If the shapes do not broadcast.

    Examples:
        >>> lj.divide([1, 2], 4).numpy()
        array([0.25, 0.5 ], dtype=float32)
    """
    return broadcasting(jnp.divide, x, y)


@op(checks=True)
def floor_divide(x: Reals, y: Reals) -> Array:
    """Computes `x // y`, the quotient rounded down, elementwise, with broadcasting.

    Args:
        x: Floats or integers.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ValueError: If an integer is divided by zero. Plain `jax.jit` cannot raise, and gives the
            integer furthest from zero instead.

    Examples:
        >>> lj.floor_divide([7, -7], 2).tolist()
        [3, -4]
    """
    return _checked_division(jnp.floor_divide, x, y, "floor_divide")


@op(checks=True)
def remainder(x: Reals, y: Reals) -> Array:
    """Computes `x % y`, which has the sign of `y`, elementwise, with broadcasting.

    Args:
        x: Floats or integers.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ValueError: If an integer is divided by zero. Plain `jax.jit` cannot raise, and gives the
            integer furthest from zero instead.

    Examples:
        >>> lj.remainder([7, -7], 3).tolist()
        [1, 2]
    """
    return _checked_division(jnp.remainder, x, y, "remainder")


def _checked_division(fn: Callable[[Array, Array], Array], x: Array, y: Array, name: str) -> Array:
    """`fn(x, y)` for `//` and `%`, with a check for integer division by zero."""
    result = broadcasting(fn, x, y)
    if is_float(result.dtype):
        return result
    return poison(result, require(y != 0, name, "integer division by zero."))


def pow(x: TensorLike, y: TensorLike) -> "Variable":
    """Computes `x ** y`, elementwise, with broadcasting.

    Args:
        x: The base. It may be 0 or negative if `y` is a whole number.
        y: The exponent, a number or a tensor that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`. Integers stay integers if `y` is a Python
        int that is not negative, and become floats otherwise.

    Examples:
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
    return promote_small_int(x) ** int(y)


@op(widen=True, name="pow")
def _power(x: Inexact, y: Inexact) -> Array:
    check_broadcast(x, y)
    # The derivative y * x ** (y - 1) would be 0 * inf at 0 ** 0.
    return jnp.where((x == 0) & (y == 0), 1, x) ** y


def _keeping_nan(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`fn(x, y)` for `minimum` and `maximum`, with NaN wherever either operand is NaN."""
    # On CPU, XLA's minimum and maximum skip NaN once they are fused into a large reduction.
    return poison(broadcasting(fn, x, y), ~(jnp.isnan(x) | jnp.isnan(y)))


@op
def minimum(x: Reals, y: Reals) -> Array:
    """Takes the smaller of `x` and `y`, elementwise, with broadcasting.

    Where they are equal, each gets half of the gradient. Where either is NaN, so is the result.

    Args:
        x: Floats or integers.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Examples:
        >>> lj.minimum([1.0, 5.0], 3).tolist()
        [1.0, 3.0]
    """
    return _keeping_nan(jnp.minimum, x, y)


@op
def maximum(x: Reals, y: Reals) -> Array:
    """Takes the larger of `x` and `y`, elementwise, with broadcasting.

    Where they are equal, each gets half of the gradient. Where either is NaN, so is the result.

    Args:
        x: Floats or integers.
        y: A tensor or a number that broadcasts with `x`.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Examples:
        >>> lj.maximum([1.0, 5.0], 3).tolist()
        [3.0, 5.0]
    """
    return _keeping_nan(jnp.maximum, x, y)


@op
def negative(x: Tensor) -> Array:
    """Computes `-x`, elementwise.

    Integers of 8 or 16 bits give int32, so that the result does not wrap round.

    Args:
        x: Numbers of any shape.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.negative([1.0, -2.0]).numpy()
        array([-1.,  2.], dtype=float32)
    """
    return -promote_small_int(x)


@op(widen=True)
def where(mask: Mask, x: Tensor, y: Tensor) -> Array:
    """Takes entries from `x` where `mask` is true, and from `y` elsewhere.

    Args:
        mask: Booleans that broadcast with `x` and `y`.
        x: The tensor or number to use where `mask` is true.
        y: The tensor or number to use where `mask` is false.

    Returns:
        A tensor with the broadcast shape of all three arguments.

    Raises:
        TypeError: If `mask` is not boolean.
        ShapeError: If the shapes do not broadcast.

    Examples:
        >>> lj.where([True, False], [1.0, 2.0], 0).numpy()
        array([1., 0.], dtype=float32)
    """
    check_broadcast(mask, x, y)
    return jnp.where(mask, x, y)


@op
def invert(x: Tensor) -> Array:
    """Computes `~x`, which negates a mask or flips the bits of integers, elementwise."""
    return ~x


@op
def real(x: Tensor) -> Array:
    return x.real


@op
def imag(x: Tensor) -> Array:
    return x.imag


@op
def conj(x: Tensor) -> Array:
    """Computes the complex conjugate, elementwise.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        A tensor with the shape of `x`. Real numbers are unchanged.
    """
    return x.conj()


def operator_op(
    fn: Callable[[Array, Array], Array], name: str, kind: Any = Reals
) -> "Callable[[Any, Any], Variable]":
    """Makes the op for an operator that has no free function, such as `<`.

    `kind` is the tensor annotation that both operands get.
    """

    def body(x: kind, y: kind) -> Array:
        check_broadcast(x, y)
        return fn(x, y)

    return op(name=name)(body)
