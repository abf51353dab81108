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
from lampjax.kernels import look_up, take_rows


def clipped_rows(table: Array, ids: Array) -> Array:
    """Rows ids (N,) of a large table, unchecked: one beyond the end gets the last row."""
    return take_rows(True, table, ids)


def gathered(read: Callable[[Array, Any], Array], x: Array, indices: Any) -> Array:
    """`read(x, indices)`, whose gradient adds up repeated indices in at least float32.

    Only the gradient is widened: the forward pass touches no more of x than it reads.
    """
    if not is_half(x.dtype):
        return read(x, indices)

    @jax.custom_jvp
    def narrow_read(x: Array, indices: Any) -> Array:
        return read(x, indices)

    @narrow_read.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        result = narrow_read(*primals)
        return result, read(widened(tangents[0]), primals[1]).astype(result.dtype)

    return narrow_read(x, indices)


def _rows(table: Array, ids: Array) -> Array:
    return gathered(functools.partial(take_rows, False), table, ids)


def take(
    x: Any, index: Array, axis: int, name: str, noun: str = "index", *, from_end: bool = True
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
    """table[ids], of shape ids.shape + table.shape[1:]. An id is never negative.

    >>> lj.lookup([[1.0, 2.0], [3.0, 4.0]], [1, 1, 0]).tolist()
    [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    return take(table, ids, as_axis(0, table.ndim), "lookup", "id", from_end=False)


@op
def index_select(x: Source, axis: int, index: Index) -> Array:
    """The slices at the positions in the vector `index`. `axis` takes its length.

    >>> lj.index_select([[1, 2, 3]], 1, [-1, 0]).tolist()
    [[3, 1]]
    """
    return take(x, as_vector(index), as_axis(axis, x.ndim), "index_select")


@op
def select_rows(x: Source, index: Index) -> Array:
    """The rows listed in `index`: (..., n, m) and (k,) give (..., k, m).

    >>> lj.select_rows([[1, 2], [3, 4]], [1]).tolist()
    [[3, 4]]
    """
    return take(x, as_vector(index), as_axis(-2, x.ndim), "select_rows")


@op
def select_cols(x: Source, index: Index) -> Array:
    """The columns listed in `index`: (..., n, m) and (k,) give (..., n, k).

    >>> lj.select_cols([[1, 2], [3, 4]], [1]).tolist()
    [[2], [4]]
    """
    return take(x, as_vector(index), as_axis(-1, x.ndim), "select_cols")


@op
def pick(x: Tensor, index: Index, axis: int = -1) -> Array:
    """One entry along `axis` for each other position. `index` broadcasts to x less that axis.

    A Python int may count from the end. A tensor holds labels, which may not.

    >>> lj.pick([[1, 2], [3, 4]], [1, 0]).tolist()
    [2, 3]
    """
    axis = as_axis(axis, x.ndim)
    is_position = not index.ndim and index.weak_type
    index = broadcast_to(index, x.shape[:axis] + x.shape[axis + 1 :], "index")
    safe, valid = check_index(index, x.shape[axis], "pick", from_end=is_position)
    picked = jnp.take_along_axis(x, jnp.expand_dims(safe, axis), axis, mode="clip")
    return poison(picked.squeeze(axis), valid)
