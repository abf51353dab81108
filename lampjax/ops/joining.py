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
    """The tensors end to end along an axis that they have. Their other lengths must agree.

    >>> lj.concatenate([[1, 2], [3]]).tolist()
    [1, 2, 3]
    """
    return _joined(xs, axis)


@op
def cat(x: Tensor, other: Tensor, axis: int = 0) -> Array:
    """x and then `other` along `axis`. Their other lengths must agree.

    >>> lj.cat([1, 2], [3]).tolist()
    [1, 2, 3]
    """
    return _joined([x, other], axis)


@op
def unchunk(xs: Tensors, axis: int = 0) -> Array:
    """`concatenate`, for pieces that must all have one shape.

    >>> lj.unchunk([[1, 2], [3, 4]]).tolist()
    [1, 2, 3, 4]
    """
    _check_alike(xs)
    return _joined(xs, axis)


@op
def stack(xs: Tensors, axis: int = 0) -> Array:
    """Tensors of one shape, side by side along a new axis.

    >>> lj.stack([[1, 2], [3, 4]], axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    _check_alike(xs)
    return jnp.stack(xs, as_axis(axis, xs[0].ndim + 1))


@op
def pad(x: Tensor, widths: Sequence[Sequence[int]], value: float = 0.0) -> Array:
    """x with a border of `value`. `widths` has a pair (before, after) for each axis, in order.

    >>> lj.pad([1.0, 2.0], [(1, 2)]).tolist()
    [0.0, 1.0, 2.0, 0.0, 0.0]
    """
    pairs = widths if isinstance(widths, Sequence) else (widths,)
    if len(pairs) != x.ndim or not all(isinstance(p, Sequence) and len(p) == 2 for p in pairs):
        raise ShapeError(f"widths needs {x.ndim} pairs (before, after), but is {widths}.")
    config = [(check_count("a width", a), check_count("a width", b), 0) for a, b in pairs]
    return lax.pad(x, as_fill(value, x.dtype), config)
