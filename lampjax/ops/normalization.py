"""Normalisation. Variances are taken about the mean, so a large offset costs no accuracy."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax import kernels
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, op
from lampjax.core.shapes import Axes, as_axes, check_features
from lampjax.kernels.reference.normalization import GroupedNorm, Norm, standardize
from lampjax.kernels.reference.rowwise import Scaling, unit


@op
def layer_norm(
    x: Floats,
    gain: Floats | None = None,
    bias: Floats | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * gain + bias, with the moments taken over `axis`.

    The variance divides by N. `gain` and `bias` broadcast against x.

    >>> lj.layer_norm([10000.0, 10001.0, 10002.0, 10003.0]).numpy().round(3)
    array([-1.342, -0.447,  0.447,  1.342], dtype=float32)
    """
    _check(x, eps, gain, bias)
    return kernels.normalize(Norm(as_axes(axis, x.ndim), eps, centres=True), x, gain, bias)


@op
def rms_norm(x: Floats, gain: Floats | None = None, *, axis: Axes = -1, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x**2) + eps) * gain, with the mean taken over `axis`.

    >>> lj.rms_norm([1.0, 7.0]).numpy().round(3)
    array([0.2, 1.4], dtype=float32)
    """
    _check(x, eps, gain)
    return kernels.normalize(Norm(as_axes(axis, x.ndim), eps, centres=False), x, gain, None)


@op
def group_norm(
    x: Floats,
    groups: int,
    gain: Floats | None = None,
    bias: Floats | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """`layer_norm` of each example of x (batch, ..., channels), a block of channels at a time.

    The channels form `groups` equal blocks. `gain` and `bias` are (channels,).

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
    return kernels.normalize_groups(GroupedNorm(groups, eps), x, gain, bias)


@op(widen=True)
def normalize(x: Floats, axis: Axes = -1, eps: float = 1e-6) -> Array:
    """(x - mean) / sqrt(variance + eps) over `axis`, where the variance divides by N - 1.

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
    """x / l2_norm(x) over `axis`. The zero vector stays, and has no gradient.

    >>> lj.l2_normalize([[3.0, 4.0], [0.0, 0.0]]).numpy()
    array([[0.6, 0.8],
           [0. , 0. ]], dtype=float32)
    """
    return kernels.scale_rows(Scaling(unit, as_axes(axis, x.ndim)), x)


@op(widen=True)
def weight_norm(w: Floats, gain: Floats, axis: Axes = None) -> Array:
    """gain * w / l2_norm(w), with the norm taken over `axis`: all of w by default.

    >>> lj.weight_norm([3.0, 4.0], 10.0).numpy().round(3)
    array([6., 8.], dtype=float32)
    """
    check_features(w, gain)
    axes = as_axes(axis, w.ndim)
    # The result does not depend on w's scale, so take that out before squaring can overflow.
    w = w / jnp.abs(lax.stop_gradient(w)).max(axes, keepdims=True, initial=0)
    return w * (gain * lax.rsqrt(jnp.square(w).sum(axes, keepdims=True)))


def _check(x: Array, eps: float, *factors: Array | None) -> None:
    if not isinstance(eps, Array) and not eps >= 0:
        raise ValueError(f"eps must not be negative, but got {eps}.")
    for factor in factors:
        if factor is not None:
            check_features(x, factor)
