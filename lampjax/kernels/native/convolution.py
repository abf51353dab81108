"""A convolution and its two gradients. The kernels get the geometry as tables."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.shapes import Shape
from lampjax.kernels.cpu.correlation import OPERANDS, Geometry
from lampjax.kernels.native import library
from lampjax.kernels.reference.taps import padded

Table = npt.NDArray[np.int32]


def compute(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    """y from x and w, x from y and w, or w from x and y. A bias is added to y or x."""
    if len(geometry.kernel) == 2:  # An image is a volume of one layer.
        a, b = a[:, None], b[:, None] if role == "w" else b[None]
        shape = (1, *result) if role == "w" else (result[0], 1, *result[1:])
        return compute(role, geometry.as_volume(), a, b, bias, shape).reshape(result)
    y, w = _shape_of("y", role, a, b, result), _shape_of("w", role, a, b, result)
    if _suits_winograd(geometry, y, w):
        form = _by_winograd
    elif _suits_patches(geometry, w):
        form = _depthwise_from_patches
    elif _has_narrow_tiles(geometry, y, w):
        form = _with_wide_cells
    else:
        return _directly(role, geometry, a, b, bias, result)
    if not geometry.swapped:
        return form(role, geometry, a, b, bias, result)
    plain = geometry._replace(swapped=False)
    if role == "w":
        return form(role, plain, a, b, bias, (*w[:3], w[4], w[3])).mT
    return form(role, plain, a, b.mT, bias, result)


def _shape_of(which: str, role: str, a: Array, b: Array, result: Shape) -> Shape:
    return dict(zip(OPERANDS[role] + role, (a.shape, b.shape, result), strict=True))[which]


def _directly(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    y, groups = _shape_of("y", role, a, b, result), geometry.groups
    # For the weights, the vectors lie along y's channels, unless those of x fill them better.
    is_from_y = role == "x"
    if role == "w":
        of_x, of_y = a.shape[4] // groups, b.shape[4] // groups
        is_from_y = of_y < min(of_x, 8) or (geometry.swapped and of_x >= 8)
        a, b = (b, a) if is_from_y else (a, b)
    # Each cell near an end of a line has taps of its own. With few lines, those fill no tile.
    is_thin = math.prod(y[:3]) < 4 and geometry.kernel[2] > 7
    tables = _segments(geometry, y, is_from_y, pads_columns=is_thin)
    operands = [_padded_for(tables[2], a) if is_thin else a, *tables, b]
    is_turned = is_from_y != geometry.swapped
    if role != "w":
        return library.call("convolve", [*operands, bias], [result], [groups, is_turned])[0]
    shape = (*geometry.kernel, a.shape[4] // groups, b.shape[4])
    (w,) = library.call("convolve_backward", operands, [shape], [groups])
    if is_turned:
        w = w.reshape(-1, shape[3], groups, shape[4] // groups).swapaxes(1, 3)
    return w.reshape(result)


def _padded_for(columns: Table, source: Array) -> Array:
    """The source with zeros wherever the segments reach beyond it. Moves the segments to match."""
    cells, _, _, taps, _, _, first, stride, dilation = columns.T
    last = first + (cells - 1) * stride + (taps - 1) * dilation
    before, after = max(-int(first.min()), 0), max(int(last.max()) + 1 - source.shape[3], 0)
    first += before
    return padded(source, ((0, 0), (0, 0), (before, after)))


def _has_narrow_tiles(geometry: Geometry, y: Shape, w: Shape) -> bool:
    """Whether windows over few channels cover each row without overlap, as a ViT's patches do."""
    width = geometry.kernel[2]
    return (
        geometry.stride[2] == width > 1
        and (geometry.image[2], geometry.pads[2], geometry.dilation[2]) == (width * y[3], (0, 0), 1)
        and geometry.groups == 1
        and w[4 if geometry.swapped else 3] < 16
    )


def _with_wide_cells(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    """A row of each window is one cell with more channels."""
    image, kernel, stride = geometry[:3]
    cells, outputs = image[2] // kernel[2], _shape_of("y", role, a, b, result)[4]
    wide = geometry._replace(
        image=(*image[:2], cells), kernel=(*kernel[:2], 1), stride=(*stride[:2], 1)
    )
    channels = kernel[2] * _shape_of("x", role, a, b, result)[4]
    shapes = {
        "x": (len(a), *wide.image, channels),
        "w": (*wide.kernel, channels, outputs),
        "y": _shape_of("y", role, a, b, result),
    }
    a, b = (x.reshape(shapes[name]) for x, name in zip((a, b), OPERANDS[role], strict=True))
    if role == "x" and bias is not None:
        bias = jnp.tile(bias, kernel[2])
    return _directly(role, wide, a, b, bias, shapes[role]).reshape(result)


def _suits_patches(geometry: Geometry, w: Shape) -> bool:
    """Whether it is depthwise, and either reads each value often or has a ragged last vector."""
    lanes = 16 if library.status().instructions == "avx512" else 8
    reads = math.prod(geometry.kernel) / math.prod(geometry.stride)
    return geometry.groups == w[4] > 2 and w[3] == 1 and (reads > 9 or w[4] % lanes > 0)


def _depthwise_from_patches(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    tables = _segments(geometry, _shape_of("y", role, a, b, result), role == "x", pads_columns=True)
    if role == "w":
        return library.call("depthwise_convolve_backward", [a, *tables, b], [result])[0]
    return library.call("depthwise_convolve", [a, *tables, b, bias], [result])[0]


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
