"""A convolution and its two gradients. The C++ receives the geometry as tables of integers.

A *cell* is one position in an image, and a *tap* is one position in the kernel. The *source* is the
image that is read: x, or for the gradient of x, the gradient of y.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.shapes import Shape
from lampjax.kernels.cpu.correlation import OPERANDS, Geometry
from lampjax.kernels.native import library

Table = npt.NDArray[np.int32]


class _Problem(NamedTuple):
    """The task of computing one of x, w and y, as `role` says, from the other two, `a` and `b`."""

    role: str
    #: The geometry, extended to three spatial axes.
    geometry: Geometry
    #: The shapes of x, w and y with three spatial axes. The arrays themselves are not reshaped,
    #: since XLA would copy a bfloat16 array to reshape it.
    shapes: dict[str, Shape]
    a: Array
    b: Array
    bias: Array | None
    result: jax.ShapeDtypeStruct


def compute(
    role: str, geometry: Geometry, a: Array, b: Array, bias: Array | None, result: Shape
) -> Array:
    """Computes the array that `role` names from the other two. A bias is added to y or x."""
    ones = (1,) * (3 - len(geometry.kernel))
    shapes = {
        name: (*ones, *shape) if name == "w" else (shape[0], *ones, *shape[1:])
        for name, shape in zip(OPERANDS[role] + role, (a.shape, b.shape, result), strict=True)
    }
    wanted = jax.ShapeDtypeStruct(result, a.dtype)
    problem = _Problem(role, geometry.with_axes(3), shapes, a, b, bias, wanted)
    if _suits_winograd(problem):
        form = _by_winograd
    elif _is_depthwise(problem):
        form = _depthwise
    elif _has_narrow_tiles(problem):
        form = _with_wide_cells
    else:
        return _directly(problem).astype(a.dtype)
    return (_unswapped(form, problem) if geometry.swapped else form(problem)).astype(a.dtype)


def _unswapped(form: Callable[[_Problem], Array], problem: _Problem) -> Array:
    """Runs a `form` that needs w as (..., x's channels, y's channels) on swapped weights."""
    w, result = problem.shapes["w"], problem.result
    plain = problem._replace(
        geometry=problem.geometry._replace(swapped=False),
        shapes=problem.shapes | {"w": (*w[:3], w[4], w[3])},
    )
    if problem.role != "w":
        return form(plain._replace(b=problem.b.mT))
    return form(plain._replace(result=result.update(shape=(*result.shape[:-2], w[4], w[3])))).mT


def _has_pairs(problem: _Problem) -> bool:
    """Whether the operands are in bfloat16, and the processor multiplies pairs of bfloat16."""
    return problem.a.dtype == jnp.bfloat16 and library.multiplies_pairs()


def _is_depthwise(problem: _Problem) -> bool:
    return problem.shapes["x"][4] == problem.shapes["y"][4] == problem.geometry.groups > 1


def _directly(problem: _Problem) -> Array:
    role, geometry, shapes, a, b, bias, result = problem
    groups, is_from_y = geometry.groups, role == "x"
    if role == "w":
        # The C++ vectorises over y's channels, unless x's channels fill the SIMD vectors better.
        of_x, of_y = shapes["x"][4] // groups, shapes["y"][4] // groups
        is_from_y = of_y < min(of_x, 16) or (geometry.swapped and of_x >= min(of_y, 16))
        a, b = (b, a) if is_from_y else (a, b)
    source, cells = (shapes[name] for name in ("yx" if is_from_y else "xy"))
    depth, is_turned = source[4] // groups, is_from_y != geometry.swapped
    # Each cell near the end of a row needs a segment of its own. With few rows, such segments
    # cannot fill a tile, so it is faster to pad the source.
    is_thin = math.prod(shapes["y"][:3]) < 4 and geometry.kernel[2] > 7
    joins_taps = _gains_by_joining_taps(problem, depth, cells[4])
    tables, weights = _segments(problem, is_from_y, is_thin or joins_taps), shapes["w"]
    if is_thin or joins_taps:
        a, source = _padded_for(tables[2], a, source)
    if joins_taps:
        b = _with_joined_taps(tables[2], b.reshape(weights).mT if is_turned else b.reshape(weights))
        weights, depth, is_turned = b.shape, b.shape[3], False
    # The bfloat16 instructions multiply pairs of values, normally two channels. For the gradient of
    # w, a pair is two cells, which requires a copy of the input for each group.
    suits_pairs = depth > 1 if role != "w" else groups == 1 or depth >= 16
    if a.dtype == jnp.bfloat16 and not (_has_pairs(problem) and suits_pairs):
        a = widened(a.ravel())  # XLA converts a short last axis slowly.
    if role != "w":
        settings = [*source, *cells, *weights, groups, is_turned]
        return library.call("convolve", [a, *tables, b, bias], [result], settings)[0]
    shape = (*geometry.kernel, depth, cells[4])
    settings = [*source, *cells, *shape, groups, False]
    (w,) = library.call("convolve_backward", [a, *tables, b], [shape], settings)
    if is_turned:
        w = w.reshape(-1, depth, groups, cells[4] // groups).swapaxes(1, 3)
    return w.reshape(result.shape)


def _gains_by_joining_taps(problem: _Problem, depth: int, width: int) -> bool:
    """Whether to read each row of a window as one tap, which has the channels of all its cells.

    The C++ multiplies several neighbouring values at once if they are pairs, or if the result has
    few channels. A source with few channels has too few such neighbours in one cell.
    """
    geometry = problem.geometry
    at_once = (4 if width <= 8 else 1) * (1 + _has_pairs(problem))
    return (
        (problem.role == "y" or (problem.role == "x" and geometry.stride[2] == 1))
        and geometry.groups == geometry.dilation[2] == 1 < geometry.kernel[2]
        and depth < 8
        and depth % at_once > 0
    )


def _with_joined_taps(columns: Table, w: Array) -> Array:
    """Joins each row of w (..., source's channels, others). It changes the one segment in place."""
    in_order = w[:, :, :: int(columns[0, 5])]
    columns[0, 3:6] = 1, 0, 0
    return in_order.reshape(*w.shape[:2], 1, -1, w.shape[4])


def _padded_for(columns: Table, source: Array, shape: Shape) -> tuple[Array, Shape]:
    """Pads the source with zeros as far as the segments read, and shifts `columns` in place."""
    cells, _, _, taps, _, _, first, stride, dilation = columns.T
    last = first + (cells - 1) * stride + (taps - 1) * dilation
    before, after = max(-int(first.min()), 0), max(int(last.max()) + 1 - shape[3], 0)
    first += before
    if before or after:  # XLA is slow over a short last axis, so each row is flattened.
        rows = source.reshape(-1, shape[3] * shape[4])
        source = jnp.pad(rows, ((0, 0), (before * shape[4], after * shape[4])))
    return source, (*shape[:3], before + shape[3] + after, shape[4])


def _has_narrow_tiles(problem: _Problem) -> bool:
    """Whether windows over few channels cover each row without overlap, as a ViT's patches do."""
    geometry, x, y = problem.geometry, problem.shapes["x"], problem.shapes["y"]
    width = geometry.kernel[2]
    return (
        geometry.stride[2] == width > 1
        and (x[3], geometry.pads[2], geometry.dilation[2]) == (width * y[3], (0, 0), 1)
        and geometry.groups == 1
        and x[4] < 16
    )


def _with_wide_cells(problem: _Problem) -> Array:
    """Treats each row of a window as a single cell with more channels."""
    (image, kernel, stride), x, y = problem.geometry[:3], problem.shapes["x"], problem.shapes["y"]
    wide = problem.geometry._replace(
        image=(*image[:2], y[3]), kernel=(*kernel[:2], 1), stride=(*stride[:2], 1)
    )
    channels = kernel[2] * x[4]
    shapes = {"x": (x[0], *wide.image, channels), "w": (*wide.kernel, channels, y[4]), "y": y}
    if problem.role == "x" and problem.bias is not None:
        problem = problem._replace(bias=jnp.tile(problem.bias, kernel[2]))
    return _directly(problem._replace(geometry=wide, shapes=shapes))


def _depthwise(problem: _Problem) -> Array:
    role, geometry, shapes, a, b, bias, result = problem
    tables = _segments(problem, role == "x", pads_columns=True)
    tables[2] = np.array([part for row in tables[2] for part in _undilated(*row)], np.int32)
    settings = [n for name in ("yxw" if role == "x" else "xyw") for n in shapes[name]]
    settings += [geometry.groups, False]
    if role == "w":
        operands = [a, *tables, b]
        return library.call("depthwise_convolve_backward", operands, [result.shape], settings)[0]
    return library.call("depthwise_convolve", [a, *tables, b, bias], [result], settings)[0]


def _undilated(cells: int, cell: int, cell_step: int, *rest: int) -> list[tuple[int, ...]]:
    """Splits a dilated segment into several segments, so that neighbouring cells share loads.

    In each new segment, consecutive cells are one dilation apart.
    """
    *taps, source, stride, dilation = rest
    parts = dilation if stride == 1 and 1 < dilation <= cells // 5 else 1
    return [
        (
            len(range(i, cells, parts)),
            cell + i * cell_step,
            cell_step * parts,
            *taps,
            source + i,
            stride * parts,
            dilation,
        )
        for i in range(parts)
    ]


def _segments(problem: _Problem, transposed: bool, pads_columns: bool = False) -> list[Table]:
    """For each axis of y, or of x if `transposed`, a table of `Segment`s (see source/regions.h)."""
    geometry, y, tables = problem.geometry, problem.shapes["y"], []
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


def _cut(
    cells: range, reads: dict[int, int], stride: int, size: int | None
) -> list[tuple[int, ...]]:
    """Cuts `cells` into segments, in each of which all cells use the same taps.

    The i-th cell reads the source at `reads[tap] + i * stride`. Unless `size` is None, a tap that
    falls outside the source's `size` is left out.
    """
    ends = () if size is None else (0, size)
    # The cells at which a tap enters the source, or leaves it.
    edges = {-((place - end) // stride) for place in reads.values() for end in ends}
    cuts = sorted({0, len(cells)} | {i for i in edges if 0 < i < len(cells)})
    rows: list[tuple[int, ...]] = []
    for first, end in itertools.pairwise(cuts):
        places = {tap: place + first * stride for tap, place in reads.items()}
        inside = [
            (tap, place) for tap, place in places.items() if size is None or 0 <= place < size
        ]
        (tap, place), (next_tap, next_place) = [*inside[:2], *inside[:1], (0, 0), (0, 0)][:2]
        taps = len(inside), tap, next_tap - tap
        source = place, stride if inside else 0, next_place - place
        rows.append((end - first, cells[first], cells.step, *taps, *source))
    return rows


def _suits_winograd(problem: _Problem) -> bool:
    """Whether Winograd saves enough multiplications to pay for its transforms."""
    geometry, y, w = problem.geometry, problem.shapes["y"], problem.shapes["w"]
    is_plain = geometry.kernel[1:] == (3, 3) and max(*geometry.stride, geometry.groups) == 1
    if not is_plain or _has_pairs(problem):
        return False
    squares = math.prod(len(_pairs(y[1 + axis], geometry.dilation[axis])) for axis in (1, 2))
    reads = math.prod(int(table[:, 0] @ table[:, 3]) for table in _segments(problem, False))
    return (
        w[3] % 16 == w[4] % 16 == 0
        and y[0] * y[1] * squares >= (128 if geometry.swapped else 32)
        and reads >= 1.35 * 16 * squares * y[1] * w[0]
    )


def _pairs(cells: int, dilation: int) -> npt.NDArray[np.int_]:
    """The first cell of each pair of outputs along an axis. The second is `dilation` further on."""
    return np.flatnonzero(np.arange(cells) // dilation % 2 == 0)


def _by_winograd(problem: _Problem) -> Array:
    role, geometry, shapes, a, b, bias, result = problem
    source, cells = (shapes[name][1:4] for name in ("yx" if role == "x" else "xy"))
    written, read = [], []
    for axis, (kernel, dilation) in enumerate(zip(geometry.kernel, geometry.dilation, strict=True)):
        before = geometry.pads[axis][0]
        before = (kernel - 1) * dilation - before if role == "x" else before
        first = (_pairs(cells[axis], dilation) if axis else np.arange(cells[0]))[:, None]
        written.append(_inside(first + dilation * np.arange(2 if axis else 1), cells[axis]))
        read.append(
            _inside(first + dilation * np.arange(4 if axis else kernel) - before, source[axis])
        )
    rows = np.hstack(
        [_stacked(written[0], written[1], cells[1]), _stacked(read[0], read[1], source[1])]
    )
    tables = rows, np.hstack([written[2], read[2]])

    # The C++ treats a volume as one tall image, and each 3x3 layer of the kernel as nine taps.
    flat = {name: (n, h * w, *rest) for name, (n, h, w, *rest) in shapes.items()}
    a, b = (widened(x).reshape(flat[name]) for x, name in zip((a, b), OPERANDS[role], strict=True))
    if role == "w":
        (out,) = library.call("winograd_convolve_backward", [a, *tables, b], [flat[role]])
    else:
        operands = [a, *tables, b, bias]
        (out,) = library.call("winograd_convolve", operands, [flat[role]], [role == "x"])
    return out.reshape(result.shape)


def _inside(places: npt.NDArray[np.int_], size: int) -> Table:
    return np.where((places >= 0) & (places < size), places, -1).astype(np.int32)


def _stacked(layers: Table, rows: Table, height: int) -> Table:
    """Converts a volume's layer and row indices to the row indices of one tall image."""
    layers, rows = layers[:, None, :, None], rows[None, :, None, :]
    places = np.where((layers < 0) | (rows < 0), -1, layers * height + rows)
    return places.reshape(len(layers) * rows.shape[1], -1).astype(np.int32)
