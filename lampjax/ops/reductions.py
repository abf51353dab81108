"""Sums, extremes and norms. `axis` is one axis, several, or None for all of them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Reals, Tensor, op
from lampjax.core.shapes import Axes, as_axes, as_axis
from lampjax.kernels import reduce, running_sums
from lampjax.kernels.reference.sums import Reduction, ReductionKind
from lampjax.ops.elementwise import squared_magnitude
from lampjax.ops.lifting import with_array_fallback


def reduce_axes(kind: ReductionKind, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    y = reduce(Reduction(kind, axes), x)
    return jnp.expand_dims(y, axes) if keepdims else y


@with_array_fallback("sum")
@op
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Sums over the given axes. The sum of no entries is 0.

    It also takes the other arguments of `jax.Array.sum`, such as `where=`, and then calls that
    method.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.sum([[1.0, 2.0], [3.0, 4.0]], axis=0).tolist()
        [4.0, 6.0]
    """
    return reduce_axes("sum", x, as_axes(axis, x.ndim), keepdims)


@op(widen=True)
def row_sum(x: Tensor) -> Array:
    """Sums each row of a matrix.

    Args:
        x: Matrices, of shape `(..., n, m)`.

    Returns:
        A column of sums, of shape `(..., n, 1)`.

    Examples:
        >>> lj.row_sum([[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0], [7.0]]
    """
    return x.sum(as_axis(-1, x.ndim), keepdims=True)


@op
def col_sum(x: Tensor) -> Array:
    """Sums each column of a matrix.

    Args:
        x: Matrices, of shape `(..., n, m)`.

    Returns:
        A row of sums, of shape `(..., 1, m)`.

    Examples:
        >>> lj.col_sum([[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[4.0, 6.0]]
    """
    return reduce_axes("sum", x, (as_axis(-2, x.ndim),), keepdims=True)


@with_array_fallback("cumsum", lambda args: len(args) < 2)
@op(widen="later")
def cumsum(x: Tensor, axis: int | None = -1) -> Array:
    """Computes running sums along an axis, as `out[i] = x[0] + ... + x[i]`.

    It also takes the other arguments of `jax.Array.cumsum`, such as `dtype=`, and then calls that
    method. The method `x.cumsum` has no default axis.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis to sum along, by default the last. None flattens `x` first.

    Returns:
        A tensor with the shape of `x`, or a vector if `axis` is None.

    Examples:
        >>> lj.cumsum([1.0, 2.0, 3.0]).tolist()
        [1.0, 3.0, 6.0]
    """
    return running_sums(None if axis is None else as_axis(axis, x.ndim), x)


def _nonempty_axes(x: Array, axis: Axes) -> tuple[int, ...]:
    """The axes that `axis` names, after checking that none has length 0."""
    axes = as_axes(axis, x.ndim)
    if 0 in (x.shape[i] for i in axes):
        raise ShapeError("an axis of length 0 has no maximum or minimum.")
    return axes


@with_array_fallback("max")
@op
def max(x: Reals, axis: Axes = None, keepdims: bool = False) -> Array:
    """Takes the largest value over the given axes.

    Equal maxima share the gradient equally, and a NaN gives NaN. It also takes the other arguments
    of `jax.Array.max`, such as `where=`, and then calls that method.

    Args:
        x: Floats or integers of any shape.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If a reduced axis has length 0.

    Examples:
        >>> lj.max([[1.0, 5.0], [3.0, 4.0]], axis=1).tolist()
        [5.0, 4.0]
    """
    return reduce_axes("max", x, _nonempty_axes(x, axis), keepdims)


@with_array_fallback("min")
@op
def min(x: Reals, axis: Axes = None, keepdims: bool = False) -> Array:
    """Takes the smallest value over the given axes.

    Equal minima share the gradient equally, and a NaN gives NaN. It also takes the other arguments
    of `jax.Array.min`, such as `where=`, and then calls that method.

    Args:
        x: Floats or integers of any shape.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If a reduced axis has length 0.

    Examples:
        >>> lj.min([[1.0, 5.0], [3.0, 4.0]], axis=1).tolist()
        [1.0, 3.0]
    """
    return reduce_axes("min", x, _nonempty_axes(x, axis), keepdims)


def _position(find: Callable[..., Array], x: Array, axis: int | None, keepdims: bool) -> Array:
    axis = None if axis is None else as_axis(axis, x.ndim)
    _nonempty_axes(x, axis)
    return find(x, axis, keepdims=keepdims).astype(jnp.int32)


@with_array_fallback("argmax")
@op
def argmax(x: Reals, axis: int | None = None, keepdims: bool = False) -> Array:
    """Finds the position of the first maximum along an axis, or of the first NaN if there is one.

    Args:
        x: Floats or integers of any shape.
        axis: The axis to search along. None, the default, gives a position in the flattened `x`.
        keepdims: Whether to keep the reduced axis with length 1.

    Returns:
        Positions with the shape of `x`, without `axis` unless `keepdims` is true. They are int32,
        except that the method `x.argmax` gives int64 in JAX's x64 mode.

    Raises:
        ShapeError: If the axis has length 0.

    Examples:
        >>> lj.argmax([[1.0, 5.0], [4.0, 4.0]], axis=1).tolist()
        [1, 0]
    """
    return _position(jnp.argmax, x, axis, keepdims)


@with_array_fallback("argmin")
@op
def argmin(x: Reals, axis: int | None = None, keepdims: bool = False) -> Array:
    """Finds the position of the first minimum along an axis, or of the first NaN if there is one.

    Args:
        x: Floats or integers of any shape.
        axis: The axis to search along. None, the default, gives a position in the flattened `x`.
        keepdims: Whether to keep the reduced axis with length 1.

    Returns:
        Positions with the shape of `x`, without `axis` unless `keepdims` is true. They are int32,
        except that the method `x.argmin` gives int64 in JAX's x64 mode.

    Raises:
        ShapeError: If the axis has length 0.

    Examples:
        >>> lj.argmin([[5.0, 1.0], [4.0, 4.0]], axis=1).tolist()
        [1, 0]
    """
    return _position(jnp.argmin, x, axis, keepdims)


@with_array_fallback("any")
@op
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Tests whether any entry over the given axes is true or not zero.

    It also takes the other arguments of `jax.Array.any`, such as `where=`, and then calls that
    method.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        Booleans with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.any([[True, False], [False, False]], axis=1).tolist()
        [True, False]
    """
    return x.any(as_axes(axis, x.ndim), keepdims=keepdims)


@with_array_fallback("all")
@op
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Array:
    """Tests whether every entry over the given axes is true or not zero.

    It also takes the other arguments of `jax.Array.all`, such as `where=`, and then calls that
    method.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        Booleans with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.all([[True, False], [True, True]], axis=1).tolist()
        [False, True]
    """
    return x.all(as_axes(axis, x.ndim), keepdims=keepdims)


@op(widen=True)
def squared_frobenius(x: Inexact) -> Array:
    """Computes the squared Frobenius norm, `sum(abs(x) ** 2)` over every axis.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A real scalar.

    Examples:
        >>> lj.squared_frobenius([[1.0, 2.0], [3.0, 4.0]]).item()
        30.0
    """
    return squared_magnitude(x).sum()


@op(widen=True)
def squared_norm(x: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """Computes the squared Euclidean norm, `sum(abs(x) ** 2)`, over the given axes.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce, by default the last. None reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A real tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.squared_norm([3.0, 4.0]).item()
        25.0
    """
    return squared_magnitude(x).sum(as_axes(axis, x.ndim), keepdims=keepdims)


def euclidean_norm(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """The Euclidean norm, with a gradient of 0 at 0.

    `x` is scaled first, so that no square overflows or underflows.
    """
    least = float(jnp.finfo(x.dtype).tiny) ** 0.5
    largest = jnp.abs(lax.stop_gradient(x)).max(axes, keepdims=True, initial=0)
    scale = jnp.clip(largest, least, 4 / least)
    total = squared_magnitude(x / scale).sum(axes, keepdims=True)
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))) * scale
    return root if keepdims else root.squeeze(axes)


@op(widen=True)
def l2_norm(x: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """Computes the Euclidean norm, `sqrt(sum(abs(x) ** 2))`, over the given axes.

    The gradient at the zero vector is 0.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce, by default the last. None reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A real tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.l2_norm([3.0, 4.0]).item()
        5.0
    """
    return euclidean_norm(x, as_axes(axis, x.ndim), keepdims)
