"""A convolution and its two gradients. The kernels get the geometry as tables."""

import math

import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.shapes import Shape
from lampjax.kernels.cpu.correlation import Geometry
from lampjax.kernels.native import library
from lampjax.kernels.reference.taps import padded

Table = npt.NDArray[np.int32]


def takes(role: str, geometry: Geometry, result: Shape) -> bool:
    """Whether `compute` is the faster way to that result."""
    if geometry.sharded or result[3] < 8:
        return False
    # Otherwise XLA has one plain product to compute.
    return {"y": geometry.kernel != (1, 1), "x": True, "w": math.prod(result[:3]) > 9}[role]


def compute(role: str, geometry: Geometry, a: Array, b: Array, result: Shape) -> Array:
    """y from x and w, x from y and w, or w from x and y."""
    y, w = {"y": (result, b.shape), "x": (a.shape, b.shape), "w": (b.shape, result)}[role]
    table_of = _written_by if role == "x" else _read_by
    tables = [table_of(geometry, axis, y[1 + axis]) for axis in (0, 1)]
    if _suits_winograd(geometry, len(a), w, tables):
        tables = [_by_pairs(table[:, ::-1] if role == "x" else table) for table in tables]
        name = "winograd_convolve_backward" if role == "w" else "winograd_convolve"
        return library.call(name, [a, *tables, b], [result], [role == "x"])[0]
    if role == "x":
        # Cells that the same taps reach go together.
        order = np.argsort(np.arange(result[2]) % geometry.stride[1], kind="stable")
        return library.call("convolve", [a, *tables, b, np.int32(order)], [result], [True])[0]
    shape = w
    if w[2] < 16 and w[1] > 1 and geometry.dilation[1] == 1:
        # With few channels, one tap reads a whole row of the window, padding and all.
        a, shape = padded(a, ((0, 0), geometry.pads[1])), (w[0], 1, w[1] * w[2], w[3])
        tables[1] = np.arange(y[2], dtype=np.int32)[:, None] * np.int32(geometry.stride[1])
    if role == "y":
        order = np.arange(y[2], dtype=np.int32)
        return library.call("convolve", [a, *tables, b.reshape(shape), order], [y], [False])[0]
    return library.call("convolve_backward", [a, *tables, b], [shape])[0].reshape(w)


def _suits_winograd(geometry: Geometry, batch: int, w: Shape, tables: list[Table]) -> bool:
    """Whether it saves enough products to pay for transforming the images and the weights."""
    squares = math.prod((len(table) + 1) // 2 for table in tables)
    reads = math.prod(int((table >= 0).sum()) for table in tables)
    return (
        (geometry.kernel, geometry.stride, geometry.dilation) == ((3, 3), (1, 1), (1, 1))
        and w[2] % 16 == w[3] % 16 == 0
        and batch * squares >= 32
        and reads >= 1.35 * 16 * squares
    )


def _by_pairs(table: Table) -> Table:
    """From three taps for each cell, the four for each pair of cells."""
    last = np.append(table[1::2, 2], np.int32(-1))[: len(table[::2])]
    return np.column_stack([table[::2], last])


def _read_by(geometry: Geometry, axis: int, cells: int) -> Table:
    """(cells, taps): on one axis, the cell of x that each tap reads for each cell of y, or -1."""
    taps = np.arange(geometry.kernel[axis]) * geometry.dilation[axis] - geometry.pads[axis][0]
    places = np.arange(cells)[:, None] * geometry.stride[axis] + taps
    return np.where((places >= 0) & (places < geometry.image[axis]), places, -1).astype(np.int32)


def _written_by(geometry: Geometry, axis: int, cells: int) -> Table:
    """The reverse: for each cell of x, the cell of y that reads it through each tap, or -1."""
    reads = _read_by(geometry, axis, cells)
    table = np.full((geometry.image[axis], geometry.kernel[axis]), -1, np.int32)
    cell, tap = np.nonzero(reads >= 0)
    table[reads[cell, tap], tap] = cell
    return table
