"""The ops behind `nn.BatchNorm`. Features are the last axis, and statistics are over the rest."""

from jax import Array

from lampjax import kernels
from lampjax.core.bounds import poison
from lampjax.core.convert import widened
from lampjax.core.op import Floats, Mask, op
from lampjax.ops.checks import require


@op
def batch_moments(x: Floats, mask: Mask | None) -> Array:
    """The mean and the variance of each feature, stacked.

    `mask` has the rank of `x`, and is true for the rows to include.
    """
    return kernels.moments(None, x) if mask is None else kernels.moments.reference(None, x, mask)


@op(checks=True, name="batch_norm")
def unbiased_variance(variance: Floats, mask: Mask) -> Array:
    """Applies Bessel's correction to the variance of the rows that `mask` (..., 1) marks."""
    count = mask.sum(dtype=variance.dtype)
    enough = require(
        count > 1, "batch_norm", "training needs more than one value that is not masked."
    )
    return poison(variance * count / (count - 1), enough)


@op
def running_average(old: Floats, new: Floats, momentum: float, scale: float) -> Array:
    """Moves `old` towards `scale * new` by the fraction `momentum`."""
    return (1 - momentum) * widened(old) + momentum * scale * new


@op
def batch_norm(
    x: Floats, mean: Floats, var: Floats, weight: Floats | None, bias: Floats | None, eps: float
) -> Array:
    return kernels.rescale(eps, x, mean, var, weight, bias)
