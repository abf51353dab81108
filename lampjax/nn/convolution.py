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
    """What the convolutions share: their sizes, and the check of their input."""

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

    def _sizes(self, name: str, value: Any, least: int = 1) -> tuple[int, ...]:
        return per_axis(
            f"{describe(self)}: {name}", np.asarray(value).tolist(), len(self._axes), least
        )

    def _declare(
        self,
        reads: int,
        fan: int,
        bias: bool,
        init: InitMethod | None,
        bias_init: InitMethod | None,
    ) -> None:
        bound = (fan * math.prod(self.kernel)) ** -0.5
        start = uniform(-bound, bound)
        self.weight = Parameter((*self.kernel, reads, self.out_channels), init=init or start)
        self.bias = Parameter((self.out_channels,), init=bias_init or start) if bias else None

    def _slide(
        self, convolve: Callable[..., Variable], params: Params, x: TensorLike, **options: Any
    ) -> Variable:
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


class _Correlation(_Convolution):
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

    def _correlate(self, op: Callable[..., Variable], params: Params, x: TensorLike) -> Variable:
        def convolve(x: Variable, *weights: Variable | None, **options: Any) -> Variable:
            if self.padding_mode == "zeros":
                return op(x, *weights, padding=self.padding, **options)
            reach = spans(self.kernel, self.dilation)
            pads = resolve_padding(self.padding, x.shape[1:-1], reach, self.stride)
            return op(with_border(x, pads, self.padding_mode), *weights, **options)

        return self._slide(convolve, params, x, groups=self.groups)


class Conv1d(_Correlation):
    """`lj.conv1d` on (..., time, in_channels). The weight is (kernel, in / groups, out).

    >>> layer = nn.Conv1d(3, 8, 5)
    >>> layer(layer.init(jax.random.key(0)), np.ones((2, 20, 3))).shape
    (2, 16, 8)
    """

    _axes = ("time",)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        return self._correlate(conv1d, params, x)


class Conv2d(_Correlation):
    """`lj.conv2d` on (..., height, width, in_channels). The weight is (KH, KW, in / groups, out).

    >>> layer = nn.Conv2d(3, 8, 3, stride=2, padding="same")
    >>> layer(layer.init(jax.random.key(0)), np.ones((2, 28, 28, 3))).shape
    (2, 14, 14, 8)
    """

    _axes = ("height", "width")

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        return self._correlate(conv2d, params, x)


class Conv3d(_Correlation):
    """`lj.conv3d` on (..., depth, height, width, in_channels).

    >>> layer = nn.Conv3d(3, 8, 3, padding=1, padding_mode="circular")
    >>> layer(layer.init(jax.random.key(0)), np.ones((2, 4, 6, 6, 3))).shape
    (2, 4, 6, 6, 8)
    """

    _axes = ("depth", "height", "width")

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        return self._correlate(conv3d, params, x)


class ConvTranspose2d(_Convolution):
    """`lj.conv2d_transpose` on (..., height, width, in_channels). The weight is (KH, KW, in, out).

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
        options = {"padding": self.padding, "output_padding": self.output_padding}
        return self._slide(conv2d_transpose, params, x, **options)
