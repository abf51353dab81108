"""A convolution and its two gradients, each in the form that XLA runs fastest on a CPU.

XLA has fast code only for NHWC images and HWIO kernels. It converts other layouts to those, except
inside a loop, where JAX's own gradients therefore run about 30 times slower.

A *cell* is one position in an image or a kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.cpu.products import EARLY_XLA, inner_over_rows
from lampjax.kernels.reference.convolution import LAYOUT
from lampjax.kernels.reference.taps import Pads, padded, taps

#: For each of the input x, the kernel w and the output y, the two arrays that it is computed from.
OPERANDS = {"y": "xw", "x": "yw", "w": "xy"}
#: The most cells in a kernel that is applied by slicing. Each cell needs its own slice of the
#: input, and more slices than this take too long to compile.
_MOST_TAPS = 49
#: With at most this many inputs to each output, a convolution would leave the vector units idle.
_FEW_INPUTS = 32


class Geometry(NamedTuple):
    """A convolution's sizes along 1 to 3 axes. The last window ends where the padding does."""

    image: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    #: Negative padding crops.
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1
    #: Whether the batch may be sharded over devices, and so must remain a separate axis.
    sharded: bool = False
    #: Whether the native kernels may compute this convolution.
    is_native: bool = False
    #: Whether w's axes have y's channels before x's channels, as in a transposed convolution.
    swapped: bool = False

    def with_axes(self, count: int) -> "Geometry":
        """The same convolution with `count` axes, by adding leading axes of length 1."""
        ones = (1,) * (count - len(self.image))
        return self._replace(
            image=ones + self.image,
            kernel=ones + self.kernel,
            stride=ones + self.stride,
            pads=((0, 0),) * len(ones) + self.pads,
            dilation=ones + self.dilation,
        )


def compute(role: str, geometry: Geometry, a: Array, b: Array) -> Array:
    """Computes the array that `role` names: y from x and w, x from y and w, or w from x and y."""
    if geometry.swapped:
        plain = geometry._replace(swapped=False)
        return compute(role, plain, a, b).mT if role == "w" else compute(role, plain, a, b.mT)
    form = {"y": output, "x": input_gradient, "w": kernel_gradient}[role]
    if len(geometry.kernel) == 1:  # A sequence is an image of one row.
        result = form(a[:, None], b[:, None] if role == "w" else b[None], geometry.with_axes(2))
        return result[0] if role == "w" else result[:, 0]
    if len(geometry.kernel) == 2:
        return form(a, b, geometry)
    # A 3D convolution is a sum of 2D convolutions, one for each layer of the kernel.
    image, kernel, stride, pads, dilation, groups, sharded, *_ = geometry
    flat = Geometry(image[1:], kernel[1:], stride[1:], pads[1:], dilation[1:], groups, sharded)
    layers = functools.partial(_layers, geometry)
    if role == "w":
        return jnp.stack([form(x, lax.collapse(b, 0, 2), flat) for x in layers(a)])
    if role == "y":
        terms = [form(x, w, flat) for x, w in zip(layers(a), b, strict=True)]
        return sum(terms[1:], terms[0]).reshape(len(a), -1, *terms[0].shape[1:])
    parts = [form(lax.collapse(a, 0, 2), w, flat) for w in b]
    volume = jax.typeof(parts[0]).update(shape=(len(a), *image, parts[0].shape[3]))
    return jax.linear_transpose(layers, volume)(parts)[0]


def _layers(geometry: Geometry, x: Array) -> list[Array]:
    """For each layer of the kernel, the images that it reads in a batch of volumes."""
    x = padded(x, (geometry.pads[0], (0, 0), (0, 0)))
    starts = [layer * geometry.dilation[0] for layer in range(geometry.kernel[0])]
    length = x.shape[1] - starts[-1]
    return [lax.collapse(x[:, i : i + length : geometry.stride[0]], 0, 2) for i in starts]


def output(x: Array, w: Array, geometry: Geometry) -> Array:
    """The convolution of x with w."""
    _, _, stride, pads, dilation, groups, sharded, *_ = geometry
    if groups == x.shape[3] == w.shape[3] and math.prod(w.shape[:2]) <= _MOST_TAPS:
        cells = taps(padded(x, pads), w.shape[:2], stride, dilation)
        terms = [
            cell * row for cell, row in zip(cells, w.reshape(-1, 1, 1, 1, groups), strict=True)
        ]
        return sum(terms[1:], terms[0])
    if groups == 1 and w.shape[:2] == (1, 1):
        (x,) = taps(padded(x, pads), (1, 1), stride)
        return (lax.collapse(x, 0, 3) @ w[0, 0]).reshape(*x.shape[:3], w.shape[3])
    if EARLY_XLA and not sharded and groups == 1 and math.prod(w.shape[:3]) <= _FEW_INPUTS:
        patches = _patches(x, w.shape[:2], geometry)
        y = lax.collapse(patches, 1).T @ lax.collapse(w, 0, 3)
        return y.reshape(*patches.shape[1:], w.shape[3])
    x = padded(x, tuple((min(before, 0), min(after, 0)) for before, after in pads))
    pads = tuple((max(before, 0), max(after, 0)) for before, after in pads)
    if EARLY_XLA and not sharded and groups == 1 and min(w.shape[2:]) >= 8:
        # Before jax 0.11, XLA's threads share only the work within one image row. So join the batch
        # into one wide image.
        return (_interleaved if stride[1] == 1 else _side_by_side)(x, w, stride, pads, dilation)
    return _convolve(x, w, stride, pads, dilation, groups)


def _patches(x: Array, kernel: Sequence[int], geometry: Geometry) -> Array:
    """What each output cell reads, as (the kernel's cells and channels, N, H, W)."""
    n, height, width, channels = x.shape
    images = padded(x.transpose(3, 0, 1, 2).reshape(-1, height, width, 1), geometry.pads)
    patches = jnp.stack(taps(images, kernel, geometry.stride, geometry.dilation))
    return patches.reshape(len(patches) * channels, n, *patches.shape[2:4])


def _interleaved(
    x: Array, w: Array, stride: Sequence[int], pads: Pads, dilation: Sequence[int]
) -> Array:
    """Convolves the batch as one image in which the columns of the images alternate."""
    n, height, _, channels = x.shape
    wide = x.transpose(1, 2, 0, 3).reshape(1, height, -1, channels)
    pads = (pads[0], (pads[1][0] * n, pads[1][1] * n))
    y = _convolve(wide, w, stride, pads, (dilation[0], dilation[1] * n), 1)
    return y.reshape(y.shape[1], -1, n, y.shape[3]).transpose(2, 0, 1, 3)


def _side_by_side(
    x: Array, w: Array, stride: Sequence[int], pads: Pads, dilation: Sequence[int]
) -> Array:
    """Convolves the batch as one image in which the images lie side by side."""
    n, height, width, channels = x.shape
    width, overhang = width + sum(pads[1]), (w.shape[1] - 1) * dilation[1]
    columns = (width - overhang - 1) // stride[1] + 1
    if overhang > columns:  # Too many windows would be wasted on straddling two images.
        return _convolve(x, w, stride, pads, dilation, 1)
    x = padded(x, ((0, 0), (pads[1][0], pads[1][1] + -width % stride[1])))
    wide = x.swapaxes(0, 1).reshape(1, height, -1, channels)
    y = _convolve(wide, w, stride, (pads[0], (0, overhang)), dilation, 1)
    return y.reshape(y.shape[1], n, -1, y.shape[3])[:, :, :columns].swapaxes(0, 1)


def _convolve(
    x: Array, w: Array, stride: Sequence[int], pads: Pads, dilation: Sequence[int], groups: int
) -> Array:
    if math.prod(w.shape[:2]) > math.prod(x.shape[1:3]):
        # Given an image smaller than the kernel, XLA would swap the two into a slow layout.
        x, pads = lax.optimization_barrier(padded(x, pads)), ((0, 0), (0, 0))
    return lax.conv_general_dilated(x, w, stride, pads, None, dilation, LAYOUT, groups)


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    """The gradient of w, given the input `x` and the output's gradient `g`."""
    _, kernel, stride, pads, dilation, groups, *_ = geometry
    n, height, width, channels = x.shape
    area, outputs = math.prod(kernel), g.shape[3]
    if groups == channels == outputs and area <= _MOST_TAPS:
        sums = [
            (cell * g).sum((0, 1, 2)) for cell in taps(padded(x, pads), kernel, stride, dilation)
        ]
        return jnp.stack(sums).reshape(*kernel, 1, outputs)
    if groups == 1 and area == 1:
        (cells,) = taps(padded(x, pads), kernel, stride)
        return inner_over_rows(lax.collapse(cells, 0, 3), lax.collapse(g, 0, 3))[None, None]
    if groups == 1 and area * channels <= _FEW_INPUTS:
        flat = lax.collapse(_patches(x, kernel, geometry), 1) @ lax.collapse(g, 0, 3)
        return flat.reshape(*kernel, channels, outputs)
    # This is itself a convolution, with the batch and the channels swapped, and g as the kernel.
    x = x.reshape(n, height, width, groups, -1).transpose(4, 1, 2, 3, 0)
    x = x.reshape(-1, height, width, groups * n)
    x = x if EARLY_XLA else lax.optimization_barrier(x)
    swapped = geometry._replace(stride=dilation, dilation=stride)
    return output(x, g.transpose(1, 2, 0, 3), swapped).transpose(1, 2, 0, 3)


def input_gradient(g: Array, w: Array, geometry: Geometry) -> Array:
    """The gradient of x, given the output's gradient `g`. It is a transposed convolution.

    With a stride s, the cells of x fall into s *phases*, and each phase is reached only by every
    s-th cell of the kernel. Convolving each phase separately avoids multiplying by the zeros that
    would otherwise be inserted into `g`.
    """
    image, kernel, stride, pads, dilation, groups, *_ = geometry
    n, channels = len(g), w.shape[2] * groups
    if max(stride) > 1 and max(dilation) > 1:
        g = lax.pad(g, g.dtype.type(0), [(0, 0, s - 1) for s in (1, *stride, 1)])
        stride = (1, 1)
    # The barrier stops XLA from fusing this transpose with the flip in `_Phases.take`, which would
    # give a slow scalar loop.
    w = w.reshape(*w.shape[:3], groups, -1).transpose(0, 1, 4, 3, 2)
    w = lax.optimization_barrier(lax.collapse(w, 3, 5))
    blocks = [math.ceil(length / s) for length, s in zip(image, stride, strict=True)]

    def convolved(rows: _Phases, columns: _Phases) -> Array:
        shape = (n, *blocks, groups, len(rows.offsets), len(columns.offsets), channels // groups)
        if not rows.taps * columns.taps:
            return jnp.zeros(shape, g.dtype)
        part = columns.take(rows.take(w, 0), 2)
        part = part.reshape(*part.shape[:-1], groups, -1).transpose(0, 2, 4, 5, 1, 3, 6)
        margins = tuple(
            ((p.taps - 1) * dilation[i] - p.shift, p.shift + blocks[i] - g.shape[1 + i])
            for i, p in enumerate((rows, columns))
        )
        unit = geometry._replace(stride=(1, 1), pads=margins)
        return output(g, part.reshape(*part.shape[:3], -1), unit).reshape(shape)

    row_sets, column_sets = (_phases(kernel[i], stride[i], pads[i][0]) for i in (0, 1))
    strips = [jnp.concatenate([convolved(r, c) for c in column_sets], 5) for r in row_sets]
    x = jnp.concatenate(strips, 4).transpose(0, 1, 4, 2, 5, 3, 6)
    x = x.reshape(n, blocks[0] * stride[0], blocks[1] * stride[1], channels)
    return x[:, : image[0], : image[1]]


class _Phases(NamedTuple):
    """Along one axis, neighbouring phases of x that one convolution can compute together."""

    #: For each phase, the first cell of the kernel that reaches it.
    offsets: list[int]
    taps: int
    #: Through the kernel cells at `offsets`, the m-th group of `stride` cells of x reads g[m +
    #: shift].
    shift: int
    stride: int

    def take(self, w: Array, axis: int) -> Array:
        """Splits `axis` of `w` into (taps, phases), reverses the taps and keeps these phases."""
        edges = [(0, 0, 0)] * w.ndim
        edges[axis] = (0, self.taps * self.stride - w.shape[axis], 0)
        w = lax.pad(w, w.dtype.type(0), edges)
        w = jnp.flip(w.reshape(*w.shape[:axis], self.taps, self.stride, *w.shape[axis + 1 :]), axis)
        return lax.slice_in_dim(w, self.offsets[0], self.offsets[-1] + 1, 1, axis + 1)


def _phases(kernel: int, stride: int, before: int) -> list[_Phases]:
    sets: dict[tuple[int, int], list[int]] = {}
    for phase in range(stride):
        shift, offset = divmod(before + phase, stride)
        sets.setdefault((len(range(offset, kernel, stride)), shift), []).append(offset)
    return [_Phases(offsets, taps, shift, stride) for (taps, shift), offsets in sets.items()]
