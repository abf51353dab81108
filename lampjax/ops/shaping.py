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
from lampjax.ops.lifting import are_numbers, or_as_array_does


def _spelled(first: int | Sequence[int], more: tuple[int, ...]) -> Shape:
    """The numbers of `f(x, (2, 3))`, or of `f(x, 2, 3)`."""
    if more and isinstance(first, Sequence):
        raise TypeError(f"expected one sequence or several ints, but got {(first, *more)}.")
    return (*as_shape(first), *as_shape(more))


@or_as_array_does("reshape", lambda args: True)
@op
def reshape(x: Tensor, shape: int | Sequence[int], *more: int) -> Array:
    """x's entries, in row-major order, in a new shape. One length may be -1 for what is left.

    `view` is the same, but given a dtype it reads the bits as that.

    >>> lj.reshape([1, 2, 3, 4], (2, -1)).tolist()
    [[1, 2], [3, 4]]
    >>> lj.zeros(6).reshape(2, 3).shape
    (2, 3)
    """
    shape = _spelled(shape, more)
    if shape.count(-1) > 1 or any(n < -1 for n in shape) or (-1 in shape and 0 in shape):
        raise ShapeError(f"shape {shape} leaves a length undecided.")
    if -1 not in shape and math.prod(shape) != x.size:
        raise ShapeError(f"{x.size} entries do not fill shape {shape}.")
    return x.reshape(shape)


view = or_as_array_does("view", are_numbers)(reshape)


@or_as_array_does("flatten", are_numbers)
@op
def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1) -> Array:
    """x with the axes from `start_axis` to `end_axis`, both included, merged into one.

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
    """x with its last n axes merged into one.

    >>> lj.flatten_last_dimensions(lj.zeros((2, 3, 4)), 2).shape
    (2, 12)
    """
    return lax.collapse(x, as_axis(-check_count("n", n, 1), x.ndim))


@or_as_array_does("transpose", lambda args: len(args) == 2)
@op
def transpose(x: Tensor, axis1: int, axis2: int) -> Array:
    """x with two axes swapped.

    >>> lj.transpose(lj.zeros((2, 3, 4)), -2, -1).shape
    (2, 4, 3)
    """
    return jnp.swapaxes(x, as_axis(axis1, x.ndim), as_axis(axis2, x.ndim))


@op
def t(x: Tensor) -> Array:
    """x with axes 0 and 1 swapped.

    >>> lj.t([[1, 2]]).tolist()
    [[1], [2]]
    """
    return jnp.swapaxes(x, 0, as_axis(1, x.ndim))


@op
def permute(x: Tensor, axes: int | Sequence[int], *more: int) -> Array:
    """x with its axes reordered: axis i of the result is x's axis axes[i].

    >>> lj.permute(lj.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    order = as_axes(_spelled(axes, more), x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {order} must name each of the {x.ndim} axes.")
    return x.transpose(order)


@op
def flip(x: Tensor, axis: Axes = None) -> Array:
    """x in reverse order along `axis`; None is every axis. The shape is x's.

    >>> lj.flip([1, 2, 3]).tolist()
    [3, 2, 1]
    """
    return jnp.flip(x, as_axes(axis, x.ndim))


@op
def squeeze(x: Tensor, axis: Axes = None) -> Array:
    """x without the given axes, which must have length 1; None drops all that do.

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
    """x with a new axis of length 1 at that place in the result. `expand_dims` is the same op.

    >>> lj.unsqueeze([1, 2], -1).tolist()
    [[1], [2]]
    """
    return jnp.expand_dims(x, as_axes(axis, x.ndim + len(as_shape(axis))))


expand_dims = unsqueeze


@op(widen=True)
def expand(x: Tensor, shape: int | Sequence[int], *more: int) -> Array:
    """x broadcast to `shape`, aligned from the right. A length of -1 keeps x's own.

    >>> lj.expand([[1], [2]], (-1, 3)).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    shape = _spelled(shape, more)
    new = len(shape) - x.ndim
    full = tuple(x.shape[i - new] if n == -1 and i >= new else n for i, n in enumerate(shape))
    if any(n < 0 for n in full):
        raise ShapeError(f"shape {shape} has a negative length that stands for no axis of x.")
    return broadcast_to(x, full, "x")


@op
def expand_as(x: Tensor, other: Tensor) -> Array:
    """x broadcast to the shape of `other`, which gets no gradient.

    >>> lj.expand_as([1, 2], lj.zeros((2, 2))).tolist()
    [[1, 2], [1, 2]]
    """
    return broadcast_to(widened(x), other.shape, "x").astype(x.dtype)


@op(widen=True)
def replicate(x: Tensor, axis: int, times: int) -> Array:
    """`times` copies of x, stacked along a new axis.

    >>> lj.replicate([1, 2], 1, 3).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    axis = as_axis(axis, x.ndim + 1)
    shape = (*x.shape[:axis], check_count("times", times), *x.shape[axis:])
    return jnp.broadcast_to(jnp.expand_dims(x, axis), shape)
