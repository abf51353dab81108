"""A convolution and its two gradients, each in the form that XLA runs fastest on a CPU.

XLA has fast code only for NHWC images and HWIO kernels. It moves other layouts into that one
everywhere except in a loop, where JAX's own gradients therefore run some 30 times slower.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.ops.kernels import choice
from lampjax.ops.kernels.products import inner_over_rows
from lampjax.ops.kernels.taps import Pads, padded, taps

LAYOUT = ("NHWC", "HWIO", "NHWC")
#: Beyond this, a slice for each cell of the kernel takes too long to compile.
_MOST_TAPS = 49


class Geometry(NamedTuple):
    """A convolution's sizes, as (height, width). The last window ends where the padding does."""

    image: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    #: A negative number drops cells.
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1
    #: The batch may be split over devices, so it has to remain an axis of its own.
    sharded: bool = False


def output(x: Array, w: Array, geometry: Geometry) -> Array:
    """The convolution of x with w."""
    _, _, stride, pads, dilation, groups, sharded = geometry
    if groups == x.shape[3] == w.shape[3] and math.prod(w.shape[:2]) <= _MOST_TAPS:
        cells = taps(padded(x, pads), w.shape[:2], stride, dilation)
        terms = [cell * row for cell, row in zip(cells, w.reshape(-1, groups), strict=True)]
        return sum(terms[1:], terms[0])
    x = padded(x, tuple((min(before, 0), min(after, 0)) for before, after in pads))
    pads = tuple((max(before, 0), max(after, 0)) for before, after in pads)
    if choice.EARLY_XLA and not sharded and stride[1] == groups == 1 and min(w.shape[2:]) >= 8:
        # Threads share the cells of a row, so interleave the batch into one wide image.
        n, height, _, channels = x.shape
        wide = x.transpose(1, 2, 0, 3).reshape(1, height, -1, channels)
        pads = (pads[0], (pads[1][0] * n, pads[1][1] * n))
        y = _convolve(wide, w, stride, pads, (dilation[0], dilation[1] * n), 1)
        return y.reshape(y.shape[1], -1, n, y.shape[3]).transpose(2, 0, 1, 3)
    return _convolve(x, w, stride, pads, dilation, groups)


def _convolve(
    x: Array, w: Array, stride: Sequence[int], pads: Pads, dilation: Sequence[int], groups: int
) -> Array:
    if math.prod(w.shape[:2]) > math.prod(x.shape[1:3]):
        # Given an image smaller than the kernel, XLA would swap the two into a slow layout.
        x, pads = lax.optimization_barrier(padded(x, pads)), ((0, 0), (0, 0))
    return lax.conv_general_dilated(x, w, stride, pads, None, dilation, LAYOUT, groups)


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    """The gradient of w, where g is the output's."""
    _, kernel, stride, pads, dilation, groups, _ = geometry
    n, height, width, channels = x.shape
    area, outputs = math.prod(kernel), g.shape[3]
    if groups == channels == outputs and area <= _MOST_TAPS:
        sums = [
            (cell * g).sum((0, 1, 2)) for cell in taps(padded(x, pads), kernel, stride, dilation)
        ]
        return jnp.stack(sums).reshape(*kernel, 1, outputs)
    if groups == 1 and (area == 1 or area * channels <= 32):
        patches = jnp.concatenate(taps(padded(x, pads), kernel, stride, dilation), -1)
        rows = patches.reshape(-1, area * channels), g.reshape(-1, outputs)
        return inner_over_rows(*rows).reshape(*kernel, channels, outputs)
    # The batch and the channels trade places, and g is the kernel.
    x = x.reshape(n, height, width, groups, -1).transpose(4, 1, 2, 3, 0)
    x = x.reshape(-1, height, width, groups * n)
    swapped = geometry._replace(stride=dilation, dilation=stride)
    return output(x, g.transpose(1, 2, 0, 3), swapped).transpose(1, 2, 0, 3)


def input_gradient(g: Array, w: Array, geometry: Geometry) -> Array:
    """The gradient of x, where g is the output's: a transposed convolution.

    With a stride s, the cells of x fall into s phases, each reached by every s-th cell of the
    kernel. Convolving phase by phase saves multiplying by the zeros of a spread-out g.
    """
    image, kernel, stride, pads, dilation, groups, _ = geometry
    n, channels = len(g), w.shape[2] * groups
    if max(stride) > 1 and max(dilation) > 1:
        g = lax.pad(g, g.dtype.type(0), [(0, 0, s - 1) for s in (1, *stride, 1)])
        stride = (1, 1)
    # In blocks of `stride` cells, which blocks of the padded x hold the real one.
    first = [before // s for (before, _), s in zip(pads, stride, strict=True)]
    blocks = [(pads[i][0] + image[i] - 1) // stride[i] - first[i] + 1 for i in (0, 1)]

    def convolved(rows: "_Phases", columns: "_Phases") -> Array:
        shape = (n, *blocks, groups, len(rows.phases), len(columns.phases), w.shape[2])
        if not rows.taps * columns.taps:
            return jnp.zeros(shape, g.dtype)
        part = columns.take(rows.take(w, 0), 2)
        part = part.reshape(*part.shape[:-1], groups, -1).transpose(0, 2, 6, 5, 1, 3, 4)
        margins = tuple(
            ((p.taps - 1) * dilation[i] - first[i], first[i] + blocks[i] - g.shape[1 + i])
            for i, p in enumerate((rows, columns))
        )
        unit = geometry._replace(stride=(1, 1), pads=margins)
        return output(g, part.reshape(*part.shape[:3], -1), unit).reshape(shape)

    row_sets, column_sets = (_phases(k, s) for k, s in zip(kernel, stride, strict=True))
    strips = [jnp.concatenate([convolved(r, c) for c in column_sets], 5) for r in row_sets]
    x = jnp.concatenate(strips, 4).transpose(0, 1, 4, 2, 5, 3, 6)
    x = x.reshape(n, blocks[0] * stride[0], blocks[1] * stride[1], channels)
    top, left = (before % s for (before, _), s in zip(pads, stride, strict=True))
    return x[:, top : top + image[0], left : left + image[1]]


class _Phases(NamedTuple):
    """Along one axis, the phases that the same number of the kernel's cells reach."""

    phases: range
    taps: int
    stride: int

    def take(self, w: Array, axis: int) -> Array:
        """`w` with `axis` split into these taps, last first, and these phases."""
        edges = [(0, 0, 0)] * w.ndim
        edges[axis] = (0, self.taps * self.stride - w.shape[axis], 0)
        w = lax.pad(w, w.dtype.type(0), edges)
        w = w.reshape(*w.shape[:axis], self.taps, self.stride, *w.shape[axis + 1 :])
        return lax.slice_in_dim(jnp.flip(w, axis), self.phases.start, self.phases.stop, 1, axis + 1)


def _phases(kernel: int, stride: int) -> Sequence[_Phases]:
    fewest, longer = divmod(kernel, stride)
    sets = (
        _Phases(range(longer), fewest + 1, stride),
        _Phases(range(longer, stride), fewest, stride),
    )
    return [each for each in sets if each.phases]
