"""A convolution and its two gradients. The kernels get the geometry as tables."""

import itertools
import math
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.shapes import Shape
from lampjax.kernels.cpu.correlation import Geometry
from lampjax.kernels.native import library
from lampjax.kernels.reference.taps import padded

Table = npt.NDArray[np.int32]
_FEW_LINES = 4


def compute(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    """y from x and w, x from y and w, or w from x and y. A bias is added to y or x."""
    if len(geometry.kernel) == 2:  # An image is a volume of one layer.
        a, b = a[:, None], b[:, None] if role == "w" else b[None]
        shape = (1, *result) if role == "w" else (result[0], 1, *result[1:])
        return compute(role, geometry.as_volume(), a, b, bias, shape).reshape(result)
    y, w = {"y": (result, b.shape), "x": (a.shape, b.shape), "w": (b.shape, result)}[role]
    if _suits_winograd(geometry, y, w):
        return _by_winograd(role, geometry, a, b, bias, result)
    if geometry.groups == w[4] > 2 and w[3] == 1:
        return _depthwise(role, geometry, a, b, bias, result)
    groups, cell = geometry.groups, geometry.kernel[2]
    is_tiled = cell == geometry.stride[2] > 1 and cell * y[3] == geometry.image[2]
    if role == "x" and is_tiled and geometry.pads[2] == (0, 0) and groups == 1:
        # Patches do not overlap, so a row of a patch is one cell with more channels.
        wide = _with_columns(geometry, image=y[3], kernel=1, stride=1)
        bias = None if bias is None else jnp.tile(bias, cell)
        b = b.reshape(*w[:2], 1, -1, w[4])
        return compute(role, wide, a, b, bias, (*result[:3], y[3], b.shape[3])).reshape(result)
    reads, writes = w[3], w[4] // groups
    if role == "w" and writes < min(reads, 8):
        # The channels of x fill a vector better, so x and y trade places.
        tables, shape = _segments(geometry, y, transposed=True), (*w[:3], writes, groups * reads)
        (turned,) = library.call("convolve_backward", [b, *tables, a], [shape], [groups])
        return turned.reshape(-1, writes, groups, reads).swapaxes(1, 3).reshape(w)
    tables = _segments(geometry, y, transposed=role == "x")
    if len(a) * math.prod(result[1:3] if role == "x" else y[1:3]) < _FEW_LINES and cell > 7:
        # Each cell near an end of a line has taps of its own. Those are too few to fill a tile.
        tables = _segments(geometry, y, transposed=role == "x", pads_columns=True)
        a = _padded_for(tables[2], a)
    if role != "w":
        return library.call("convolve", [a, *tables, b, bias], [result], [groups, role == "x"])[0]
    return library.call("convolve_backward", [a, *tables, b], [w], [groups])[0]


def _with_columns(geometry: Geometry, **changes: Any) -> Geometry:
    """The geometry with other sizes for its last axis."""
    changed = {name: (*getattr(geometry, name)[:2], x) for name, x in changes.items()}
    return geometry._replace(**changed)


def _padded_for(columns: Table, source: Array) -> Array:
    """The source with zeros wherever the segments reach beyond it. Moves the segments to match."""
    cells, _, _, taps, _, _, first, stride, dilation = columns.T
    last = first + (cells - 1) * stride + (taps - 1) * dilation
    before, after = max(-int(first.min()), 0), max(int(last.max()) + 1 - source.shape[3], 0)
    first += before
    return padded(source, ((0, 0), (0, 0), (before, after)))


def _depthwise(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    y = {"y": result, "x": a.shape, "w": b.shape}[role]
    # A value that is read often is worth a copy in the cache.
    copies = math.prod(geometry.kernel) > int(os.environ.get("T", 9)) * math.prod(geometry.stride)
    tables = _segments(geometry, y, transposed=role == "x", pads_columns=copies)
    if role == "w":
        return library.call("depthwise_convolve_backward", [a, *tables, b], [result], [copies])[0]
    return library.call("depthwise_convolve", [a, *tables, b, bias], [result], [copies])[0]


def _segments(geometry: Geometry, y: Shape, transposed: bool, pads_columns: bool = False) -> list[Table]:
    """For each axis of y, or of x if `transposed`, rows of source/convolution.h's Segment."""
    tables = []
    for axis, cells in enumerate(y[1:4]):
        size, kernel = geometry.image[axis], geometry.kernel[axis]
        stride, dilation = geometry.stride[axis], geometry.dilation[axis]
        offsets = [tap * dilation - geometry.pads[axis][0] for tap in range(kernel)]
        is_padded = pads_columns and axis == 2
        if not transposed:
            rows = _cut(range(cells), dict(enumerate(offsets)), stride, None if is_padded else size)
        else:
            # Each phase of x is reached through its own taps, from neighbouring cells of y.
            rows = []
            for phase in range(min(stride, size)):
                places = {tap: divmod(phase - offsets[tap], stride) for tap in range(kernel)[::-1]}
                reads = {tap: place for tap, (place, rest) in places.items() if not rest}
                rows += _cut(range(phase, size, stride), reads, 1, None if is_padded else cells)
        tables.append(np.array(rows, np.int32))
    return tables


def _cut(cells: range, reads: dict[int, int], stride: int, size: int | None) -> list[tuple[int, ...]]:
    """Segments of `cells`, where the i-th reads the source at reads[tap] + i * stride.

    Taps are left out where they fall outside the source's `size`, if it has one.
    """
    ends = () if size is None else (0, size)
    # The cells at which a tap enters the source, or leaves it.
    edges = {-((place - end) // stride) for place in reads.values() for end in ends}
    cuts = sorted({0, len(cells)} | {i for i in edges if 0 < i < len(cells)})
    rows = []
    for first, end in itertools.pairwise(cuts):
        places = {tap: place + first * stride for tap, place in reads.items()}
        inside = [(tap, place) for tap, place in places.items() if size is None or 0 <= place < size]
        (tap, place), (next_tap, next_place) = [*inside[:2], *inside[:1], (0, 0), (0, 0)][:2]
        taps = len(inside), tap, next_tap - tap
        source = place, stride if inside else 0, next_place - place
        rows.append((end - first, cells[first], cells.step, *taps, *source))
    return rows


def _suits_winograd(geometry: Geometry, y: Shape, w: Shape) -> bool:
    """Whether it saves enough products to pay for transforming the images and the weights."""
    if geometry.kernel[1:] != (3, 3) or max(*geometry.stride, geometry.groups) > 1:
        return False
    squares = math.prod(len(_pairs(y[1 + axis], geometry.dilation[axis])) for axis in (1, 2))
    reads = math.prod(int(table[:, 0] @ table[:, 3]) for table in _segments(geometry, y, False))
    return (
        w[3] % 16 == w[4] % 16 == 0
        and y[0] * y[1] * squares >= 32
        and reads >= 1.35 * 16 * squares * y[1] * w[0]
    )


def _pairs(cells: int, dilation: int) -> npt.NDArray[np.int_]:
    """The first cell of each pair along an axis. Its partner is `dilation` further on."""
    return np.flatnonzero(np.arange(cells) // dilation % 2 == 0)


def _by_winograd(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    source, cells = a.shape[1:4], (b.shape if role == "w" else result)[1:4]
    written, read = [], []
    for axis, (kernel, dilation) in enumerate(zip(geometry.kernel, geometry.dilation, strict=True)):
        before = geometry.pads[axis][0]
        before = (kernel - 1) * dilation - before if role == "x" else before
        first = (_pairs(cells[axis], dilation) if axis else np.arange(cells[0]))[:, None]
        written.append(_inside(first + dilation * np.arange(2 if axis else 1), cells[axis]))
        read.append(_inside(first + dilation * np.arange(4 if axis else kernel) - before, source[axis]))
    rows = np.hstack([_stacked(*written[:2], cells[1]), _stacked(*read[:2], source[1])])
    tables = rows, np.hstack([written[2], read[2]])

    def images(shape: Shape) -> Shape:
        return (shape[0], shape[1] * shape[2], *shape[3:])

    a = a.reshape(images(a.shape))
    if role == "w":
        operands, shape = [a, *tables, b.reshape(images(b.shape))], (result[0], 9, *result[3:])
        (out,) = library.call("winograd_convolve_backward", operands, [shape])
    else:
        operands = [a, *tables, b.reshape(len(b), 9, *b.shape[3:]), bias]
        (out,) = library.call("winograd_convolve", operands, [images(result)], [role == "x"])
    return out.reshape(result)


def _inside(places: npt.NDArray[np.int_], size: int) -> Table:
    return np.where((places >= 0) & (places < size), places, -1).astype(np.int32)


def _stacked(layers: Table, rows: Table, height: int) -> Table:
    """Places in a volume's layers and rows, as rows of one tall image."""
    layers, rows = layers[:, None, :, None], rows[None, :, None, :]
    places = np.where((layers < 0) | (rows < 0), -1, layers * height + rows)
    return places.reshape(len(layers) * rows.shape[1], -1).astype(np.int32)
