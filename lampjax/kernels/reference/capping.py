"""A soft cap, which keeps attention's scores or an output layer's logits within a range."""

import jax.numpy as jnp
from jax import Array


def capped(x: Array, cap: float | None) -> Array:
    """cap * tanh(x / cap), or without a cap, x."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def through_cap(gradient: Array, result: Array, cap: float | None) -> Array:
    """The gradient of the input of `capped`, given its `result` and the result's `gradient`."""
    return gradient if cap is None else gradient * (1 - jnp.square(result / cap))
