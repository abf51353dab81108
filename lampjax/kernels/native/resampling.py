"""Resizing. Its gradient is the same kernel with transposed tables, where XLA would scatter."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.shapes import Shape
from lampjax.core.sharding import mesh_of
from lampjax.core.types import NumpyArray
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.resampling import Resampling, resample, taps


def _supports(options: Resampling, x: Array) -> bool:
    is_float = x.dtype in (jnp.float32, jnp.bfloat16)
    return is_float and x.size >= 2**10 and 1 <= len(options.size) <= 3 and mesh_of(x) is None


def _suits_xla(options: Resampling, x: Array) -> bool:
    """Whether XLA's forward pass is faster, as it is when the channels do not fill a vector."""
    axes = len(options.size)
    shrinks = math.prod(options.size) < math.prod(x.shape[-1 - axes : -1])
    if options.antialias or (shrinks and options.kind != "nearest"):
        return False
    return x.shape[-1] < 16


def _forward(options: Resampling, x: Array) -> tuple[Array, None]:
    if _suits_xla(options, x):
        return resample(options, x), None
    shape = (*x.shape[: -1 - len(options.size)], *options.size, x.shape[-1])
    return _call(options, x, shape, transposed=False), None


def _backward(options: Resampling, arrays: tuple[Array], _: None, g: Array) -> tuple[Array]:
    return (_call(options, g, arrays[0].shape, transposed=True),)


def _call(options: Resampling, source: Array, result: Shape, transposed: bool) -> Array:
    spatial = slice(-1 - len(options.size), -1)
    given = source.shape[spatial]
    axes = list(zip(result[spatial] if transposed else given, options.size, strict=True))
    # The last axis is normally the columns. A sequence with many channels is treated as rows, which
    # are easier to split among threads.
    split = 1 if len(axes) == 1 and result[-1] >= 16 else len(axes) - 1
    tables = [
        *_table(options, axes[:split], transposed),
        *_table(options, axes[split:], transposed),
    ]
    copies = options.kind == "nearest" and not transposed
    settings = math.prod(given[:split]), math.prod(given[split:]), copies
    return library.call("resample", [source, *tables], [library.like(source, result)], settings)[0]


def _table(
    options: Resampling, axes: Sequence[tuple[int, int]], transposed: bool
) -> list[NumpyArray]:
    """Builds the `Taps` table of source/resampling.h, treating `axes` as one flattened axis.

    Each of `axes` is a pair of (old, new) lengths.
    """
    reads: NumpyArray = np.zeros((1, 1), int)
    weights: NumpyArray = np.ones((1, 1))
    for old, new in axes:
        places, shares = taps(options, old, new)
        reads = (reads[:, None, :, None] * old + places[:, None]).reshape(len(reads) * new, -1)
        weights = np.kron(weights, shares)
    is_used = weights != 0 if options.antialias else np.ones(weights.shape, bool)
    writes, reads, count = np.nonzero(is_used)[0], reads[is_used], len(reads)
    if transposed:
        reads, writes, count = writes, reads, math.prod(old for old, _ in axes)
    order = np.argsort(writes, kind="stable")
    starts = np.searchsorted(writes[order], np.arange(count + 1))
    return [starts.astype("i4"), reads[order].astype("i4"), weights[is_used][order].astype("f4")]


NATIVE_RESAMPLING = OpaqueImplementation(
    "native resampling",
    "cpu",
    _forward,
    _backward,
    _supports,
    library.available,
    maps_in_a_loop=True,
)
