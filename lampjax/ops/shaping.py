"""Ops that rearrange or repeat one tensor's entries."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.shapes import Axes, Shape, as_axes, as_axis, as_shape, broadcast_to
from lampjax.ops.checks import check_count
from lampjax.ops.lifting import starts_with_numbers, with_array_fallback


def _collect_ints(first: int | Sequence[int], more: tuple[int, ...]) -> Shape:
    """Collects the numbers from either `f(x, (2, 3))` or `f(x, 2, 3)`."""
    if more and isinstance(first, Sequence):
        raise TypeError(f"expected one sequence or several ints, but got {(first, *more)}.")
    return (*as_shape(first), *as_shape(more))


@with_array_fallback("reshape", lambda args: True)
@op
def reshape(x: Tensor, shape: int | Sequence[int], *more: int) -> Array:
    """Puts the entries of `x`, in row-major order, into a new shape.

    `view` is the same op. Given a dtype in place of a shape, `view` reinterprets the bits as that
    dtype, as `jax.Array.view` does.

    Args:
        x: A tensor of any shape and dtype.
        shape: The new shape, or its first length. One length may be -1, and is then inferred.
        *more: The remaining numbers, if they are passed one by one and not as a sequence.

    Returns:
        A tensor of that shape.

    Raises:
        ShapeError: If the new shape holds a different number of entries.

    Examples:
        >>> lj.reshape([1, 2, 3, 4], (2, -1)).tolist()
        [[1, 2], [3, 4]]
        >>> lj.zeros(6).reshape(2, 3).shape
        (2, 3)
    """
    shape = _collect_ints(shape, more)
    if shape.count(-1) > 1 or any(n < -1 for n in shape) or (-1 in shape and 0 in shape):
        raise ShapeError(
            f"shape {shape} leaves a length undecided. Only one length may be negative, it must "
            "be -1, and it cannot be combined with a length of 0."
        )
    if -1 not in shape and math.prod(shape) != x.size:
        raise ShapeError(f"{x.size} entries do not fill shape {shape}.")
    return x.reshape(shape)


view = with_array_fallback("view", starts_with_numbers)(reshape)


@with_array_fallback("flatten", starts_with_numbers)
@op
def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merges a range of axes into one, by default all of them.

    Args:
        x: A tensor of any shape and dtype.
        start_axis: The first axis to merge.
        end_axis: The last axis to merge, which is included.

    Returns:
        A tensor with one axis in place of that range. A scalar gives shape `(1,)`.

    Raises:
        ShapeError: If `start_axis` comes after `end_axis`.

    Examples:
        >>> lj.flatten(lj.zeros((2, 3, 4)), 1).shape
        (2, 12)
    """
    x = jnp.atleast_1d(x)
    start, end = as_axis(start_axis, x.ndim), as_axis(end_axis, x.ndim)
    if start > end:
        raise ShapeError(f"start_axis {start_axis} comes after end_axis {end_axis}.")
    return lax.collapse(x, start, end + 1)


@op
def flatten_last_dimensions(x: Tensor, n: int) -> Array:
    """Merges the last `n` axes into one.

    Args:
        x: A tensor with at least `n` axes.
        n: The number of axes to merge, at least 1.

    Returns:
        A tensor with `n - 1` fewer axes.

    Examples:
        >>> lj.flatten_last_dimensions(lj.zeros((2, 3, 4)), 2).shape
        (2, 12)
    """
    return lax.collapse(x, as_axis(-check_count("n", n, 1), x.ndim))


@with_array_fallback("transpose", lambda args: len(args) == 2)
@op
def transpose(x: Tensor, axis1: int, axis2: int) -> Array:
    """Swaps two axes.

    With any other number of axes, it reorders all of them as `jax.Array.transpose` does. The method
    [`x.transpose`][lj.Variable.transpose] raises for the calls on a matrix that could mean either.

    Args:
        x: A tensor of any shape and dtype.
        axis1: One of the axes to swap.
        axis2: The other axis.

    Returns:
        The entries of `x`, with the two axes exchanged.

    Examples:
        >>> lj.transpose(lj.zeros((2, 3, 4)), -2, -1).shape
        (2, 4, 3)
    """
    return jnp.swapaxes(x, as_axis(axis1, x.ndim), as_axis(axis2, x.ndim))


@op
def t(x: Tensor) -> Array:
    """Swaps axes 0 and 1, which transposes a matrix.

    Args:
        x: A tensor of shape `(n, m, ...)`.

    Returns:
        A tensor of shape `(m, n, ...)`.

    Examples:
        >>> lj.t([[1, 2]]).tolist()
        [[1], [2]]
    """
    return jnp.swapaxes(x, 0, as_axis(1, x.ndim))


@op
def permute(x: Tensor, axes: int | Sequence[int], *more: int) -> Array:
    """Reorders the axes.

    Args:
        x: A tensor of any shape and dtype.
        axes: Every axis of `x` once, in the new order, or only the first of those numbers.
        *more: The remaining numbers, if they are passed one by one and not as a sequence.

    Returns:
        A tensor whose axis `i` is axis `axes[i]` of `x`.

    Raises:
        ShapeError: If `axes` does not name each axis exactly once.

    Examples:
        >>> lj.permute(lj.zeros((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    order = as_axes(_collect_ints(axes, more), x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {order} must name each of the {x.ndim} axes.")
    return x.transpose(order)


@op
def flip(x: Tensor, axis: Axes = None) -> Array:
    """Reverses the order of the entries along the given axes.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis or axes to reverse. None, the default, reverses all of them.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.flip([1, 2, 3]).tolist()
        [3, 2, 1]
    """
    return jnp.flip(x, as_axes(axis, x.ndim))


@op
def squeeze(x: Tensor, axis: Axes = None) -> Array:
    """Removes axes of length 1.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis or axes to remove. None, the default, removes every axis of length 1.

    Returns:
        The entries of `x`, without those axes.

    Raises:
        ShapeError: If a named axis does not have length 1.

    Examples:
        >>> lj.squeeze(lj.zeros((1, 3, 1)), -1).shape
        (1, 3)
    """
    if axis is None:
        return x.squeeze()
    axes = as_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"only an axis of length 1 can be dropped, and axis {axis} is not one.")
    return x.squeeze(axes)


@op
def unsqueeze(x: Tensor, axis: int | Sequence[int]) -> Array:
    """Inserts an axis of length 1. `unsqueeze` and `expand_dims` are the same op.

    Args:
        x: A tensor of any shape and dtype.
        axis: The position of the new axis in the result, or several positions.

    Returns:
        The entries of `x`, with the new axes.

    Examples:
        >>> lj.unsqueeze([1, 2], -1).tolist()
        [[1], [2]]
    """
    return jnp.expand_dims(x, as_axes(axis, x.ndim + len(as_shape(axis))))


expand_dims = unsqueeze


@op(widen=True)
def expand(x: Tensor, shape: int | Sequence[int], *more: int) -> Array:
    """Broadcasts a tensor to a shape, with the axes aligned from the right.

    Args:
        x: A tensor of any shape and dtype.
        shape: The new shape, or its first length. A length of -1 keeps the length that `x` has on
            that axis.
        *more: The remaining numbers, if they are passed one by one and not as a sequence.

    Returns:
        A tensor of that shape.

    Raises:
        ShapeError: If `x` does not broadcast to the shape.

    Examples:
        >>> lj.expand([[1], [2]], (-1, 3)).tolist()
        [[1, 1, 1], [2, 2, 2]]
    """
    shape = _collect_ints(shape, more)
    new = len(shape) - x.ndim
    full = tuple(x.shape[i - new] if n == -1 and i >= new else n for i, n in enumerate(shape))
    if any(n < 0 for n in full):
        raise ShapeError(f"shape {shape} has a negative length. Only an axis of x can be given -1.")
    return broadcast_to(x, full, "x")


@op
def expand_as(x: Tensor, other: Tensor) -> Array:
    """Broadcasts a tensor to the shape of another.

    Args:
        x: A tensor of any shape and dtype.
        other: The tensor whose shape is wanted. It gets no gradient.

    Returns:
        The entries of `x`, in the shape of `other`.

    Raises:
        ShapeError: If `x` does not broadcast to that shape.

    Examples:
        >>> lj.expand_as([1, 2], lj.zeros((2, 2))).tolist()
        [[1, 2], [1, 2]]
    """
    return broadcast_to(widened(x), other.shape, "x").astype(x.dtype)


@op(widen=True)
def replicate(x: Tensor, axis: int, times: int) -> Array:
    """Stacks copies of a tensor along a new axis.

    Args:
        x: A tensor of any shape and dtype.
        axis: The position of the new axis in the result.
        times: The number of copies.

    Returns:
        A tensor with a new axis of length `times`.

    Examples:
        >>> lj.replicate([1, 2], 1, 3).tolist()
        [[1, 1, 1], [2, 2, 2]]
    """
    axis = as_axis(axis, x.ndim + 1)
    shape = (*x.shape[:axis], check_count("times", times), *x.shape[axis:])
    return jnp.broadcast_to(jnp.expand_dims(x, axis), shape)
