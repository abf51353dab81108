"""Dropout and noise. Equal keys give equal results, and `train=False` returns x."""

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.keys import check_key
from lampjax.core.op import Floats, Inexact, Numbers, op
from lampjax.core.shapes import Axes, Shape, as_axes, as_axis, broadcast_to
from lampjax.core.types import KeyArray
from lampjax.kernels.reference.dropout import drop, key_words, threshold_of
from lampjax.ops.checks import check_range


def _dropped(x: Array, rate: float, key: KeyArray | None, train: bool, mask_shape: Shape) -> Array:
    """Applies dropout with a mask of shape `mask_shape`, which broadcasts to `x`."""
    rate = check_range("rate", rate, 0, 1)
    if not train or (not isinstance(rate, jax.Array) and rate == 0):
        return x
    scale = jnp.asarray(1 / (1 - rate + (rate == 1)), x.dtype)
    return drop(mask_shape, x, key_words(check_key(key)), threshold_of(rate), scale)


@op(widen=True)
def dropout(x: Inexact, rate: float, *, key: KeyArray | None, train: bool = True) -> Array:
    """Sets each entry to 0 with probability `rate`, and divides the others by `1 - rate`.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        rate: The probability of dropping, from 0 to 1. It may be traced.
        key: A random key. Equal keys give equal results. It may be None if `train` is false.
        train: If false, `x` is returned unchanged.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> sorted(set(lj.dropout(lj.ones(100), 0.5, key=jax.random.key(0)).tolist()))
        [0.0, 2.0]
    """
    return _dropped(x, rate, key, train, x.shape)


@op(widen=True)
def dropout_dim(
    x: Inexact, axis: Axes, rate: float, *, key: KeyArray | None, train: bool = True
) -> Array:
    """Applies [`lj.dropout`][lj.dropout] with one mask that is shared along the given axes.

    Entries that differ only in their position along `axis` are dropped or kept together.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        axis: The axis or axes along which the mask is shared. The draws are independent over the
            other axes.
        rate: The probability of dropping, from 0 to 1. It may be traced.
        key: A random key. Equal keys give equal results. It may be None if `train` is false.
        train: If false, `x` is returned unchanged.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> y = lj.dropout_dim(lj.ones((2, 8)), 0, 0.5, key=jax.random.key(0))
        >>> y[0].tolist() == y[1].tolist()
        True
    """
    shared = as_axes(axis, x.ndim)
    mask_shape = tuple(1 if i in shared else n for i, n in enumerate(x.shape))
    return _dropped(x, rate, key, train, mask_shape)


@op(widen=True)
def dropout_batch(x: Inexact, rate: float, *, key: KeyArray | None, train: bool = True) -> Array:
    """Applies [`lj.dropout`][lj.dropout] to whole examples, with one draw for each.

    Args:
        x: A batch, of shape `(batch, ...)`.
        rate: The probability of dropping, from 0 to 1. It may be traced.
        key: A random key. Equal keys give equal results. It may be None if `train` is false.
        train: If false, `x` is returned unchanged.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> y = lj.dropout_batch(lj.ones((8, 2)), 0.5, key=jax.random.key(0))
        >>> y[:, 0].tolist() == y[:, 1].tolist()
        True
    """
    return _dropped(x, rate, key, train, (x.shape[as_axis(0, x.ndim)],) + (1,) * (x.ndim - 1))


@op(widen=True)
def block_dropout(x: Inexact, rate: float, *, key: KeyArray | None, train: bool = True) -> Array:
    """Applies [`lj.dropout`][lj.dropout] to the whole tensor, with a single draw.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.
        rate: The probability of dropping, from 0 to 1. It may be traced.
        key: A random key. Equal keys give equal results. It may be None if `train` is false.
        train: If false, `x` is returned unchanged.

    Returns:
        Zeros with probability `rate`, and otherwise `x / (1 - rate)`.

    Examples:
        >>> lj.block_dropout([1.0, 2.0], 0.5, key=jax.random.key(0)).tolist() in ([0, 0], [2, 4])
        True
    """
    return _dropped(x, rate, key, train, ())


@op(widen=True)
def noise(x: Floats, stddev: Numbers, *, key: KeyArray | None, train: bool = True) -> Array:
    """Adds independent Gaussian noise with a mean of 0 to each entry.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        stddev: The standard deviation of the noise, a number or a tensor that broadcasts to `x`. It
            is at least 0.
        key: A random key. Equal keys give equal results. It may be None if `train` is false.
        train: If false, `x` is returned unchanged.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.noise([1.0, 2.0], 0.1, key=jax.random.key(0)).round().tolist()
        [1.0, 2.0]
    """
    stddev = broadcast_to(jnp.asarray(check_range("stddev", stddev, 0), x.dtype), x.shape, "stddev")
    if not train:
        return x
    return x + stddev * jax.random.normal(check_key(key), x.shape, jnp.float32)
