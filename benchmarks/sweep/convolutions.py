"""Convolutions of every kind in one to three dimensions, transposed ones, and resizing."""

import functools
import math

import numpy as np
import torch

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, choose, normal
from lampjax import nn

#: The multiplications in a batch. A value that is read or written counts as `VALUE` of them.
WORK, VALUE = (20_000_000, 600_000_000), 40
#: The channels and the side of an image, at each stage of a ResNet and of a MobileNet.
RESNET = (64, 56), (128, 28), (256, 14), (512, 7), (16, 32), (32, 16), (64, 8), (128, 16), (256, 8)
MOBILENET = (32, 112), (96, 56), (144, 56), (72, 28), (192, 28), (120, 28), (576, 14), (960, 7)


def _convolution(rng, cells, inputs, outputs, kernel, stride=1, dilation=1, groups=1, padding=None):
    """Unless `padding` is given, it is half the kernel."""
    kernels, strides = (np.broadcast_to(x, len(cells)) for x in (kernel, stride))
    padding = tuple((dilation * (kernels // 2)).tolist()) if padding is None else padding
    results = math.prod(cells) / strides.prod() * outputs
    work = results * (kernels.prod() * inputs / groups + VALUE) + math.prod(cells) * inputs * VALUE
    x = normal(rng, batch_for(rng, work, *WORK), *cells, inputs)
    name, bias = f"Conv{len(cells)}d", choose(rng, False, True)
    options = inputs, outputs, kernel, stride, padding, dilation, groups, bias
    unusual = {"stride": stride, "dilation": dilation, "groups": groups}
    words = [f"{inputs}, {outputs}, {kernel}", *(f"{k}={v}" for k, v in unusual.items() if v != 1)]
    label = f"{name}({', '.join(words)}{'' if bias else ', bias=False'}) on {x.shape}"
    layers = getattr(nn, name)(*options), getattr(torch.nn, name)(*options)
    return Case(label, *layers, (x,), channels_second=True)


def residual(rng):
    channels, side = choose(rng, *RESNET)
    return _convolution(rng, (side, side), channels, channels, 3)


def u_net(rng):
    channels, side = choose(rng, (8, 128), (16, 128), (32, 64), (48, 48), (64, 64), (128, 32))
    inputs = choose(rng, channels // 2, channels, 2 * channels, 3 * channels)
    return _convolution(rng, (side, side), inputs, channels, 3)


def strided(rng):
    channels, side = choose(rng, *RESNET)
    kernel, padding = choose(rng, (3, 1), (3, 1), (4, 1), (2, 0), (1, 0))
    return _convolution(rng, (side, side), channels, 2 * channels, kernel, 2, padding=padding)


def dilated(rng):
    channels, side = choose(rng, (32, 64), (64, 65), (128, 33), (256, 28))
    dilation = choose(rng, 2, 4, 6, 12, 18)
    return _convolution(rng, (side, side), channels, channels, 3, dilation=dilation)


def large_kernel(rng):
    inputs, outputs, side = choose(rng, (6, 16, 14), (32, 64, 14), (48, 64, 35), (128, 128, 17))
    return _convolution(rng, (side, side), inputs, outputs, choose(rng, 5, 5, 7, (1, 7), (7, 1)))


def pointwise(rng):
    channels, side = choose(rng, *RESNET, *MOBILENET)
    sizes = channels, channels // 6 if channels % 6 == 0 else 4 * channels
    return _convolution(rng, (side, side), *choose(rng, sizes, sizes[::-1]), 1)


def first_layer(rng):
    side, outputs = choose(rng, 28, 32, 64, 128, 224), choose(rng, 6, 16, 24, 32, 64)
    kernel, stride = choose(rng, (3, 1), (3, 2), (5, 1), (7, 2), (4, 2))
    return _convolution(rng, (side, side), choose(rng, 1, 3, 3), outputs, kernel, stride)


def last_layer(rng):
    side, inputs = choose(rng, 32, 64, 128), choose(rng, 16, 32, 64, 128)
    outputs = choose(rng, 1, 2, 3, 4, 21)
    return _convolution(rng, (side, side), inputs, outputs, choose(rng, 1, 3, 3, 7))


def patches(rng):
    side, patch, width = choose(rng, (32, 4, 192), (224, 4, 96), (224, 16, 384), (224, 14, 768))
    cells, kernel = choose(rng, *[((side, side), patch)] * 2, ((4, side, side), (2, patch, patch)))
    return _convolution(rng, cells, 3, width, kernel, kernel, padding=0)


def depthwise(rng):
    channels, side = choose(rng, *MOBILENET)
    kernel, stride, dilation = choose(rng, (3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (3, 1, 2))
    outputs = channels * choose(rng, 1, 1, 1, 1, 2)
    return _convolution(rng, (side, side), channels, outputs, kernel, stride, dilation, channels)


def large_depthwise(rng):
    channels, side = choose(rng, (96, 56), (192, 28), (384, 14), (768, 7), (128, 32), (256, 16))
    kernel = choose(rng, 7, 7, 7, 9, 13)
    return _convolution(rng, (side, side), channels, channels, kernel, groups=channels)


def grouped(rng):
    channels, side = choose(rng, (128, 56), (128, 28), (256, 28), (512, 14), (1024, 7), (192, 16))
    groups = choose(rng, 32, 32, channels // 8, channels // 16, 2, 4)
    kernel, stride = choose(rng, (3, 1), (3, 1), (3, 2), (1, 1))
    return _convolution(rng, (side, side), channels, channels, kernel, stride, groups=groups)


def sequence(rng):
    inputs, outputs, time = choose(
        rng, (80, 384, 1000), (256, 256, 200), (32, 32, 4000), (64, 128, 500), (300, 100, 50)
    )
    kernel, stride, dilation = choose(rng, (3, 1, 1), (3, 2, 1), (5, 1, 1), (3, 1, 16), (7, 1, 3))
    return _convolution(rng, (time,), inputs, outputs, kernel, stride, dilation)


def waveform(rng):
    outputs, kernel, stride = choose(rng, (512, 10, 5), (32, 7, 1), (128, 80, 4), (48, 8, 4))
    time = choose(rng, 4000, 16000, 48000)
    return _convolution(rng, (time,), choose(rng, 1, 1, 2), outputs, kernel, stride)


def conformer(rng):
    channels, time = choose(rng, 144, 256, 512, 768), choose(rng, 50, 128, 250, 500, 1000)
    kernel, groups = choose(rng, *((k, channels) for k in (31, 31, 15, 9, 4)), (65, 16))
    return _convolution(rng, (time,), channels, channels, kernel, groups=groups)


def volume(rng):
    inputs, outputs, side = choose(rng, (1, 16, 32), (4, 32, 24), (16, 32, 16), (64, 64, 8))
    return _convolution(rng, (side, side, side), inputs, outputs, 3, choose(rng, 1, 1, 2))


def video(rng):
    inputs, outputs, side, kernel, stride = choose(
        rng,
        (3, 64, 64, (3, 7, 7), (1, 2, 2)),
        (64, 144, 28, (1, 3, 3), 1),
        (144, 64, 28, (3, 1, 1), 1),
        (64, 128, 14, 3, choose(rng, 1, 2)),
        (54, 24, 28, 1, 1),
    )
    return _convolution(rng, (choose(rng, 4, 8), side, side), inputs, outputs, kernel, stride)


def depthwise_volume(rng):
    channels, side = choose(rng, (32, 16), (54, 28), (108, 14), (216, 7))
    kernel, stride = choose(rng, (3, 1), (3, (1, 2, 2)), (5, 1), ((5, 1, 1), 1))
    cells = choose(rng, 4, 8, 16), side, side
    return _convolution(rng, cells, channels, channels, kernel, stride, groups=channels)


def transposed(rng):
    inputs, outputs, side = choose(
        rng, (512, 256, 4), (256, 128, 8), (128, 64, 32), (32, 16, 64), (64, 3, 32), (32, 1, 14)
    )
    kernel, *others = choose(rng, (2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0))
    work = side**2 * (inputs * outputs * kernel**2 + VALUE * (inputs + others[0] ** 2 * outputs))
    x = normal(rng, batch_for(rng, work, *WORK), side, side, inputs)
    options = inputs, outputs, kernel, *others
    return Case(
        f"ConvTranspose2d{options} on {x.shape}",
        nn.ConvTranspose2d(*options),
        torch.nn.ConvTranspose2d(*options),
        (x,),
        channels_second=True,
        layout=lambda _, w: np.moveaxis(w, (2, 3), (0, 1)) if w.ndim > 1 else w,
    )


def _resizing(rng, cells, channels, size, mode, **options):
    values = (math.prod(cells) + math.prod(size)) * channels
    x = normal(rng, batch_for(rng, values, 200_000, 6_000_000), *cells, channels)

    def theirs(x):
        given = x.float() if "antialias" in options else x  # It has no such kernel for bfloat16.
        return torch.nn.functional.interpolate(given, size, mode=mode, **options).to(x.dtype)

    return Case(
        f"resize to {size}, {', '.join([mode, *options])} on {x.shape}",
        functools.partial(lj.resize, size=size, mode=mode, **options),
        theirs,
        (x,),
        channels_second=True,
    )


def upsampling(rng):
    cells = choose(rng, (8, 8), (16, 16), (32, 32), (64, 64), (250,), (8, 12, 12))
    mode = choose(rng, "nearest", ("linear", "bilinear", "trilinear")[len(cells) - 1])
    channels = choose(rng, 16, 32, 64, 128, 256)
    return _resizing(rng, cells, channels, tuple(2 * n for n in cells), mode)


def rescaling(rng):
    """Of a photograph, of a segmentation's logits, or of a table of positions."""
    old, new, channels = choose(
        rng, (256, 224, 3), (500, 224, 3), (64, 256, 1), (33, 129, 21), (14, 24, 384), (13, 25, 256)
    )
    mode = choose(rng, "nearest", "bilinear", "bilinear", "bicubic")
    options = choose(rng, {}, {"align_corners": True}, {"antialias": True})
    options = {} if mode == "nearest" else options
    return _resizing(rng, (old, old), channels, (new, new), mode, **options)


CASES = [
    *(residual, u_net, strided, dilated, large_kernel, pointwise, first_layer, last_layer, patches),
    *(depthwise, large_depthwise, grouped, sequence, waveform, conformer),
    *(volume, video, depthwise_volume, transposed, upsampling, rescaling),
]
