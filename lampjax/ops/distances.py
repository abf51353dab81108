"""Distances between vectors along the last axis, which is dropped. x and y broadcast."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.op import Floats, Inexact, op
from lampjax.core.shapes import Axes, as_axes, as_axis, check_features
from lampjax.kernels import cosines, scale_rows
from lampjax.kernels.reference.rowwise import RowScaling, unit
from lampjax.ops.checks import check_range
from lampjax.ops.elementwise import magnitude, squared_magnitude
from lampjax.ops.reductions import euclidean_norm
from lampjax.ops.regression import huber


def _difference(x: Array, y: Array) -> Array:
    as_axis(-1, len(check_features(x, y)))
    return x - y


@op(widen=True)
def squared_distance(x: Inexact, y: Inexact) -> Array:
    """Computes the squared Euclidean distance, `sum(abs(x - y) ** 2)`, over the last axis.

    Args:
        x: Real or complex vectors, of shape `(..., n)`.
        y: Vectors that broadcast with `x`.

    Returns:
        Real distances, of shape `(...)`.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.squared_distance([4.0, 5.0], [1.0, 1.0]).item()
        25.0
    """
    return squared_magnitude(_difference(x, y)).sum(-1)


@op(widen=True)
def l1_distance(x: Inexact, y: Inexact) -> Array:
    """Computes the Manhattan distance, `sum(abs(x - y))`, over the last axis.

    The gradient is 0 for entries where `x` and `y` are equal.

    Args:
        x: Real or complex vectors, of shape `(..., n)`.
        y: Vectors that broadcast with `x`.

    Returns:
        Real distances, of shape `(...)`.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.l1_distance([4.0, 5.0], [1.0, 1.0]).item()
        7.0
    """
    return magnitude(_difference(x, y)).sum(-1)


@op(widen=True)
def huber_distance(x: Floats, y: Floats, c: float = 1.345) -> Array:
    """Sums the Huber loss of `x - y` over the last axis.

    With `d = abs(x - y)`, an entry costs `d**2 / 2` if `d < c`, and `c * (d - c / 2)` otherwise.

    Args:
        x: Vectors, of shape `(..., n)`.
        y: Vectors that broadcast with `x`.
        c: The difference at which the cost turns from quadratic to linear. It is at least 0.

    Returns:
        Distances, of shape `(...)`.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.huber_distance([0.5, 3.0], [0.0, 0.0], c=1.0).item()
        2.625
    """
    return huber(_difference(x, y), check_range("c", c, 0)).sum(-1)


@op(widen=True)
def euclidean_distance(x: Inexact, y: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """Computes the Euclidean distance, `sqrt(sum(abs(x - y) ** 2))`.

    The gradient between equal points is 0.

    Args:
        x: Real or complex vectors, of shape `(..., n)`.
        y: Vectors that broadcast with `x`.
        axis: The axis or axes to reduce, by default the last. None reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        Real distances in the broadcast shape, without the reduced axes unless `keepdims` is true.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.euclidean_distance([4.0, 5.0], [1.0, 1.0]).item()
        5.0
    """
    axes = as_axes(axis, len(check_features(x, y)))
    return euclidean_norm(x - y, axes, keepdims)


@op(widen="later")
def cosine_similarity(x: Floats, y: Floats, axis: int = -1) -> Array:
    """Computes the dot product of `x` and `y` divided by the product of their lengths.

    Args:
        x: Vectors, of shape `(..., n)`.
        y: Vectors that broadcast with `x`.
        axis: The axis along which the vectors lie.

    Returns:
        Values from -1 to 1 in the broadcast shape, without `axis`. A zero vector gives 0.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.cosine_similarity([3.0, 4.0], [[6.0, 8.0], [-4.0, 3.0]]).round(3).tolist()
        [1.0, 0.0]
    """
    shape = check_features(x, y)
    axis = as_axis(axis, len(shape))
    if x.shape == y.shape:
        return cosines(axis, x, y)

    def unit_vectors(v: Array) -> Array:
        """Normalises each vector once, however many others it meets."""
        v = jnp.moveaxis(widened(v).reshape((1,) * (len(shape) - v.ndim) + v.shape), axis, -1)
        v = jnp.broadcast_to(v, (*v.shape[:-1], shape[axis]))
        return scale_rows(RowScaling(unit, (v.ndim - 1,)), v)

    return jnp.einsum("...i,...i->...", unit_vectors(x), unit_vectors(y), precision="highest")
