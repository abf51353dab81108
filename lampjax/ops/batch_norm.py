"""The ops behind `nn.BatchNorm`. Features are the last axis, and statistics are over the rest."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.op import Floats, op
from lampjax.kernels.reference.normalization import first


@op
def batch_mean(x: Floats) -> Array:
    axes = range(x.ndim - 1)
    offset = widened(first(x, axes))
    return offset.ravel() + (widened(x) - offset).mean(axes)


@op
def batch_variance(x: Floats, mean: Floats) -> Array:
    return jnp.square(widened(x) - mean).mean(range(x.ndim - 1))


@op
def running_average(old: Floats, new: Floats, momentum: float, scale: float) -> Array:
    return (1 - momentum) * widened(old) + momentum * scale * new


@op
def batch_norm(
    x: Floats, mean: Floats, var: Floats, weight: Floats | None, bias: Floats | None, eps: float
) -> Array:
    scale = lax.rsqrt(widened(var) + eps)
    if weight is None or bias is None:
        return ((widened(x) - mean) * scale).astype(x.dtype)
    y = (widened(x) - mean) * (scale * weight) + bias
    return y.astype(weight.dtype if weight.dtype.itemsize < 4 else jnp.result_type(x, weight))
