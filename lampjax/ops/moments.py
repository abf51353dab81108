"""Means and spreads. N is the number of elements that `axis` covers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax import kernels
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Tensors, op
from lampjax.core.shapes import Axes, as_axes, check_features
from lampjax.ops.checks import check_count, check_range
from lampjax.ops.elementwise import squared_magnitude
from lampjax.ops.lifting import or_as_array_does
from lampjax.ops.reductions import length


@or_as_array_does("mean")
@op
def mean(x: Inexact, axis: Axes = None, keepdims: bool = False) -> Array:
    """Σx / N over `axis`, which is dropped, or left with length 1 by `keepdims`.

    >>> lj.mean([[1.0, 2.0], [3.0, 4.0]], axis=0).tolist()
    [2.0, 3.0]
    """
    axes = as_axes(axis, x.ndim)
    result = kernels.mean(axes, x)
    return jnp.expand_dims(result, axes) if keepdims else result


@op(widen=True)
def average(xs: Tensors) -> Array:
    """The elementwise mean of a list of tensors, which broadcast.

    >>> lj.average([[1.0, 2.0], 4.0]).tolist()
    [2.5, 3.0]
    """
    shape = check_features(*xs)
    return jnp.stack([jnp.broadcast_to(x, shape) for x in xs]).mean(0)


def _deviations(x: Array, axes: tuple[int, ...], ddof: int) -> tuple[Array, Array]:
    """x - mean, and N - ddof."""
    count = math.prod(x.shape[i] for i in axes)
    check_range("ddof", ddof, 0)
    if isinstance(count, int) and count <= ddof:
        raise ShapeError(f"a spread with ddof={ddof} needs more than {count} values.")
    # After this shift, equal values deviate by exactly 0, however their mean would round.
    x = x - lax.stop_gradient(x).real.max(axes, keepdims=True)
    return x - x.mean(axes, keepdims=True), jnp.asarray(count, x.real.dtype) - ddof


def _variance(x: Array, axis: Axes, keepdims: bool, ddof: int) -> Array:
    axes = as_axes(axis, x.ndim)
    deviations, count = _deviations(x, axes, ddof)
    return squared_magnitude(deviations).sum(axes, keepdims=keepdims) / count


@or_as_array_does("var")
@op(widen=True)
def var(x: Inexact, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """Σ(x - mean)² / (N - ddof) over `axis`, which is dropped.

    >>> lj.var([1.0, 5.0]).item()
    4.0
    """
    return _variance(x, axis, keepdims, ddof)


@op(widen=True)
def variance(x: Inexact, axis: Axes = None, keepdims: bool = False) -> Array:
    """The unbiased variance, Σ(x - mean)² / (N - 1), over `axis`, which is dropped.

    >>> lj.variance([1.0, 5.0]).item()
    8.0
    """
    return _variance(x, axis, keepdims, 1)


@or_as_array_does("std")
@op(widen=True)
def std(x: Inexact, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """√var over `axis`, which is dropped. Where it is 0, so is its gradient.

    >>> round(lj.std([1.0, 5.0]).item(), 4)
    2.0
    """
    axes = as_axes(axis, x.ndim)
    deviations, count = _deviations(x, axes, ddof)
    return length(deviations, axes, keepdims) / jnp.sqrt(count)


@op(widen=True)
def moment(
    x: Inexact, order: int, axis: Axes = None, keepdims: bool = False, *, n: int | None = None
) -> Array:
    """Σx^order / n over `axis`, which is dropped. It is not centred, and n defaults to N.

    >>> lj.moment([1.0, 3.0], 2).item()
    5.0
    """
    axes = as_axes(axis, x.ndim)
    powers = x ** check_count("order", order, 1)
    if n is None or (isinstance(n, int) and n == 0):
        return powers.mean(axes, keepdims=keepdims)
    return powers.sum(axes, keepdims=keepdims) / check_range("n", n, 0)
