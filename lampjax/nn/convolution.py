"""Convolution layers, channels last."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable, in_dtype_of, optional, positive, with_one_batch_axis
from lampjax.ops.convolution import BORDERS, conv1d, conv2d, conv2d_transpose, conv3d, with_border
from lampjax.ops.windows import Padding, Sizes, per_axis, resolve_padding, spans
from lampjax.params import Module, Parameter, Params
from lampjax.params.init import InitMethod, uniform
from lampjax.params.module import describe
from lampjax.variable import Variable


class _Convolution(Module):
    """The base of all convolution layers, which checks their sizes and their input."""

    _axes: ClassVar[tuple[str, ...]]
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Sizes, stride: Sizes, dilation: Sizes
    ) -> None:
        self.in_channels = positive(self, "in_channels", in_channels)
        self.out_channels = positive(self, "out_channels", out_channels)
        self.kernel = self._sizes("kernel", kernel)
        self.stride = self._sizes("stride", stride)
        self.dilation = self._sizes("dilation", dilation)

    def _sizes(self, name: str, value: Sizes, least: int = 1) -> tuple[int, ...]:
        return per_axis(
            f"{describe(self)}: {name}", np.asarray(value).tolist(), len(self._axes), least
        )

    def _declare(
        self,
        weight_channels: int,
        fan: int,
        bias: bool,
        init: InitMethod | None,
        bias_init: InitMethod | None,
    ) -> None:
        """Declares the weight and the bias, whose starting scale depends on `fan` channels."""
        bound = (fan * math.prod(self.kernel)) ** -0.5
        start = uniform(-bound, bound)
        self.weight = Parameter(
            (*self.kernel, weight_channels, self.out_channels), init=init or start
        )
        self.bias = Parameter((self.out_channels,), init=bias_init or start) if bias else None

    def _convolve(
        self, convolve: Callable[..., Variable], params: Params, x: TensorLike, **options: Any
    ) -> Variable:
        """Checks `x`, and calls the op `convolve` on it with its batch axes flattened into one."""
        x, rank = as_variable(x), len(self._axes) + 1
        if x.ndim < rank or x.shape[-1] != self.in_channels:
            channels_first = x.ndim >= rank and x.shape[-rank] == self.in_channels
            repair = f" Move the channels last: np.moveaxis(x, {-rank}, -1)."
            raise ShapeError(
                f"{describe(self)} takes shape (..., {', '.join(self._axes)}, {self.in_channels}) "
                f"but got shape {x.shape}.{repair if channels_first else ''}"
            )
        weight, bias = params[self.weight], optional(params, self.bias)
        options.update(stride=self.stride, dilation=self.dilation)
        return with_one_batch_axis(
            lambda x: convolve(x, weight, bias, **options), in_dtype_of(weight, x), rank
        )


class _ForwardConvolution(_Convolution):
    """The base of Conv1d, Conv2d and Conv3d, which adds groups and the padding modes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Sizes,
        stride: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        padding_mode: str = "zeros",
        init: InitMethod | None = None,
        bias_init: InitMethod | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride, dilation)
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ValueError(
                f'{describe(self)}: padding is "valid", "same" or a number but is {padding!r}.'
            )
        self.padding = padding if isinstance(padding, str) else self._sizes("padding", padding, 0)
        self.groups = positive(self, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{describe(self)}: {groups} groups must divide both {in_channels} input and "
                f"{out_channels} output channels."
            )
        if padding_mode not in BORDERS:
            raise ValueError(
                f"{describe(self)}: padding_mode is one of {', '.join(BORDERS)}, but is "
                f"{padding_mode!r}."
            )
        self.padding_mode = padding_mode
        self._declare(in_channels // groups, in_channels // groups, bias, init, bias_init)

    def _pad_and_convolve(
        self, op: Callable[..., Variable], params: Params, x: TensorLike
    ) -> Variable:
        def convolve(x: Variable, *weights: Variable | None, **options: Any) -> Variable:
            if self.padding_mode == "zeros":
                return op(x, *weights, padding=self.padding, **options)
            reach = spans(self.kernel, self.dilation)
            pads = resolve_padding(self.padding, x.shape[1:-1], reach, self.stride)
            return op(with_border(x, pads, self.padding_mode), *weights, **options)

        return self._convolve(convolve, params, x, groups=self.groups)


class Conv1d(_ForwardConvolution):
    """A convolution over sequences of shape `(..., time, in_channels)`.

    It applies [`lj.conv1d`][lj.conv1d] with a learned weight and bias.

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel: The size of the window. Like the other sizes, it is one int for all spatial axes, or
            a sequence with an int for each.
        stride: The distance between neighbouring windows.
        padding: `"valid"` for none, `"same"` for `ceil(n / stride)` outputs along an axis of length
            `n`, or the number of cells to add on both sides.
        dilation: The distance between the cells that one window reads.
        groups: The number of blocks into which the channels are divided. Each block of output
            channels reads only the matching block of input channels.
        bias: Whether to add a learned bias.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        init: The init method of `weight`. The default is uniform between `-b` and `b`, where
            `b = 1 / sqrt(in_channels / groups * prod(kernel))`, as in PyTorch.
        bias_init: The init method of `bias`, with the same default.

    Raises:
        ValueError: If `groups` does not divide both numbers of channels, or if `padding` or
            `padding_mode` is unknown.

    Attributes:
        weight: A Parameter of shape `(kernel, in_channels / groups, out_channels)`. A weight `w`
            from PyTorch becomes `w.transpose(2, 1, 0)`.
        bias: A Parameter of shape `(out_channels,)`, or None.

    Examples:
        >>> layer = nn.Conv1d(3, 8, 5)
        >>> layer(layer.init(jax.random.key(0)), np.ones((2, 20, 3))).shape
        (2, 16, 8)
    """

    _axes = ("time",)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Convolves the sequences.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, in_channels)`.

        Returns:
            Sequences of shape `(..., new_time, out_channels)`.

        Raises:
            ShapeError: If the channels are not the last axis, or if the window does not fit in the
                padded input.
        """
        return self._pad_and_convolve(conv1d, params, x)


class Conv2d(_ForwardConvolution):
    """A convolution over images of shape `(..., height, width, in_channels)`.

    It applies [`lj.conv2d`][lj.conv2d] with a learned weight and bias.

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel: The size of the window. Like the other sizes, it is one int for all spatial axes, or
            a sequence with an int for each.
        stride: The distance between neighbouring windows.
        padding: `"valid"` for none, `"same"` for `ceil(n / stride)` outputs along an axis of length
            `n`, or the number of cells to add on both sides.
        dilation: The distance between the cells that one window reads.
        groups: The number of blocks into which the channels are divided. Each block of output
            channels reads only the matching block of input channels.
        bias: Whether to add a learned bias.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        init: The init method of `weight`. The default is uniform between `-b` and `b`, where
            `b = 1 / sqrt(in_channels / groups * prod(kernel))`, as in PyTorch.
        bias_init: The init method of `bias`, with the same default.

    Raises:
        ValueError: If `groups` does not divide both numbers of channels, or if `padding` or
            `padding_mode` is unknown.

    Attributes:
        weight: A Parameter of shape
            `(kernel_height, kernel_width, in_channels / groups, out_channels)`. A weight `w` from
            PyTorch becomes `w.transpose(2, 3, 1, 0)`.
        bias: A Parameter of shape `(out_channels,)`, or None.

    Examples:
        >>> layer = nn.Conv2d(3, 8, 3, stride=2, padding="same")
        >>> layer(layer.init(jax.random.key(0)), np.ones((2, 28, 28, 3))).shape
        (2, 14, 14, 8)
    """

    _axes = ("height", "width")

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Convolves the images.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Images of shape `(..., height, width, in_channels)`.

        Returns:
            Images of shape `(..., new_height, new_width, out_channels)`.

        Raises:
            ShapeError: If the channels are not the last axis, or if the window does not fit in the
                padded input.
        """
        return self._pad_and_convolve(conv2d, params, x)


class Conv3d(_ForwardConvolution):
    """A convolution over volumes of shape `(..., depth, height, width, in_channels)`.

    It applies [`lj.conv3d`][lj.conv3d] with a learned weight and bias.

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel: The size of the window. Like the other sizes, it is one int for all spatial axes, or
            a sequence with an int for each.
        stride: The distance between neighbouring windows.
        padding: `"valid"` for none, `"same"` for `ceil(n / stride)` outputs along an axis of length
            `n`, or the number of cells to add on both sides.
        dilation: The distance between the cells that one window reads.
        groups: The number of blocks into which the channels are divided. Each block of output
            channels reads only the matching block of input channels.
        bias: Whether to add a learned bias.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        init: The init method of `weight`. The default is uniform between `-b` and `b`, where
            `b = 1 / sqrt(in_channels / groups * prod(kernel))`, as in PyTorch.
        bias_init: The init method of `bias`, with the same default.

    Raises:
        ValueError: If `groups` does not divide both numbers of channels, or if `padding` or
            `padding_mode` is unknown.

    Attributes:
        weight: A Parameter of shape
            `(kernel_depth, kernel_height, kernel_width, in_channels / groups, out_channels)`. A
            weight `w` from PyTorch becomes `w.transpose(2, 3, 4, 1, 0)`.
        bias: A Parameter of shape `(out_channels,)`, or None.

    Examples:
        >>> layer = nn.Conv3d(3, 8, 3, padding=1, padding_mode="circular")
        >>> layer(layer.init(jax.random.key(0)), np.ones((2, 4, 6, 6, 3))).shape
        (2, 4, 6, 6, 8)
    """

    _axes = ("depth", "height", "width")

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Convolves the volumes.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Volumes of shape `(..., depth, height, width, in_channels)`.

        Returns:
            Volumes of shape `(..., new_depth, new_height, new_width, out_channels)`.

        Raises:
            ShapeError: If the channels are not the last axis, or if the window does not fit in the
                padded input.
        """
        return self._pad_and_convolve(conv3d, params, x)


class ConvTranspose2d(_Convolution):
    """A transposed convolution, which enlarges images of shape `(..., height, width, in_channels)`.

    It applies [`lj.conv2d_transpose`][lj.conv2d_transpose] with a learned weight and bias. An axis
    of length `n` gets the length
    `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`.

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel: The size of the window. Like the other sizes, it is one int for all spatial axes, or
            a sequence with an int for each.
        stride: How far apart neighbouring input cells land in the output.
        padding: The number of cells to trim from both sides of the output.
        output_padding: The number of cells to add at the bottom and the right of the output.
        dilation: The distance between the cells that one window writes.
        bias: Whether to add a learned bias.
        init: The init method of `weight`. The default is uniform between `-b` and `b`, where
            `b = 1 / sqrt(out_channels * prod(kernel))`, as in PyTorch.
        bias_init: The init method of `bias`, with the same default.

    Attributes:
        weight: A Parameter of shape `(kernel_height, kernel_width, in_channels, out_channels)`. A
            weight `w` from PyTorch becomes `w.transpose(2, 3, 0, 1)`.
        bias: A Parameter of shape `(out_channels,)`, or None.

    Examples:
        >>> layer = nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1)
        >>> layer(layer.init(jax.random.key(0)), np.ones((2, 7, 7, 8))).shape
        (2, 14, 14, 3)
    """

    _axes = ("height", "width")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        *,
        init: InitMethod | None = None,
        bias_init: InitMethod | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride, dilation)
        self.padding = self._sizes("padding", padding, 0)
        self.output_padding = self._sizes("output_padding", output_padding, 0)
        self._declare(in_channels, out_channels, bias, init, bias_init)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Applies the transposed convolution to the images.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Images of shape `(..., height, width, in_channels)`.

        Returns:
            Images of shape `(..., new_height, new_width, out_channels)`.

        Raises:
            ShapeError: If `x` has too few axes, or if the channels are not its last axis.
        """
        options = {"padding": self.padding, "output_padding": self.output_padding}
        return self._convolve(conv2d_transpose, params, x, **options)
