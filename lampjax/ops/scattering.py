"""Ops that write entries by index. An index out of range raises, or under `jax.jit` gives NaN."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import as_dtype, at_run_time
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Inexact, Tensor, op
from lampjax.core.shapes import along, as_axis, as_shape, check_shape
from lampjax.kernels import sums_by_index
from lampjax.kernels.reference.sums import empty_totals
from lampjax.ops.checks import as_fill, check_count, require
from lampjax.ops.gathering import as_vector


@op(widen="later")
def index_add(x: Tensor, index: Index, axis: int, size: int) -> Array:
    """Sums the slices of `x` by destination, as `out[index[i]] += x[i]` along an axis.

    The result starts as zeros.

    Args:
        x: A tensor of any shape and dtype.
        index: A vector with the destination of each slice of `x`, from 0 to `size - 1`.
        axis: The axis along which the slices lie.
        size: The length of that axis in the result.

    Returns:
        A tensor with the shape of `x`, except that `axis` has length `size`.

    Raises:
        IndexError: If a destination is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.index_add([1.0, 2.0, 3.0], [2, 0, 2], 0, 3).tolist()
        [2.0, 0.0, 4.0]
    """
    axis, index = as_axis(axis, x.ndim), as_vector(index)
    check_shape(index.shape, (x.shape[axis],), "index")
    size = check_count("size", size)
    return sums_by_index((axis, size), x, *check_index(index, size, "index_add"))


@op(widen=True)
def scatter_add(x: Tensor, index: Index, axis: int, size: int) -> Array:
    """Sums the entries of `x` by destination, with a separate destination for each entry.

    The result starts as zeros. For a matrix and axis 0, `out[index[i, j], j] += x[i, j]`. To move
    whole slices, use [`lj.index_add`][lj.index_add].

    Args:
        x: A tensor of any shape and dtype.
        index: The destination of each entry along `axis`, from 0 to `size - 1`, with the shape of
            `x`.
        axis: The axis along which the entries move.
        size: The length of that axis in the result.

    Returns:
        A tensor with the shape of `x`, except that `axis` has length `size`.

    Raises:
        IndexError: If a destination is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.scatter_add([[1.0, 2.0], [3.0, 4.0]], [[0, 1], [0, 0]], 0, 2).tolist()
        [[4.0, 4.0], [0.0, 2.0]]
    """
    axis = as_axis(axis, x.ndim)
    check_shape(index.shape, x.shape, "index")
    totals = empty_totals(x, axis, check_count("size", size))
    safe, valid = check_index(index, size, "scatter_add")
    places = [safe if i == axis else along(jnp.arange(n), i, x.ndim) for i, n in enumerate(x.shape)]
    x = poison(x.astype(totals.dtype), valid)
    if not isinstance(totals.size, int) or totals.size > jnp.iinfo(safe.dtype).max:
        return totals.at[tuple(places)].add(x)
    # Scattering with one flat index is faster than with an index for each axis. `at_run_time` keeps
    # XLA from constant-folding the flat index, which is as large as x and slow to fold.
    flat = at_run_time(sum(p * math.prod(totals.shape[i + 1 :]) for i, p in enumerate(places)))
    return totals.ravel().at[flat].add(x, wrap_negative_indices=False).reshape(totals.shape)


@op
def index_fill(x: Tensor, index: Index, axis: int, value: float) -> Array:
    """Replaces the slices at the given positions along an axis with a number.

    Args:
        x: A tensor of any shape and dtype.
        index: A vector of positions. A negative one counts from the end.
        axis: The axis along which the slices lie.
        value: The number to put in.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        IndexError: If a position is out of range. Plain `jax.jit` cannot raise, and gives NaN
            instead, or for integers the value furthest from zero.

    Examples:
        >>> lj.index_fill([1.0, 2.0, 3.0], [0, -1], 0, 9).tolist()
        [9.0, 2.0, 9.0]
    """
    axis = as_axis(axis, x.ndim)
    safe, valid = check_index(as_vector(index), x.shape[axis], "index_fill", from_end=True)
    listed = jnp.zeros(x.shape[axis], bool).at[safe].set(True)
    filled = jnp.where(along(listed, axis, x.ndim), as_fill(value, x.dtype), x)
    return poison(filled, valid.all())


@op
def one_hot(x: Index, num_classes: int, dtype: DTypeLike = "float32") -> Array:
    """Encodes each class number as a vector that is 1 at that class and 0 at the others.

    Args:
        x: Class numbers from 0 to `num_classes - 1`, of any shape `(...)`.
        num_classes: The length of each vector.
        dtype: The dtype of the result.

    Returns:
        A tensor of shape `(..., num_classes)`.

    Raises:
        IndexError: If a class is out of range. Plain `jax.jit` cannot raise, and gives NaN instead,
            or for integers the value furthest from zero.

    Examples:
        >>> lj.one_hot([2, 0], 3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    safe, valid = check_index(x, check_count("num_classes", num_classes), "one_hot", "class")
    hot = (safe[..., None] == jnp.arange(num_classes)) & valid[..., None]
    # The NaN is added and not multiplied: XLA rewrites a product with a mask as a select, which
    # would drop it.
    return hot.astype(as_dtype(dtype)) + poison(jnp.zeros((), dtype), valid[..., None])


@op
def sparse_input(values: Inexact, ids: Index, shape: Sequence[int], fill: float = 0.0) -> Array:
    """Builds a dense tensor from a few values and their positions.

    Args:
        values: The values. Integers are converted to floats.
        ids: The position of each value in the flattened result, in row-major order. They are
            distinct and not negative, and have the shape of `values`.
        shape: The shape of the result.
        fill: The number at all other positions.

    Returns:
        A tensor of that shape.

    Raises:
        IndexError: If an id is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.
        ValueError: If an id is listed twice.

    Examples:
        >>> lj.sparse_input([5.0, 7.0], [3, 0], (2, 2)).tolist()
        [[7.0, 0.0], [0.0, 5.0]]
    """
    shape = tuple(check_count("a length", n) for n in as_shape(shape))
    check_shape(values.shape, ids.shape, "values")
    safe, valid = check_index(ids.ravel(), math.prod(shape), "sparse_input", "id")
    ordered = jnp.sort(ids.ravel())
    distinct = require(ordered[1:] != ordered[:-1], "sparse_input", "an id is listed twice.")
    flat = jnp.full(math.prod(shape), as_fill(fill, values.dtype)).at[safe].set(values.ravel())
    return poison(flat.reshape(shape), valid.all() & distinct.all())


@op(widen=True, name="pool")
def pool_nodes(x: Floats, owners: Index, counts: Index, kind: str) -> Array:
    """Reduces `x` (nodes, ...) over the nodes of each example.

    `owners` has each node's example, or -1 for padding, and `counts` each example's number of
    nodes.
    """
    if kind not in ("mean", "sum", "max"):
        raise ValueError(f'the kind is "mean", "sum" or "max", not {kind!r}.')
    if x.shape[:1] != owners.shape:
        raise ShapeError(f"x needs a row for each of the {len(owners)} nodes, padding included.")
    owners, counts = jnp.where(owners < 0, len(counts), owners), along(counts, 0, x.ndim)
    # Padding nodes are collected in an extra row, which is then dropped.
    if kind == "max":
        return jnp.where(counts > 0, jax.ops.segment_max(x, owners, len(counts) + 1)[:-1], 0)
    total = jax.ops.segment_sum(x, owners, len(counts) + 1)[:-1]
    return total if kind == "sum" else total / jnp.maximum(counts, 1).astype(x.dtype)
