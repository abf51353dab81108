"""Elementwise functions, computed in float32 or better."""

from collections.abc import Callable

from jax import Array

from lampjax.core.convert import widened


def activate(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of arrays of one shape and dtype, rounded to that dtype."""
    return function(*map(widened, arrays)).astype(arrays[0].dtype)
