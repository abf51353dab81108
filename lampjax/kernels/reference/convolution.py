"""Convolution, as JAX has it."""

from typing import NamedTuple

from jax import Array, lax

from lampjax.kernels.reference.taps import Pads

LAYOUT = ("NHWC", "HWIO", "NHWC")


class Sliding(NamedTuple):
    """How a kernel moves over an image, as (height, width)."""

    stride: tuple[int, ...]
    #: Cells added at each edge of the input or, if transposed, taken from those of the output.
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1


def span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def convolve(sliding: Sliding, x: Array, w: Array) -> Array:
    """x (N, H, W, C) convolved with w (KH, KW, C / groups, O)."""
    stride, pads, dilation, groups = sliding
    return lax.conv_general_dilated(x, w, stride, pads, None, dilation, LAYOUT, groups)


def convolve_transposed(sliding: Sliding, x: Array, w: Array) -> Array:
    """x (N, H, W, C) spread through w (KH, KW, C, O), in one group."""
    stride, trims, dilation, _ = sliding
    spans = map(span, w.shape, dilation)
    pads = [(k - 1 - a, k - 1 - b) for k, (a, b) in zip(spans, trims, strict=True)]
    return lax.conv_general_dilated(x, w[::-1, ::-1], (1, 1), pads, stride, dilation, LAYOUT)
