"""Convolution by `lax.conv_general_dilated`."""

from typing import NamedTuple

from jax import Array, lax

from lampjax.kernels.reference.products import add_bias
from lampjax.kernels.reference.taps import Pads

LAYOUT = ("NHWC", "HWIO", "NHWC")


class ConvOptions(NamedTuple):
    """How a convolution's window moves along each axis of a sequence, an image or a volume."""

    stride: tuple[int, ...]
    #: The padding at each edge of the input or, if transposed, what is cropped from the output.
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1


def span(kernel: int, dilation: int) -> int:
    """How many input positions a dilated window covers, from its first to its last."""
    return (kernel - 1) * dilation + 1


def convolve(sliding: ConvOptions, x: Array, w: Array, bias: Array | None) -> Array:
    """x (N, H, W, C) convolved with w (KH, KW, C / groups, O).

    A sequence has no axis H, and a volume has an axis D before it.
    """
    stride, pads, dilation, groups = sliding
    if x.ndim == 3:
        as_row = ConvOptions((1, *stride), ((0, 0), *pads), (1, *dilation), groups)
        return convolve(as_row, x[:, None], w[None], bias)[:, 0]
    layout = LAYOUT if x.ndim == 4 else ("NDHWC", "DHWIO", "NDHWC")
    y = lax.conv_general_dilated(x, w, stride, pads, None, dilation, layout, groups)
    return add_bias(y, bias)


def convolve_transposed(sliding: ConvOptions, x: Array, w: Array, bias: Array | None) -> Array:
    """The transposed convolution of x (N, H, W, C) with w (KH, KW, C, O), in one group."""
    stride, trims, dilation, _ = sliding
    spans = map(span, w.shape, dilation)
    pads = [(k - 1 - a, k - 1 - b) for k, (a, b) in zip(spans, trims, strict=True)]
    y = lax.conv_general_dilated(x, w[::-1, ::-1], (1, 1), pads, stride, dilation, LAYOUT)
    return add_bias(y, bias)
