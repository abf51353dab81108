"""Softmax, log-softmax, L2 normalisation and cosines along some axes, in float32 or better."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened


class RowScaling(NamedTuple):
    #: `probabilities`, `log_probabilities` or `unit`.
    function: Callable[[Array, tuple[int, ...]], Array]
    axes: tuple[int, ...]


def scale_rows(scaling: RowScaling, x: Array) -> Array:
    return scaling.function(widened(x), scaling.axes).astype(x.dtype)


def cosines(axis: int, x: Array, y: Array) -> Array:
    """The cosines between the vectors of two arrays of one shape, not rounded to their dtype."""
    return (unit(widened(x), (axis,)) * unit(widened(y), (axis,))).sum(axis)


def peak(x: Array, axes: tuple[int, ...]) -> Array:
    """What to subtract from x so that eˣ cannot overflow. It passes no gradient."""
    top = lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)
    return jnp.where(jnp.isinf(top), 0, top)


def divisor(total: Array) -> Array:
    """`total` with 1 in place of 0, so that a row whose scores are all -inf gives no NaN."""
    return jnp.where(total == 0, 1, total)


def probabilities(x: Array, axes: tuple[int, ...]) -> Array:
    weights = jnp.exp(x - peak(x, axes))
    return weights / divisor(weights.sum(axes, keepdims=True))


def log_probabilities(x: Array, axes: tuple[int, ...]) -> Array:
    shifted = x - peak(x, axes)
    return shifted - jnp.log(divisor(jnp.exp(shifted).sum(axes, keepdims=True)))


def unit(x: Array, axes: tuple[int, ...]) -> Array:
    # The result does not depend on x's scale, so divide by the largest magnitude first. That keeps
    # the squares from overflowing.
    largest = jnp.abs(lax.stop_gradient(x)).max(axes, keepdims=True, initial=0)
    is_zero = largest == 0
    x = x * jnp.where(is_zero, 0, 1 / jnp.clip(largest + is_zero, max=2.0**120))
    return x * lax.rsqrt(jnp.square(x).sum(axes, keepdims=True) + is_zero)
