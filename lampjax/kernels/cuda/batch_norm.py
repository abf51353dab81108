"""Batch norm that reads its input twice in each direction, and saves nothing but that input.

XLA fuses a following ReLU or residual addition into those passes over memory.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.types import PyTree
from lampjax.kernels.common.batch_norm import moments_backward, over, rescale_backward
from lampjax.kernels.cuda.helpers import for_gpu, in_half_precision, rounded
from lampjax.kernels.reference.batch_norm import rescale


def _moments(_: None, x: Array) -> tuple[Array, Array]:
    """The mean and the variance, from one pass over `x`.

    Subtracting the first row keeps the cancellation error far below half precision's own rounding.
    """
    axes, first = range(x.ndim - 1), widened(lax.stop_gradient(x[(0,) * (x.ndim - 1)]))
    shifted = widened(x) - over(x, first)
    shift = shifted.mean(axes)
    variance = jnp.maximum(jnp.square(shifted).mean(axes) - jnp.square(shift), 0)
    return jnp.stack([first + shift, variance]), first + shift


def _rescale(eps: float, *arrays: PyTree) -> tuple[Array, None]:
    return rounded(rescale(eps, *arrays)), None


def _sums(x: Array, mean: Array, g: Array) -> tuple[Array, Array]:
    axes = range(x.ndim - 1)
    return widened(g).sum(axes), (widened(g) * (widened(x) - over(x, mean))).sum(axes)


ONE_PASS_MOMENTS = for_gpu(
    "moments in one pass", forward=_moments, backward=moments_backward, supports=in_half_precision
)
HALF_RESCALING = for_gpu(
    "narrow rescaling",
    forward=_rescale,
    backward=functools.partial(rescale_backward, _sums),
    supports=in_half_precision,
)
