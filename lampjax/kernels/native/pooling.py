"""Pooling in one pass each way."""

import functools
import math

import jax
import numpy as np
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.pooling import Windows


def _supports_sum(_: Windows, x: Array) -> bool:
    return (
        x.size >= 2**12
        and (x.shape[3] >= 24 or x.shape[3] % 8 == 0)  # A partial vector is slow.
        and x.dtype.itemsize <= 4
        and mesh_of(x) is None
    )


def _supports_maximum(windows: Windows, x: Array) -> bool:
    """Whether to use the C++ kernel for this max pooling.

    The kernel is faster only for overlapping windows, since XLA fuses other pooling with the
    previous layer. The position of each maximum is saved in a byte, so a window has at most 256
    cells.
    """
    return max(windows.reach) > 1 and math.prod(windows.size) <= 256 and _supports_sum(windows, x)


def _settings(windows: Windows) -> list[int]:
    return [*windows.size, *windows.stride, *(pad[0] for pad in windows.pads), windows.divisor]


def _forward(is_maximum: bool, windows: Windows, x: Array) -> tuple[Array, Array]:
    axes = zip(x.shape[1:3], windows.size, windows.stride, windows.pads, strict=True)
    counts = ((cells + sum(pad) - size) // stride + 1 for cells, size, stride, pad in axes)
    shape, images = (len(x), *counts, x.shape[3]), library.readable(x)
    winners = jax.ShapeDtypeStruct(shape, np.uint8) if is_maximum else None
    y, saved = library.call(
        "pool", [images], [library.like(images, shape), winners], _settings(windows)
    )
    return y.astype(x.dtype), saved


def _backward(windows: Windows, arrays: tuple[Array], winners: Array, g: Array) -> tuple[Array]:
    (x,), g = arrays, library.readable(g)
    results = [library.like(g, x.shape)]
    (of_x,) = library.call("pool_backward", [g, winners], results, _settings(windows))
    return (of_x.astype(x.dtype),)


NATIVE_MAXIMUM = OpaqueImplementation(
    "native maximum",
    "cpu",
    functools.partial(_forward, True),
    _backward,
    _supports_maximum,
    library.available,
)
NATIVE_SUM = OpaqueImplementation(
    "native sum",
    "cpu",
    functools.partial(_forward, False),
    _backward,
    _supports_sum,
    library.available,
)
