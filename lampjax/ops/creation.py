"""New tensors. The dtype is float32 unless one is named; it is never inferred from the values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from lampjax.core.convert import (
    as_dtype,
    check_survives_float32,
    to_array,
    to_numpy,
    to_operand,
    widened,
)
from lampjax.core.errors import ShapeError
from lampjax.core.op import op
from lampjax.core.shapes import Shape, as_shape, check_shape
from lampjax.core.storage import TensorLike, wrap
from lampjax.ops.checks import check_count

if TYPE_CHECKING:
    from lampjax.variable import Variable


class _DefaultDtype(str):
    """Marks a dtype as the default, so that a whole number that it would round raises an error."""


_FLOAT32 = _DefaultDtype("float32")


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Puts the op's name in front of error messages, for functions that do not use `@op`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(error, jax.errors.JAXTypeError):
            raise
        raise type(error)(f"{name}: {error}") from None


def _converted(data: TensorLike, dtype: DTypeLike) -> Array:
    if dtype is _FLOAT32 and not any(isinstance(x, jax.Array) for x in jax.tree.leaves(data)):
        if type(data) is float:  # Rounding a Python float is allowed, so check only for overflow.
            to_operand(data)
        elif (array := to_numpy(data)).size:
            check_survives_float32(array.astype(np.float64, copy=False))
    return to_array(data, dtype)


def _lengths(shape: int | Sequence[int]) -> Shape:
    lengths = as_shape(shape)
    if any(n < 0 for n in lengths):
        raise ShapeError(f"shape {lengths} has a negative length.")
    return lengths


@op(jit=False)
def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
    """Makes a tensor filled with 0.

    Args:
        shape: The lengths of the axes, or one length for a vector.
        dtype: The dtype of the result.

    Returns:
        A Variable of that shape and dtype.

    Examples:
        >>> lj.zeros((1, 2)).tolist()
        [[0.0, 0.0]]
    """
    return jnp.zeros(_lengths(shape), as_dtype(dtype))


@op(jit=False)
def ones(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
    """Makes a tensor filled with 1.

    Args:
        shape: The lengths of the axes, or one length for a vector.
        dtype: The dtype of the result.

    Returns:
        A Variable of that shape and dtype.

    Examples:
        >>> lj.ones(2, "int32").tolist()
        [1, 1]
    """
    return jnp.ones(_lengths(shape), as_dtype(dtype))


@op(jit=False)
def eye(n: int, dtype: DTypeLike = "float32") -> Array:
    """Makes an identity matrix.

    Args:
        n: The number of rows and of columns.
        dtype: The dtype of the result.

    Returns:
        A Variable of shape `(n, n)`.

    Examples:
        >>> lj.eye(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return jnp.eye(check_count("n", n), dtype=as_dtype(dtype))


@op(jit=False)
def convert_axes_to_tensor(shape: Sequence[int]) -> Array:
    """Turns a shape into a tensor.

    Args:
        shape: The lengths of the axes.

    Returns:
        An int32 vector of those lengths.

    Examples:
        >>> lj.convert_axes_to_tensor((2, 3)).tolist()
        [2, 3]
    """
    return jnp.asarray(as_shape(shape), jnp.int32)


def full(shape: int | Sequence[int], value: TensorLike, dtype: DTypeLike = _FLOAT32) -> "Variable":
    """Makes a tensor filled with one number.

    Args:
        shape: The lengths of the axes, or one length for a vector.
        value: The number, or a tensor of shape `()`.
        dtype: The dtype of the result. It is never inferred from the values.

    Returns:
        A Variable of that shape and dtype.

    Raises:
        ShapeError: If `value` is not a single number.
        ValueError: If no dtype is named and float32 would change a value, such as a large id.

    Examples:
        >>> lj.full((2,), 7).tolist()
        [7.0, 7.0]
    """
    with _naming_errors("full"):
        number = _converted(value, dtype)
        check_shape(number.shape, (), "value")
        return wrap(jnp.broadcast_to(widened(number), _lengths(shape)).astype(number.dtype))


def scalar(value: TensorLike, dtype: DTypeLike = _FLOAT32) -> "Variable":
    """Makes a tensor of one number.

    Args:
        value: The number, or a tensor of shape `()`.
        dtype: The dtype of the result. It is never inferred from the values.

    Returns:
        A Variable of shape `()`.

    Raises:
        ShapeError: If `value` is not a single number.
        ValueError: If no dtype is named and float32 would change a value, such as a large id.

    Examples:
        >>> lj.scalar(2)
        Variable(2., dtype=float32)
    """
    with _naming_errors("scalar"):
        number = _converted(value, dtype)
        check_shape(number.shape, (), "value")
        return wrap(number)


def vector(data: TensorLike, dtype: DTypeLike = _FLOAT32) -> "Variable":
    """Makes a vector from a flat list of numbers.

    Args:
        data: A list or a one-dimensional array of `n` numbers.
        dtype: The dtype of the result. It is never inferred from the values.

    Returns:
        A Variable of shape `(n,)`.

    Raises:
        ShapeError: If `data` is not one-dimensional.
        ValueError: If no dtype is named and float32 would change a value, such as a large id.

    Examples:
        >>> lj.vector([1, 2]).tolist()
        [1.0, 2.0]
    """
    with _naming_errors("vector"):
        flat = _converted(data, dtype)
        check_shape(flat.shape, (None,), "data")
        return wrap(flat)


def matrix(
    data: TensorLike, height: int, width: int, *, offset: int = 0, dtype: DTypeLike = _FLOAT32
) -> "Variable":
    """Makes a matrix by reading a flat list of numbers row by row.

    Args:
        data: A list or a one-dimensional array. Numbers beyond those needed are ignored.
        height: The number of rows.
        width: The number of columns.
        offset: The position in `data` of the first number to read.
        dtype: The dtype of the result. It is never inferred from the values.

    Returns:
        A Variable of shape `(height, width)`.

    Raises:
        ShapeError: If `data` is not one-dimensional, or is too short.
        ValueError: If no dtype is named and float32 would change a value, such as a large id.

    Examples:
        >>> lj.matrix([0, 1, 2, 3, 4, 5], 2, 2, offset=1).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    with _naming_errors("matrix"):
        flat = _converted(data, dtype)
        check_shape(flat.shape, (None,), "data")
        height, width = _lengths((height, width))
        end = check_count("offset", *as_shape(offset)) + height * width
        if end > len(flat):
            raise ShapeError(
                f"{height} rows of {width} from offset {offset} need {end} numbers, "
                f"but data has {len(flat)}."
            )
        return wrap(flat[offset:end].reshape(height, width))
