"""Ops that put tensors together."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, Tensors, op
from lampjax.core.shapes import as_axis
from lampjax.ops.checks import as_fill, check_count


def _joined(xs: Sequence[Array], axis: int) -> Array:
    axis = as_axis(axis, xs[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs}) > 1:
        raise ShapeError(f"the pieces may differ in length along axis {axis} only.")
    return jnp.concatenate(xs, axis)


def _check_alike(xs: Sequence[Array]) -> None:
    for x in xs:
        if x.shape != xs[0].shape:
            raise ShapeError(f"the pieces must have one shape, not {xs[0].shape} and {x.shape}.")


@op
def concatenate(xs: Tensors, axis: int = 0) -> Array:
    """Joins tensors end to end along an existing axis.

    Args:
        xs: A non-empty list of tensors whose shapes agree except along `axis`.
        axis: The axis to join along.

    Returns:
        A tensor whose length along `axis` is the sum of the tensors' lengths.

    Raises:
        ShapeError: If the shapes differ along another axis.

    Examples:
        >>> lj.concatenate([[1, 2], [3]]).tolist()
        [1, 2, 3]
    """
    return _joined(xs, axis)


@op
def cat(x: Tensor, other: Tensor, axis: int = 0) -> Array:
    """Joins two tensors end to end along an existing axis. For a list, use `concatenate`.

    Args:
        x: The tensor that comes first.
        other: The tensor that comes second. Its shape must agree with `x` except along `axis`.
        axis: The axis to join along.

    Returns:
        A tensor whose length along `axis` is the sum of the two lengths.

    Raises:
        ShapeError: If the shapes differ along another axis.

    Examples:
        >>> lj.cat([1, 2], [3]).tolist()
        [1, 2, 3]
    """
    return _joined([x, other], axis)


@op
def unchunk(xs: Tensors, axis: int = 0) -> Array:
    """Joins tensors of one shape end to end, which undoes [`lj.split`][lj.split].

    Args:
        xs: A non-empty list of tensors that all have the same shape.
        axis: The axis to join along.

    Returns:
        A tensor that is `len(xs)` times as long along `axis`.

    Raises:
        ShapeError: If the shapes differ.

    Examples:
        >>> lj.unchunk([[1, 2], [3, 4]]).tolist()
        [1, 2, 3, 4]
    """
    _check_alike(xs)
    return _joined(xs, axis)


@op
def stack(xs: Tensors, axis: int = 0) -> Array:
    """Joins tensors of one shape along a new axis.

    Args:
        xs: A non-empty list of tensors that all have the same shape.
        axis: The position of the new axis in the result.

    Returns:
        A tensor with a new axis of length `len(xs)`.

    Raises:
        ShapeError: If the shapes differ.

    Examples:
        >>> lj.stack([[1, 2], [3, 4]], axis=1).tolist()
        [[1, 3], [2, 4]]
    """
    _check_alike(xs)
    return jnp.stack(xs, as_axis(axis, xs[0].ndim + 1))


@op
def pad(x: Tensor, widths: Sequence[Sequence[int]], value: float = 0.0) -> Array:
    """Adds a border of a constant value around a tensor.

    Args:
        x: A tensor of any shape and dtype.
        widths: One pair `(before, after)` for each axis of `x`, from the first axis to the last. No
            width may be negative.
        value: The number to fill the border with.

    Returns:
        A tensor in which each axis is longer by `before + after`.

    Raises:
        ShapeError: If `widths` does not have one pair for each axis.
        ValueError: If `x` holds integers and `value` does not fit in its dtype.

    Examples:
        >>> lj.pad([1.0, 2.0], [(1, 2)]).tolist()
        [0.0, 1.0, 2.0, 0.0, 0.0]
    """
    pairs = widths if isinstance(widths, Sequence) else (widths,)
    if len(pairs) != x.ndim or not all(isinstance(p, Sequence) and len(p) == 2 for p in pairs):
        raise ShapeError(f"widths needs {x.ndim} pairs (before, after), but is {widths}.")
    config = [(check_count("a width", a), check_count("a width", b), 0) for a, b in pairs]
    return lax.pad(x, as_fill(value, x.dtype), config)
