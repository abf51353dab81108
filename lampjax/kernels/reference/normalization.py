"""Standardisation, with a derivative that needs only the result and the scale."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened


class NormOptions(NamedTuple):
    axes: tuple[int, ...]
    eps: float
    #: Whether the mean is subtracted: true for layer norm, and false for RMS norm.
    centres: bool


class GroupNormOptions(NamedTuple):
    groups: int
    eps: float


def normalize(norm: NormOptions, x: Array, gain: Array | None, bias: Array | None) -> Array:
    """Layer norm or RMS norm, computed in float32 or better, and rounded once."""
    dtype, (x, gain, bias) = result_dtype(x, gain, bias), jax.tree.map(widened, (x, gain, bias))
    if norm.centres:
        y = standardize(x, norm.eps, norm.axes, 0)
    else:
        y = x * inverse_root(jnp.square(x).mean(norm.axes, keepdims=True) + norm.eps)
    return scale_and_shift(y, gain, bias).astype(dtype)


def normalize_groups(
    norm: GroupNormOptions,
    x: Array,
    gain: Array | None,
    bias: Array | None,
    form: Callable[..., Array] = normalize,
) -> Array:
    """Group norm of x (batch, ..., channels). `form` is `normalize` or an implementation of it."""
    blocks = x.reshape(
        x.shape[0], math.prod(x.shape[1:-1]), norm.groups, x.shape[-1] // norm.groups
    )
    gain, bias = (None if a is None else a.reshape(blocks.shape[2:]) for a in (gain, bias))
    return form(NormOptions((1, 3), norm.eps, centres=True), blocks, gain, bias).reshape(x.shape)


def result_dtype(*arrays: Array | None) -> jnp.dtype:
    return jnp.result_type(*jax.tree.leaves(arrays))


def first(x: Array, axes: Sequence[int]) -> Array:
    """The first element along `axes`, with no gradient.

    Subtracting it before taking a mean keeps a large common offset from causing rounding error.
    """
    place = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    return lax.stop_gradient(x)[place]


def inverse_root(mean_square: Array) -> Array:
    """1 / sqrt(mean_square). Where the squares overflowed it is NaN, as 0 would look plausible."""
    return lax.rsqrt(jnp.where(jnp.isinf(mean_square), jnp.nan, mean_square))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def standardize(x: Array, eps: float, axes: tuple[int, ...], ddof: int) -> Array:
    """(x - mean) / sqrt(variance + eps) over `axes`, where the variance divides by N - ddof."""
    return _forward(x, eps, axes, ddof)[0]


def _forward(x: Array, eps: float, axes: tuple[int, ...], ddof: int) -> tuple[Array, Array, int]:
    shifted = x - first(x, axes)
    centred = shifted - shifted.mean(axes, keepdims=True)
    count = math.prod(x.shape[a] for a in axes) - ddof
    scale = inverse_root((centred * centred).sum(axes, keepdims=True) / count + eps)
    return centred * scale, scale, count


@functools.partial(standardize.defjvp, symbolic_zeros=True)
def _jvp(
    axes: tuple[int, ...], ddof: int, primals: tuple[Array, float], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    y, scale, count = _forward(*primals, axes, ddof)
    dx, deps = tangents
    if isinstance(dx, jax.custom_derivatives.SymbolicZero):
        dx = jnp.zeros_like(y)
    dx = dx * scale
    dy = dx - dx.mean(axes, keepdims=True) - y * ((y * dx).sum(axes, keepdims=True) / count)
    if not isinstance(deps, jax.custom_derivatives.SymbolicZero):
        dy -= y * (0.5 * scale**2 * deps)
    return y, dy


def scale_and_shift(x: Array, gain: Array | None, bias: Array | None) -> Array:
    x = x if gain is None else x * gain
    return x if bias is None else x + bias
