"""Layer, RMS and group norms that store nothing wider than their half-precision input."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.cuda.helpers import for_gpu, in_half_precision, rounded
from lampjax.kernels.reference.normalization import (
    NormOptions,
    first,
    inverse_root,
    normalize_groups,
    result_dtype,
    scale_and_shift,
)

#: The standardized input, in half precision, and 1 / the standard deviation of each row.
_Saved = tuple[Array, Array]


def _forward(
    norm: NormOptions, x: Array, gain: Array | None, bias: Array | None
) -> tuple[Array, _Saved]:
    wide = widened(x) - widened(first(x, norm.axes)) if norm.centres else widened(x)
    spread = jnp.square(wide).mean(norm.axes, keepdims=True)
    if norm.centres:
        # Both moments come from one pass. Since the row's first value was subtracted, the
        # cancellation error is far below half precision's own rounding.
        mean = wide.mean(norm.axes, keepdims=True)
        wide, spread = wide - mean, jnp.maximum(spread - jnp.square(mean), 0)
    scale = inverse_root(spread + norm.eps)
    y = scale_and_shift(wide * scale, gain, bias).astype(result_dtype(x, gain, bias))
    # Save the standardized input rather than x, so that XLA can add a residual to x in place.
    return rounded(y), ((wide * scale).astype(x.dtype), scale)


def _backward(
    norm: NormOptions, arrays: tuple[Array, Array | None, Array | None], saved: _Saved, g: Array
) -> tuple[Array, Array | None, Array | None]:
    x, gain, bias = arrays
    (y, scale), g = jax.tree.map(widened, lax.optimization_barrier((saved, g)))
    of_y, of_gain, of_bias = jax.vjp(scale_and_shift, y, gain, bias)[1](g)
    of_x = of_y - y * (of_y * y).mean(norm.axes, keepdims=True)
    if norm.centres:
        of_x -= of_y.mean(norm.axes, keepdims=True)
    return rounded((of_x * scale).astype(x.dtype)), of_gain, of_bias


def _supports(norm: NormOptions, x: Array, gain: Array | None, bias: Array | None) -> bool:
    shapes = [a.shape for a in (gain, bias) if a is not None]
    return in_half_precision(norm, x) and jnp.broadcast_shapes(x.shape, *shapes) == x.shape


HALF_NORM = for_gpu("narrow norm", forward=_forward, backward=_backward, supports=_supports)
HALF_GROUP_NORM = for_gpu(
    "narrow group norm",
    forward=functools.partial(normalize_groups, form=HALF_NORM),
    supports=in_half_precision,
)
