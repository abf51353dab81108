"""Random float32 tensors. Equal keys give equal results.

A distribution's parameters are numbers, or tensors that broadcast to `shape`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.keys import check_key
from lampjax.core.op import Numbers, op
from lampjax.core.shapes import Shape, as_shape, broadcast_to
from lampjax.core.types import KeyArray
from lampjax.ops.checks import check_range

__all__ = ["bernoulli", "gumbel", "normal", "uniform"]


def _parameter(name: str, value: Numbers, shape: Shape, *bounds: float) -> Array:
    """Checks a distribution's parameter against `bounds`, and broadcasts it to `shape`."""
    return broadcast_to(jnp.asarray(check_range(name, value, *bounds), jnp.float32), shape, name)


@op(name="random.normal")
def normal(
    key: KeyArray, shape: int | Sequence[int], mean: Numbers = 0.0, stddev: Numbers = 1.0
) -> Array:
    """Draws independent samples from a normal distribution.

    Args:
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        shape: The lengths of the axes, or one length for a vector.
        mean: The mean, a number or a tensor that broadcasts to `shape`.
        stddev: The standard deviation, in the same form. It is at least 0.

    Returns:
        A float32 tensor of that shape.

    Examples:
        >>> lj.random.normal(jax.random.key(0), (2, 3)).shape
        (2, 3)
    """
    draw = jax.random.normal(check_key(key), as_shape(shape), jnp.float32)
    return _parameter("mean", mean, draw.shape) + _parameter("stddev", stddev, draw.shape, 0) * draw


@op(name="random.uniform")
def uniform(
    key: KeyArray, shape: int | Sequence[int], low: Numbers = 0.0, high: Numbers = 1.0
) -> Array:
    """Draws independent samples from a uniform distribution.

    Args:
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        shape: The lengths of the axes, or one length for a vector.
        low: The lower bound, which is included. It is a number or a tensor that broadcasts to
            `shape`.
        high: The upper bound, which is excluded, in the same form. It is at least `low`.

    Returns:
        A float32 tensor of that shape.

    Examples:
        >>> (lj.random.uniform(jax.random.key(0), (100,), 2, 3) < 3).all().item()
        True
    """
    draw = jax.random.uniform(check_key(key), as_shape(shape), jnp.float32)
    width = _parameter("high - low", high - low, draw.shape, 0)
    low, high = _parameter("low", low, draw.shape), _parameter("high", high, draw.shape)
    sample = low + width * draw
    return jnp.where(sample >= high, low, sample)  # Rounding can reach the excluded `high`.


@op(name="random.bernoulli")
def bernoulli(
    key: KeyArray, shape: int | Sequence[int], p: Numbers = 0.5, scale: Numbers = 1.0
) -> Array:
    """Draws independent samples that are `scale` with probability `p`, and 0 otherwise.

    Args:
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        shape: The lengths of the axes, or one length for a vector.
        p: The probability, from 0 to 1. It is a number or a tensor that broadcasts to `shape`.
        scale: The value of a success, a number or a tensor that broadcasts to `shape`.

    Returns:
        A float32 tensor of that shape.

    Examples:
        >>> lj.random.bernoulli(jax.random.key(0), (2,), p=1.0, scale=3.0).tolist()
        [3.0, 3.0]
    """
    draw = jax.random.uniform(check_key(key), as_shape(shape), jnp.float32)
    p = _parameter("p", p, draw.shape, 0, 1)
    return poison(jnp.where(draw < p, _parameter("scale", scale, draw.shape), 0), ~jnp.isnan(p))


@op(name="random.gumbel")
def gumbel(
    key: KeyArray, shape: int | Sequence[int], mu: Numbers = 0.0, beta: Numbers = 1.0
) -> Array:
    """Draws independent samples from a Gumbel distribution.

    Each is `mu - beta * log(-log(u))` for a uniform `u`, and is always finite.

    Args:
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        shape: The lengths of the axes, or one length for a vector.
        mu: The location, a number or a tensor that broadcasts to `shape`.
        beta: The scale, in the same form. It is at least 0.

    Returns:
        A float32 tensor of that shape.

    Examples:
        >>> lj.random.gumbel(jax.random.key(0), (2, 3)).shape
        (2, 3)
    """
    draw = jax.random.gumbel(check_key(key), as_shape(shape), jnp.float32)
    return _parameter("mu", mu, draw.shape) + _parameter("beta", beta, draw.shape, 0) * draw
