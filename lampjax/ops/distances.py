"""Distances between vectors along the last axis, which is dropped. x and y broadcast."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.op import Floats, Inexact, op
from lampjax.core.shapes import Axes, as_axes, as_axis, check_features
from lampjax.kernels import scale_rows
from lampjax.kernels.reference.rowwise import Scaling, unit
from lampjax.ops.checks import check_range
from lampjax.ops.elementwise import magnitude, squared_magnitude
from lampjax.ops.reductions import length
from lampjax.ops.regression import huber


def _difference(x: Array, y: Array) -> Array:
    as_axis(-1, len(check_features(x, y)))
    return x - y


@op(widen=True)
def squared_distance(x: Inexact, y: Inexact) -> Array:
    """Σ(x - y)²: (..., n) gives (...).

    >>> lj.squared_distance([4.0, 5.0], [1.0, 1.0]).item()
    25.0
    """
    return squared_magnitude(_difference(x, y)).sum(-1)


@op(widen=True)
def l1_distance(x: Inexact, y: Inexact) -> Array:
    """Σ|x - y|: (..., n) gives (...). The gradient is 0 where the two are equal.

    >>> lj.l1_distance([4.0, 5.0], [1.0, 1.0]).item()
    7.0
    """
    return magnitude(_difference(x, y)).sum(-1)


@op(widen=True)
def huber_distance(x: Floats, y: Floats, c: float = 1.345) -> Array:
    """Σ of d²/2 where d = |x - y| is below c, else c * (d - c/2): (..., n) gives (...).

    >>> lj.huber_distance([0.5, 3.0], [0.0, 0.0], c=1.0).item()
    2.625
    """
    return huber(_difference(x, y), check_range("c", c, 0)).sum(-1)


@op(widen=True)
def euclidean_distance(x: Inexact, y: Inexact, axis: Axes = -1, keepdims: bool = False) -> Array:
    """√Σ(x - y)² over `axis`, which is dropped. Between equal points the gradient is 0.

    >>> lj.euclidean_distance([4.0, 5.0], [1.0, 1.0]).item()
    5.0
    """
    axes = as_axes(axis, len(check_features(x, y)))
    return length(x - y, axes, keepdims)


@op(widen=True)
def cosine_similarity(x: Floats, y: Floats, axis: int = -1) -> Array:
    """x · y over the product of their lengths, along `axis`. With a zero vector it is 0.

    >>> lj.cosine_similarity([3.0, 4.0], [[6.0, 8.0], [-4.0, 3.0]]).round(3).tolist()
    [1.0, 0.0]
    """
    shape = check_features(x, y)
    axes = (as_axis(axis, len(shape)),)
    x, y = (scale_rows(Scaling(unit, axes), jnp.broadcast_to(v, shape)) for v in (x, y))
    return (x * y).sum(axes)
