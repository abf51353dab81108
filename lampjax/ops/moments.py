"""Means, variances and other moments."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Tensors, op
from lampjax.core.shapes import Axes, as_axes, check_features
from lampjax.ops.checks import check_count, check_range
from lampjax.ops.elementwise import squared_magnitude
from lampjax.ops.lifting import with_array_fallback
from lampjax.ops.reductions import euclidean_norm, reduce_axes


@with_array_fallback("mean")
@op
def mean(x: Inexact, axis: Axes = None, keepdims: bool = False) -> Array:
    """Computes the mean over the given axes.

    It also takes the other arguments of `jax.Array.mean`, such as `where=`, and then calls that
    method.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.mean([[1.0, 2.0], [3.0, 4.0]], axis=0).tolist()
        [2.0, 3.0]
    """
    return reduce_axes("mean", x, as_axes(axis, x.ndim), keepdims)


@op(widen=True)
def average(xs: Tensors) -> Array:
    """Computes the elementwise mean of a list of tensors.

    Args:
        xs: A non-empty list of tensors or numbers that broadcast together.

    Returns:
        A tensor with the broadcast shape.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and another a
            vector.

    Examples:
        >>> lj.average([[1.0, 2.0], 4.0]).tolist()
        [2.5, 3.0]
    """
    shape = check_features(*xs)
    return jnp.stack([jnp.broadcast_to(x, shape) for x in xs]).mean(0)


def _deviations(x: Array, axes: tuple[int, ...], ddof: int) -> tuple[Array, Array]:
    """Returns `x - mean`, and the variance's divisor `N - ddof` for `N` reduced entries."""
    count = math.prod(x.shape[i] for i in axes)
    check_range("ddof", ddof, 0)
    if isinstance(count, int) and count <= ddof:
        raise ShapeError(f"a variance with ddof={ddof} needs more than {count} values.")
    # Subtracting the maximum first gives equal values a variance of exactly 0, despite rounding.
    x = x - lax.stop_gradient(x).real.max(axes, keepdims=True)
    return x - x.mean(axes, keepdims=True), jnp.asarray(count, x.real.dtype) - ddof


def _variance(x: Array, axis: Axes, keepdims: bool, ddof: int) -> Array:
    axes = as_axes(axis, x.ndim)
    deviations, count = _deviations(x, axes, ddof)
    return squared_magnitude(deviations).sum(axes, keepdims=keepdims) / count


@with_array_fallback("var")
@op(widen=True)
def var(x: Inexact, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """Computes the variance, `sum(abs(x - mean) ** 2) / (N - ddof)`, over the given axes.

    `N` is the number of entries that are reduced. It also takes the other arguments of
    `jax.Array.var`, such as `where=`, and then calls that method.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.
        ddof: The number to subtract from `N`. 0 gives the population variance, and 1 the unbiased
            estimate.

    Returns:
        A real tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If `N` is not above `ddof`.

    Examples:
        >>> lj.var([1.0, 5.0]).item()
        4.0
    """
    return _variance(x, axis, keepdims, ddof)


@op(widen=True)
def variance(x: Inexact, axis: Axes = None, keepdims: bool = False) -> Array:
    """Computes the unbiased variance, which is [`lj.var`][lj.var] with `ddof=1`.

    It is `sum(abs(x - mean) ** 2) / (N - 1)`, where `N` is the number of entries that are reduced.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A real tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If fewer than two entries are reduced.

    Examples:
        >>> lj.variance([1.0, 5.0]).item()
        8.0
    """
    return _variance(x, axis, keepdims, 1)


@with_array_fallback("std")
@op(widen=True)
def std(x: Inexact, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """Computes the standard deviation, the square root of [`lj.var`][lj.var], over the given axes.

    Where the result is 0, so is its gradient. It also takes the other arguments of `jax.Array.std`,
    such as `where=`, and then calls that method.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.
        ddof: The variance divides by `N - ddof`, where `N` is the number of entries that are
            reduced.

    Returns:
        A real tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If `N` is not above `ddof`.

    Examples:
        >>> round(lj.std([1.0, 5.0]).item(), 4)
        2.0
    """
    axes = as_axes(axis, x.ndim)
    deviations, count = _deviations(x, axes, ddof)
    return euclidean_norm(deviations, axes, keepdims) / jnp.sqrt(count)


@op(widen=True)
def moment(
    x: Inexact, order: int, axis: Axes = None, keepdims: bool = False, *, n: int | None = None
) -> Array:
    """Computes a raw moment, `sum(x ** order) / n`, over the given axes.

    The mean is not subtracted first.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        order: The power, an int of at least 1.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.
        n: The number to divide by. None or 0 means the number of entries that are reduced.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.moment([1.0, 3.0], 2).item()
        5.0
    """
    axes = as_axes(axis, x.ndim)
    powers = x ** check_count("order", order, 1)
    if n is None or (isinstance(n, int) and n == 0):
        return powers.mean(axes, keepdims=keepdims)
    return powers.sum(axes, keepdims=keepdims) / check_range("n", n, 0)
