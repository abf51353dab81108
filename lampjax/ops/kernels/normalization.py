"""Normalisation."""

import math

import jax.numpy as jnp
from jax import Array, lax


def standardize(x: Array, axes: tuple[int, ...], eps: float, ddof: int = 0) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    count = math.prod(x.shape[a] for a in axes) - ddof
    return centred * lax.rsqrt(jnp.square(centred).sum(axes, keepdims=True) / count + eps)


def scale_and_shift(x: Array, gain: Array | None, bias: Array | None) -> Array:
    x = x if gain is None else x * gain
    return x if bias is None else x + bias
