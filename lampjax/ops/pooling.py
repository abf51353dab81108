"""Pooling over images, channels last."""

import math

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import at_run_time, widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Inexact, op
from lampjax.kernels import window_max, window_sum
from lampjax.kernels.reference.pooling import Windows
from lampjax.ops.windows import Padding, Sizes, per_axis, resolve_padding


@op
def max_pool2d(
    x: Floats, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Array:
    """The largest value in each window of x (N, H, W, C).

    `stride` defaults to `window`, and `padding` is as in `conv2d` but never wins. A window's first
    maximum, in row-major order, takes all of its gradient.

    >>> lj.max_pool2d(np.arange(16.0).reshape(1, 4, 4, 1), 2).numpy()[0, :, :, 0]
    array([[ 5.,  7.],
           [13., 15.]], dtype=float32)
    """
    return window_max(_windows(x, window, stride, padding), x)


@op
def avg_pool2d(
    x: Inexact,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of x (N, H, W, C).

    `stride` defaults to `window`, and `padding` adds zeros as in `conv2d`. They count towards the
    mean unless `count_include_pad` is false.

    >>> lj.avg_pool2d(np.arange(16.0).reshape(1, 4, 4, 1), 2).numpy()[0, :, :, 0]
    array([[ 2.5,  4.5],
           [10.5, 12.5]], dtype=float32)
    """
    windows = _windows(x, window, stride, padding)
    if count_include_pad:
        return window_sum(windows._replace(divisor=math.prod(windows.size)), x)
    sums = window_sum(windows, widened(x))
    cells = at_run_time(jnp.ones((1, *x.shape[1:3], 1), sums.dtype))
    return (sums / window_sum(windows, cells)).astype(x.dtype)


def _windows(x: Array, window: Sizes, stride: Sizes | None, padding: Padding) -> Windows:
    if x.ndim != 4:
        raise ShapeError("x must be (N, H, W, C).")
    size = per_axis("window", window, 2)
    strides = size if stride is None else per_axis("stride", stride, 2)
    pads = resolve_padding(padding, x.shape[1:3], size, strides)
    if any(max(pad) >= k for pad, k in zip(pads, size, strict=True)):
        raise ValueError(
            f"padding {padding} leaves windows of {size} with no real cell. "
            "Keep it smaller than the window."
        )
    return Windows(size, strides, pads)
