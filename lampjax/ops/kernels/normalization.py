"""Standardisation, with a derivative that needs only the result and the scale."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def standardize(x: Array, eps: float, axes: tuple[int, ...], ddof: int) -> Array:
    """(x - mean) / sqrt(variance + eps) over `axes`, where the variance divides by N - ddof."""
    return _forward(x, eps, axes, ddof)[0]


def _forward(x: Array, eps: float, axes: tuple[int, ...], ddof: int) -> tuple[Array, Array, int]:
    centred = x - x.mean(axes, keepdims=True)
    count = math.prod(x.shape[a] for a in axes) - ddof
    scale = lax.rsqrt((centred * centred).sum(axes, keepdims=True) / count + eps)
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
