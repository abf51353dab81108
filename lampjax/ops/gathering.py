"""Ops that read entries by index. An index out of range raises, or under `jax.jit` gives NaN."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import is_half, to_array, widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Index, Source, Tensor, op
from lampjax.core.shapes import as_axis, broadcast_to
from lampjax.core.types import NumpyArray, PyTree
from lampjax.kernels import look_up, take_rows


def clipped_rows(table: Array, ids: Array) -> Array:
    """Reads rows `ids` (N,) of a large table, unchecked. An id past the end gets the last row."""
    return take_rows(True, table, ids)


def gathered(read: Callable[[Array, PyTree], Array], x: Array, indices: PyTree) -> Array:
    """`read(x, indices)`, with a gradient that sums over repeated indices in at least float32.

    Only the gradient is widened, so the forward pass touches just the entries that it reads.
    """
    if not is_half(x.dtype):
        return read(x, indices)

    @jax.custom_jvp
    def narrow_read(x: Array, indices: PyTree) -> Array:
        return read(x, indices)

    @narrow_read.defjvp
    def _(primals: tuple[Array, PyTree], tangents: tuple[Array, PyTree]) -> tuple[Array, Array]:
        result = narrow_read(*primals)
        return result, read(widened(tangents[0]), primals[1]).astype(result.dtype)

    return narrow_read(x, indices)


def _rows(table: Array, ids: Array) -> Array:
    return gathered(functools.partial(take_rows, False), table, ids)


def take(
    x: Array | NumpyArray,
    index: Array,
    axis: int,
    name: str,
    noun: str = "index",
    *,
    from_end: bool = True,
) -> Array:
    """The slices of x at `index`, whose axes replace `axis`. x may be a NumPy array."""
    safe, valid = check_index(index, x.shape[axis], name, noun, from_end=from_end)
    if isinstance(x, np.ndarray) and not isinstance(safe, jax.core.Tracer):
        place: Any = (slice(None),) * axis + (np.asarray(safe),)
        return to_array(x[place])
    if axis == 0:
        return look_up(_rows, to_array(x), safe, valid)
    result = gathered(functools.partial(jnp.take, axis=axis, mode="clip"), to_array(x), safe)
    return poison(result, valid.reshape(valid.shape + (1,) * (x.ndim - axis - 1)))


def as_vector(index: Array) -> Array:
    if index.ndim > 1:
        raise ShapeError(f"index must be a vector, but has shape {index.shape}.")
    return index.ravel()


@op
def lookup(table: Source, ids: Index) -> Array:
    """Reads the rows of a table that the ids name, as `table[ids]` does.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        table: The table, of shape `(rows, ...)`.
        ids: Integers of any shape, each from 0 to `rows - 1`. An id cannot count from the end.

    Returns:
        One row for each id, of shape `ids.shape + table.shape[1:]`.

    Raises:
        IndexError: If an id is out of range. Plain `jax.jit` cannot raise, and gives NaN instead,
            or for integers the value furthest from zero.

    Examples:
        >>> lj.lookup([[1.0, 2.0], [3.0, 4.0]], [1, 1, 0]).tolist()
        [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    return take(table, ids, as_axis(0, table.ndim), "lookup", "id", from_end=False)


@op
def index_select(x: Source, axis: int, index: Index) -> Array:
    """Reads the slices at the given positions along an axis.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis to read along.
        index: A vector of positions. They may repeat, and a negative one counts from the end.

    Returns:
        A tensor with the shape of `x`, except that `axis` has the length of `index`.

    Raises:
        IndexError: If a position is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.index_select([[1, 2, 3]], 1, [-1, 0]).tolist()
        [[3, 1]]
    """
    return take(x, as_vector(index), as_axis(axis, x.ndim), "index_select")


@op
def select_rows(x: Source, index: Index) -> Array:
    """Reads the given rows of a matrix, or of each matrix in a batch.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: Matrices, of shape `(..., n, m)`.
        index: Row numbers, of shape `(k,)`. A negative one counts from the end.

    Returns:
        A tensor of shape `(..., k, m)`.

    Raises:
        IndexError: If a row number is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.select_rows([[1, 2], [3, 4]], [1]).tolist()
        [[3, 4]]
    """
    return take(x, as_vector(index), as_axis(-2, x.ndim), "select_rows")


@op
def select_cols(x: Source, index: Index) -> Array:
    """Reads the given columns of a matrix, or of each matrix in a batch.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: Matrices, of shape `(..., n, m)`.
        index: Column numbers, of shape `(k,)`. A negative one counts from the end.

    Returns:
        A tensor of shape `(..., n, k)`.

    Raises:
        IndexError: If a column number is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.select_cols([[1, 2], [3, 4]], [1]).tolist()
        [[2], [4]]
    """
    return take(x, as_vector(index), as_axis(-1, x.ndim), "select_cols")


@op
def pick(x: Tensor, index: Index, axis: int = -1) -> Array:
    """Picks one entry from each vector along an axis, such as the score of each example's label.

    Args:
        x: A tensor of any shape and dtype.
        index: Integers that broadcast to the shape of `x` without `axis`. A Python int may be
            negative, to count from the end. A tensor is taken to hold labels, which may not be.
        axis: The axis to pick along.

    Returns:
        A tensor with the shape of `x` without `axis`.

    Raises:
        IndexError: If an index is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.pick([[1, 2], [3, 4]], [1, 0]).tolist()
        [2, 3]
    """
    axis = as_axis(axis, x.ndim)
    is_position = not index.ndim and index.weak_type
    index = broadcast_to(index, x.shape[:axis] + x.shape[axis + 1 :], "index")
    safe, valid = check_index(index, x.shape[axis], "pick", from_end=is_position)
    picked = jnp.take_along_axis(x, jnp.expand_dims(safe, axis), axis, mode="clip")
    return poison(picked.squeeze(axis), valid)
