"""Batch norm's two halves: computing the statistics, and rescaling by them.

The features are the last axis, and the statistics are taken over all the other axes.
"""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.reference.normalization import first


def moments(_: None, x: Array, mask: Array | None = None) -> Array:
    """The mean and the variance, stacked. A mask has the rank of `x`, and is true for real rows."""
    x, axes = widened(x), range(x.ndim - 1)
    if mask is None:
        offset = first(x, axes)
    else:  # The first row may be padding, far from the rest.
        offset = jnp.where(mask, lax.stop_gradient(x), -jnp.inf).max(axes, keepdims=True)
    mean = offset + (x - offset).mean(axes, where=mask, keepdims=True)
    return jnp.stack([mean.ravel(), jnp.square(x - mean).mean(axes, where=mask)])


def rescale(
    eps: float, x: Array, mean: Array, var: Array, gain: Array | None, bias: Array | None
) -> Array:
    def over(vector: Array) -> Array:
        return jnp.expand_dims(vector, range(x.ndim - 1))

    centred, scale = widened(x) - over(mean), lax.rsqrt(widened(var) + eps)
    if gain is None or bias is None:
        return (centred * over(scale)).astype(x.dtype)
    y = centred * over(scale * gain) + over(bias)
    return y.astype(gain.dtype if gain.dtype.itemsize < 4 else jnp.result_type(x, gain))
