"""The ops behind `nn.BatchNorm`. Features are the last axis, and statistics are over the rest."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import poison
from lampjax.core.convert import widened
from lampjax.core.op import Floats, Mask, op
from lampjax.kernels.reference.normalization import first
from lampjax.ops.checks import require


@op
def batch_mean(x: Floats, mask: Mask | None) -> Array:
    """A mask has x's rank, and marks the rows that count."""
    if mask is None:
        offset = widened(first(x, range(x.ndim - 1))).ravel()
    else:  # The first row may be padding, far from the rest.
        offset = jnp.where(mask, widened(lax.stop_gradient(x)), -jnp.inf).max(range(x.ndim - 1))
    return offset + _mean(widened(x) - offset, mask)


@op
def batch_variance(x: Floats, mean: Floats, mask: Mask | None) -> Array:
    return _mean(jnp.square(widened(x) - mean), mask)


def _mean(x: Array, mask: Array | None) -> Array:
    return x.mean(range(x.ndim - 1), where=mask)


@op(checks=True, name="batch_norm")
def unbiased(variance: Floats, mask: Mask) -> Array:
    """The variance of the rows that a mask (..., 1) marks, over one less than their number."""
    count = mask.sum(dtype=variance.dtype)
    enough = require(
        count > 1, "batch_norm", "training needs more than one value that is not masked."
    )
    return poison(variance * count / (count - 1), enough)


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
