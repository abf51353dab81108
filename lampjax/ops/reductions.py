"""Sums, extremes and norms. `axis` is one axis, several, or None for all of them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Reals, Tensor, op
from lampjax.core.shapes import Axes, as_axes, as_axis
from lampjax.kernels import running_sums
from lampjax.ops.elementwise import squared_magnitude
from lampjax.ops.lifting import or_as_array_does


@or_as_array_does("sum")
@op(widen=True)
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Σx over `axis`, which is dropped, or left with length 1 by `keepdims`. An empty sum is 0.

    >>> lj.sum([[1.0, 2.0], [3.0, 4.0]], axis=0).tolist()
    [4.0, 6.0]
    """
    return x.sum(as_axes(axis, x.ndim), keepdims=keepdims)


@op(widen=True)
def row_sum(x: Tensor) -> Array:
    """The sum of each row: (..., n, m) gives (..., n, 1).

    >>> lj.row_sum([[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[3.0], [7.0]]
    """
    return x.sum(as_axis(-1, x.ndim), keepdims=True)


@op(widen=True)
def col_sum(x: Tensor) -> Array:
    """The sum of each column: (..., n, m) gives (..., 1, m).

    >>> lj.col_sum([[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[4.0, 6.0]]
    """
    return x.sum(as_axis(-2, x.ndim), keepdims=True)


@or_as_array_does("cumsum", lambda args: len(args) < 2)
@op(widen="later")
def cumsum(x: Tensor, axis: int | None = -1) -> Array:
    """out[i] = x[0] + ... + x[i] along `axis`, in x's shape; for None, along flat x.

    >>> lj.cumsum([1.0, 2.0, 3.0]).tolist()
    [1.0, 3.0, 6.0]
    """
    return running_sums(None if axis is None else as_axis(axis, x.ndim), x)


def _occupied(x: Array, axis: Axes) -> tuple[int, ...]:
    axes = as_axes(axis, x.ndim)
    if 0 in (x.shape[i] for i in axes):
        raise ShapeError("an axis of length 0 has no extreme.")
    return axes


def _extreme(find: Callable[..., Array], x: Array, axis: Axes, keepdims: bool) -> Array:
    axes = _occupied(x, axis)
    # On CPU, XLA's reduction of a large tensor skips NaN, though that of a small one keeps it.
    return poison(find(x, axes, keepdims=keepdims), ~jnp.isnan(x).any(axes, keepdims=keepdims))


@or_as_array_does("max")
@op(widen=True)
def max(x: Reals, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest value over `axis`, which is dropped. Ties share the gradient equally.

    >>> lj.max([[1.0, 5.0], [3.0, 4.0]], axis=1).tolist()
    [5.0, 4.0]
    """
    return _extreme(jnp.max, x, axis, keepdims)


@or_as_array_does("min")
@op(widen=True)
def min(x: Reals, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest value over `axis`, which is dropped. Ties share the gradient equally.

    >>> lj.min([[1.0, 5.0], [3.0, 4.0]], axis=1).tolist()
    [1.0, 3.0]
    """
    return _extreme(jnp.min, x, axis, keepdims)


def _position(find: Callable[..., Array], x: Array, axis: int | None, keepdims: bool) -> Array:
    axis = None if axis is None else as_axis(axis, x.ndim)
    _occupied(x, axis)
    return find(x, axis, keepdims=keepdims).astype(jnp.int32)


@or_as_array_does("argmax")
@op
def argmax(x: Reals, axis: int | None = None, keepdims: bool = False) -> Array:
    """Where the first maximum (or NaN) is along `axis`, which is dropped; for None, in flat x.

    >>> lj.argmax([[1.0, 5.0], [4.0, 4.0]], axis=1).tolist()
    [1, 0]
    """
    return _position(jnp.argmax, x, axis, keepdims)


@or_as_array_does("argmin")
@op
def argmin(x: Reals, axis: int | None = None, keepdims: bool = False) -> Array:
    """Where the first minimum (or NaN) is along `axis`, which is dropped; for None, in flat x.

    >>> lj.argmin([[5.0, 1.0], [4.0, 4.0]], axis=1).tolist()
    [1, 0]
    """
    return _position(jnp.argmin, x, axis, keepdims)


@or_as_array_does("any")
@op
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some entry over `axis`, which is dropped, is true or not zero.

    >>> lj.any([[True, False], [False, False]], axis=1).tolist()
    [True, False]
    """
    return x.any(as_axes(axis, x.ndim), keepdims=keepdims)


@or_as_array_does("all")
@op
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every entry over `axis`, which is dropped, is true or not zero.

    >>> lj.all([[True, False], [True, True]], axis=1).tolist()
    [False, True]
    """
    return x.all(as_axes(axis, x.ndim), keepdims=keepdims)


@op(widen=True)
def squared_frobenius(x: Inexact) -> Array:
    """Σx² over every axis: a scalar.

    >>> lj.squared_frobenius([[1.0, 2.0], [3.0, 4.0]]).item()
    30.0
    """
    return squared_magnitude(x).sum()


@op(widen=True)
def squared_norm(x: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """Σx² over `axis`, which is dropped.

    >>> lj.squared_norm([3.0, 4.0]).item()
    25.0
    """
    return squared_magnitude(x).sum(as_axes(axis, x.ndim), keepdims=keepdims)


def length(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """√Σx², with gradient 0 at 0. It is scaled, so that no square overflows or vanishes."""
    least = float(jnp.finfo(x.dtype).tiny) ** 0.5
    largest = jnp.abs(lax.stop_gradient(x)).max(axes, keepdims=True, initial=0)
    scale = jnp.clip(largest, least, 4 / least)
    total = squared_magnitude(x / scale).sum(axes, keepdims=True)
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))) * scale
    return root if keepdims else root.squeeze(axes)


@op(widen=True)
def l2_norm(x: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """√Σx² over `axis`, which is dropped. The gradient at the zero vector is 0.

    >>> lj.l2_norm([3.0, 4.0]).item()
    5.0
    """
    return length(x, as_axes(axis, x.ndim), keepdims)
