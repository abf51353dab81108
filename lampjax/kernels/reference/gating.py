"""The gate of a SwiGLU."""

from jax import Array, lax

from lampjax.core.convert import widened


def gated(_: None, gate: Array, up: Array) -> Array:
    """gate * sigmoid(gate) * up, for arrays of one shape and dtype."""
    wide = widened(gate)
    return (wide * lax.logistic(wide) * widened(up)).astype(up.dtype)
