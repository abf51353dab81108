"""Convolutions over sequences and images, channels last."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Tensor, op
from lampjax.kernels import convolve, convolve_transposed
from lampjax.kernels.reference.convolution import ConvOptions
from lampjax.kernels.reference.products import promoted
from lampjax.kernels.reference.taps import Pads
from lampjax.ops.windows import Padding, Sizes, per_axis, resolve_padding, spans

#: NumPy's name for each of PyTorch's padding modes.
BORDERS = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@op
def conv1d(
    x: Inexact,
    w: Inexact,
    bias: Inexact | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Convolves sequences with a kernel, without flipping it.

    Args:
        x: Sequences, of shape `(batch, time, channels)`.
        w: The kernel, of shape `(kernel_length, channels / groups, out_channels)`.
        bias: A number to add to each output channel, of shape `(out_channels,)`, or None.
        stride: The step between windows.
        padding: `"valid"` for none, a number of zeros to add at both ends, or `"same"` for
            `ceil(time / stride)` outputs. With `"same"`, an odd zero goes at the end.
        dilation: The step between the positions that one window reads.
        groups: The number of blocks that the channels are split into. Each block of output channels
            reads only the matching block of input channels.

    Returns:
        A tensor of shape `(batch, out_time, out_channels)`.

    Raises:
        ShapeError: If the channels of `x` and `w` do not match, or the kernel does not fit in the
            padded input.

    Examples:
        >>> lj.conv1d([[[1.0], [2.0], [4.0]]], [[[-1.0]], [[1.0]]]).numpy().ravel()
        array([1., 2.], dtype=float32)
    """
    _check(x, w, bias, groups, "(N, T, C)", "(K, C / groups, O)")
    strides, pads, dilations = _geometry(x, w, stride, padding, dilation)
    x, w = promoted(x, w)
    return convolve(ConvOptions(strides, pads, dilations, groups), x, w, bias)


@op
def conv2d(
    x: Inexact,
    w: Inexact,
    bias: Inexact | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Convolves images with a kernel, without flipping it.

    `stride`, `dilation` and a numeric `padding` are each one int or a pair `(height, width)`.

    Args:
        x: Images, of shape `(batch, height, width, channels)`.
        w: The kernel, of shape `(kernel_height, kernel_width, channels / groups, out_channels)`.
        bias: A number to add to each output channel, of shape `(out_channels,)`, or None.
        stride: The step between windows.
        padding: `"valid"` for none, a number of zeros to add on both sides, or `"same"` for
            `ceil(n / stride)` outputs from `n` inputs. With `"same"`, an odd zero goes at the end.
        dilation: The step between the pixels that one window reads.
        groups: The number of blocks that the channels are split into. Each block of output channels
            reads only the matching block of input channels.

    Returns:
        A tensor of shape `(batch, out_height, out_width, out_channels)`. An axis of length `n`
        after padding gives `(n - dilation * (kernel - 1) - 1) // stride + 1` outputs.

    Raises:
        ShapeError: If the channels of `x` and `w` do not match, or the kernel does not fit in the
            padded input.

    Examples:
        >>> lj.conv2d(lj.Variable(np.ones((8, 28, 28, 3))), np.ones((3, 3, 3, 16)), stride=2).shape
        (8, 13, 13, 16)
    """
    _check(x, w, bias, groups, "(N, H, W, C)", "(KH, KW, C / groups, O)")
    strides, pads, dilations = _geometry(x, w, stride, padding, dilation)
    x, w = promoted(x, w)
    return convolve(ConvOptions(strides, pads, dilations, groups), x, w, bias)


@op
def conv3d(
    x: Inexact,
    w: Inexact,
    bias: Inexact | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Convolves volumes with a kernel, without flipping it.

    `stride`, `dilation` and a numeric `padding` are each one int or `(depth, height, width)`.

    Args:
        x: Volumes, of shape `(batch, depth, height, width, channels)`.
        w: The kernel, of shape
            `(kernel_depth, kernel_height, kernel_width, channels / groups, out_channels)`.
        bias: A number to add to each output channel, of shape `(out_channels,)`, or None.
        stride: The step between windows.
        padding: `"valid"` for none, a number of zeros to add on both sides, or `"same"` for
            `ceil(n / stride)` outputs from `n` inputs. With `"same"`, an odd zero goes at the end.
        dilation: The step between the positions that one window reads.
        groups: The number of blocks that the channels are split into. Each block of output channels
            reads only the matching block of input channels.

    Returns:
        A tensor of shape `(batch, out_depth, out_height, out_width, out_channels)`.

    Raises:
        ShapeError: If the channels of `x` and `w` do not match, or the kernel does not fit in the
            padded input.

    Examples:
        >>> lj.conv3d(np.ones((2, 4, 6, 6, 3)), np.ones((3, 3, 3, 3, 5))).shape
        (2, 2, 4, 4, 5)
    """
    _check(x, w, bias, groups, "(N, D, H, W, C)", "(KD, KH, KW, C / groups, O)")
    strides, pads, dilations = _geometry(x, w, stride, padding, dilation)
    x, w = promoted(x, w)
    return convolve(ConvOptions(strides, pads, dilations, groups), x, w, bias)


@op(name="pad")
def with_border(x: Tensor, pads: Sequence[Sequence[int]], mode: str) -> Array:
    """Pads the spatial axes of `x` (N, *spatial, C) in a `mode` that is a key of `BORDERS`."""
    if mode == "reflect" and any(max(pad) >= n for pad, n in zip(pads, x.shape[1:], strict=False)):
        raise ShapeError(f"a reflection of {pads} cells needs an input longer than the padding.")
    return jnp.pad(x, [(0, 0), *pads, (0, 0)], BORDERS[mode])


@op
def conv2d_transpose(
    x: Inexact,
    w: Inexact,
    bias: Inexact | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Array:
    """Computes a transposed convolution, which spreads each pixel over the output.

    `x[n, i, j, c] * w[a, b, c, o]` is added to output row `i * stride + a * dilation - padding`,
    and likewise for columns. Each option is one int or a pair `(height, width)`.

    Args:
        x: Images, of shape `(batch, height, width, channels)`.
        w: The kernel, of shape `(kernel_height, kernel_width, channels, out_channels)`.
        bias: A number to add to each output channel, of shape `(out_channels,)`, or None.
        stride: The distance in the output between neighbouring input pixels.
        padding: The number of rows or columns to trim from both sides of the output.
        output_padding: The number of rows or columns to add back at the end.
        dilation: The distance in the output between neighbouring entries of the kernel.

    Returns:
        A tensor of shape `(batch, out_height, out_width, out_channels)`. An axis of length `n`
        gives `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`
        outputs.

    Raises:
        ShapeError: If the channels of `x` and `w` do not match, or `padding` trims away the whole
            output.

    Examples:
        >>> x, w = np.ones((8, 7, 7, 3)), np.ones((4, 4, 3, 5))
        >>> lj.conv2d_transpose(x, w, stride=2, padding=1).shape
        (8, 14, 14, 5)
    """
    _check(x, w, bias, 1, "(N, H, W, C)", "(KH, KW, C, O)")
    strides, dilations = per_axis("stride", stride, 2), per_axis("dilation", dilation, 2)
    trims = per_axis("padding", padding, 2, least=0)
    extras = per_axis("output_padding", output_padding, 2, least=0)
    edges = tuple((trim, trim - extra) for trim, extra in zip(trims, extras, strict=True))
    for axis, span in enumerate(spans(w.shape[:2], dilations)):
        if (x.shape[1 + axis] - 1) * strides[axis] + span <= sum(edges[axis]):
            raise ShapeError(f"padding {padding} trims away the whole output. Use less.")
    x, w = promoted(x, w)
    return convolve_transposed(ConvOptions(strides, edges, dilations), x, w, bias)


def _geometry(
    x: Array, w: Array, stride: Sizes, padding: Padding, dilation: Sizes
) -> tuple[tuple[int, ...], Pads, tuple[int, ...]]:
    """The strides, pads and dilations, with one entry for each spatial axis."""
    axes = x.ndim - 2
    strides, dilations = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    pads = resolve_padding(padding, x.shape[1:-1], spans(w.shape[:axes], dilations), strides)
    return strides, pads, dilations


def _check(x: Array, w: Array, bias: Array | None, groups: int, x_form: str, w_form: str) -> None:
    rank = x_form.count(",") + 1
    if x.ndim != rank or w.ndim != rank or 0 in w.shape:
        raise ShapeError(f"x must be {x_form} and w a non-empty {w_form}.")
    per_axis("groups", groups, 1)
    if x.shape[-1] != w.shape[-2] * groups:
        raise ShapeError(
            f"w, as {w_form}, reads {w.shape[-2] * groups} channels but x has {x.shape[-1]}. "
            f"Channels go last: x is {x_form}."
        )
    if w.shape[-1] % groups:
        raise ShapeError(f"{w.shape[-1]} output channels do not divide into {groups} groups.")
    if bias is not None and bias.shape != w.shape[-1:]:
        raise ShapeError(f"bias must be ({w.shape[-1]},), one entry for each output channel.")
