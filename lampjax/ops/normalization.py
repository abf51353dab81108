"""Normalisation. Variances are taken about the mean, so a large offset costs no accuracy."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax import kernels
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, op
from lampjax.core.shapes import Axes, as_axes, check_features
from lampjax.kernels.reference.normalization import GroupNormOptions, NormOptions, standardize
from lampjax.kernels.reference.rowwise import RowScaling, unit


@op
def layer_norm(
    x: Floats,
    gain: Floats | None = None,
    bias: Floats | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Array:
    """Applies layer normalisation, `(x - mean) / sqrt(variance + eps) * gain + bias`.

    The variance divides by the number of entries, and not by one less.

    Args:
        x: Features, usually of shape `(..., features)`.
        gain: Factors that broadcast with `x`, usually of shape `(features,)`. None means 1.
        bias: Offsets that broadcast with `x`, usually of shape `(features,)`. None means 0.
        axis: The axis or axes over which the mean and the variance are taken.
        eps: A small number that keeps the divisor above 0.

    Returns:
        The normalised values, with the broadcast shape, which is usually that of `x`.

    Examples:
        >>> lj.layer_norm([10000.0, 10001.0, 10002.0, 10003.0]).numpy().round(3)
        array([-1.342, -0.447,  0.447,  1.342], dtype=float32)
    """
    _check(x, eps, gain, bias)
    return kernels.normalize(NormOptions(as_axes(axis, x.ndim), eps, centres=True), x, gain, bias)


@op
def rms_norm(x: Floats, gain: Floats | None = None, *, axis: Axes = -1, eps: float = 1e-6) -> Array:
    """Applies root-mean-square normalisation, `x / sqrt(mean(x ** 2) + eps) * gain`.

    Args:
        x: Features, usually of shape `(..., features)`.
        gain: Factors that broadcast with `x`, usually of shape `(features,)`. None means 1.
        axis: The axis or axes over which the mean is taken.
        eps: A small number that keeps the divisor above 0.

    Returns:
        The normalised values, with the broadcast shape, which is usually that of `x`.

    Examples:
        >>> lj.rms_norm([1.0, 7.0]).numpy().round(3)
        array([0.2, 1.4], dtype=float32)
    """
    _check(x, eps, gain)
    return kernels.normalize(NormOptions(as_axes(axis, x.ndim), eps, centres=False), x, gain, None)


@op
def group_norm(
    x: Floats,
    groups: int,
    gain: Floats | None = None,
    bias: Floats | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """Applies group normalisation, which is [`lj.layer_norm`][lj.layer_norm] by groups of channels.

    Each example and group has its own mean and variance, taken over the group's channels and all
    positions.

    Args:
        x: A batch, of shape `(batch, ..., channels)`.
        groups: The number of equal blocks of consecutive channels.
        gain: A factor for each channel, of shape `(channels,)`. None means 1.
        bias: An offset for each channel, of shape `(channels,)`. None means 0.
        eps: A small number that is added to the variance.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ShapeError: If `groups` does not divide the number of channels.

    Examples:
        >>> lj.group_norm([[1.0, 3.0, 10.0, 30.0]], 2).numpy().round(3)
        array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    if x.ndim < 2:
        raise ShapeError("x must be (batch, ..., channels).")
    channels = x.shape[-1]
    if not isinstance(groups, int) or groups < 1 or channels % groups:
        raise ShapeError(f"{channels} channels do not divide into {groups!r} groups.")
    if any(a is not None and a.shape != (channels,) for a in (gain, bias)):
        raise ShapeError(f"gain and bias must be ({channels},), one entry for each channel.")
    _check(x, eps)
    return kernels.normalize_groups(GroupNormOptions(groups, eps), x, gain, bias)


@op(widen=True)
def normalize(x: Floats, axis: Axes = -1, eps: float = 1e-6) -> Array:
    """Standardises values, as `(x - mean) / sqrt(variance + eps)`, with the unbiased variance.

    Unlike in [`lj.layer_norm`][lj.layer_norm], the variance divides by one less than the number of
    entries. To scale vectors to length 1, use [`lj.l2_normalize`][lj.l2_normalize].

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        axis: The axis or axes over which the mean and the variance are taken.
        eps: A small number that keeps the divisor above 0.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ShapeError: If `axis` covers only one entry.

    Examples:
        >>> lj.normalize([1.0, 2.0, 3.0]).numpy().round(3)
        array([-1.,  0.,  1.], dtype=float32)
    """
    _check(x, eps)
    axes = as_axes(axis, x.ndim)
    if math.prod(x.shape[a] for a in axes) == 1:
        raise ShapeError(f"one value has no unbiased variance. Choose another axis than {axis}.")
    return standardize(x, eps, axes, 1)


@op
def l2_normalize(x: Floats, axis: Axes = -1) -> Array:
    """Scales vectors to length 1, as `x / l2_norm(x)`.

    A zero vector stays zero, and passes no gradient.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        axis: The axis or axes over which the length is taken.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.l2_normalize([[3.0, 4.0], [0.0, 0.0]]).numpy()
        array([[0.6, 0.8],
               [0. , 0. ]], dtype=float32)
    """
    return kernels.scale_rows(RowScaling(unit, as_axes(axis, x.ndim)), x)


@op(widen=True)
def weight_norm(w: Floats, gain: Floats, axis: Axes = None) -> Array:
    """Applies weight normalisation, `gain * w / l2_norm(w)`.

    Args:
        w: The weights, of any shape. Only their direction matters.
        gain: The norm of the result, a number or a tensor that broadcasts with `w`.
        axis: The axis or axes over which the norm is taken. None, the default, means all of `w`.

    Returns:
        A tensor with the broadcast shape of `w` and `gain`.

    Examples:
        >>> lj.weight_norm([3.0, 4.0], 10.0).numpy().round(3)
        array([6., 8.], dtype=float32)
    """
    check_features(w, gain)
    axes = as_axes(axis, w.ndim)
    # The result does not depend on w's scale, so divide by the maximum to keep squares finite.
    w = w / jnp.abs(lax.stop_gradient(w)).max(axes, keepdims=True, initial=0)
    return w * (gain * lax.rsqrt(jnp.square(w).sum(axes, keepdims=True)))


def _check(x: Array, eps: float, *factors: Array | None) -> None:
    if not isinstance(eps, Array) and not eps >= 0:
        raise ValueError(f"eps must not be negative, but got {eps}.")
    for factor in factors:
        if factor is not None:
            check_features(x, factor)
