"""Ops that cut a regular part out of a tensor. A position out of range is never clamped."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import to_array
from lampjax.core.errors import ShapeError
from lampjax.core.op import Source, Tensor, op
from lampjax.core.shapes import as_axis, as_shape
from lampjax.core.storage import TensorLike
from lampjax.ops.checks import check_count
from lampjax.ops.gathering import take

if TYPE_CHECKING:
    from lampjax.variable import Variable

_ALL = builtins.slice(None)


def _check_position(name: str, value: object, low: int, high: int, size: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is one int that is known while tracing, but got {value!r}.")
    if not low <= value <= high:
        raise IndexError(f"{name} {value} is out of range for size {size}.")
    return value


def _checked_slice(size: int, start: int | None, stop: int | None, step: int = 1) -> builtins.slice:
    if start is not None:
        _check_position("start", start, -size, size if step > 0 else size - 1, size)
    if stop is not None:
        _check_position("stop", stop, -size, size, size)
    return builtins.slice(start, stop, step)


def _check_traced_position(name: str, value: Array) -> Array:
    if value.ndim or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} is one int, but got {value.dtype}{value.shape}.")
    return value


# Ops that take positions are not jitted, because each new position would cause a recompilation.
@op(jit=False)
def select(x: Source, axis: int, index: int) -> Array:
    """Reads the slice at one position along an axis.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis to read along.
        index: The position, one int, which may be traced. A negative one counts from the end.

    Returns:
        A tensor with the shape of `x` without `axis`.

    Raises:
        IndexError: If the position is out of range. For a traced position, plain `jax.jit` cannot
            raise, and gives NaN instead.

    Examples:
        >>> lj.select([[1, 2], [3, 4]], 1, -1).tolist()
        [2, 4]
    """
    axis = as_axis(axis, x.ndim)
    if isinstance(index, jax.Array):
        return take(x, _check_traced_position("index", index), axis, "select")
    size = x.shape[axis]
    return x[(_ALL,) * axis + (_check_position("index", index, -size, size - 1, size),)]


@op(jit=False)
def slice(x: Source, axis: int, start: int, length: int = 1) -> Array:
    """Reads a run of consecutive entries along an axis.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis to read along.
        start: The first position. It cannot be negative, and may be traced.
        length: The number of entries. -1 reads to the end, -2 stops one short of the end, and so
            on. With a traced `start`, it cannot be negative.

    Returns:
        A tensor with the shape of `x`, except along `axis`.

    Raises:
        IndexError: If the run does not lie within the axis. For a traced `start`, plain `jax.jit`
            cannot raise, and gives NaN instead.

    Examples:
        >>> lj.slice([1, 2, 3, 4], 0, 1, -2).tolist()
        [2, 3]
    """
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(start, jax.Array):
        starts = size - _check_position("with a traced start, length", length, 0, size, size) + 1
        safe, valid = check_index(_check_traced_position("start", start), starts, "slice", "start")
        return poison(lax.dynamic_slice_in_dim(to_array(x), safe, length, axis), valid)
    left = size - _check_position("start", start, 0, size, size)
    _check_position(f"from start {start}, length", length, -left - 1, left, size)
    stop = start + length if length >= 0 else size + length + 1
    return x[(_ALL,) * axis + (builtins.slice(start, stop),)]


@op(jit=False)
def pick_range(x: Source, start: int, stop: int, axis: int = -1) -> Array:
    """Reads the entries `start:stop` along an axis.

    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: A tensor of any shape and dtype.
        start: The first position. A negative one counts from the end.
        stop: The position after the last. A negative one counts from the end.
        axis: The axis to read along.

    Returns:
        A tensor with the shape of `x`, except along `axis`.

    Raises:
        IndexError: If `start` or `stop` is out of range. Unlike in a Python slice, it is not
            clamped.

    Examples:
        >>> lj.pick_range([1, 2, 3, 4], 1, -1).tolist()
        [2, 3]
    """
    axis = as_axis(axis, x.ndim)
    return x[(_ALL,) * axis + (_checked_slice(x.shape[axis], start, stop),)]


@op(jit=False)
def strided_select(
    x: Source, strides: Sequence[int], start: Sequence[int] = (), stop: Sequence[int] = ()
) -> Array:
    """Reads the entries `start[i]:stop[i]:strides[i]` along each axis `i`.

    Each list may be shorter than the number of axes, and then leaves the later axes unrestricted.
    Of a large NumPy array or a mapped file, only the part that is read is copied.

    Args:
        x: A tensor of any shape and dtype.
        strides: The step along each axis. A negative step goes backwards.
        start: The first position along each axis.
        stop: The position along each axis at which to stop, which is excluded.

    Returns:
        A tensor with as many axes as `x`.

    Raises:
        IndexError: If a start or a stop is out of range. Unlike in a Python slice, it is not
            clamped.
        ValueError: If a step is 0.

    Examples:
        >>> lj.strided_select([0, 1, 2, 3, 4], [2], start=[1]).tolist()
        [1, 3]
    """
    lists = [as_shape(entries) for entries in (start, stop, strides)]
    if max(map(len, lists)) > x.ndim:
        raise ShapeError("strides, start and stop take at most one entry for each axis.")
    if 0 in lists[-1]:
        raise ValueError("a stride cannot be 0.")
    axes = itertools.zip_longest(x.shape, *lists)
    return x[
        tuple(_checked_slice(size, first, last, step or 1) for size, first, last, step in axes)
    ]


def split(x: TensorLike, parts: int, axis: int = 0) -> "tuple[Variable, ...]":
    """Cuts a tensor into parts of equal length.

    Args:
        x: A tensor of any shape and dtype.
        parts: The number of parts, and not the length of each.
        axis: The axis to cut along.

    Returns:
        A tuple of `parts` tensors.

    Raises:
        ShapeError: If `parts` does not divide the length of the axis.

    Examples:
        >>> [part.tolist() for part in lj.split([1, 2, 3, 4], 2)]
        [[1, 2], [3, 4]]
    """
    first = _part(x, parts, axis, 0)
    return first, *(_part(x, parts, axis, i) for i in range(1, parts))


@op(jit=False, name="split")
def _part(x: Source, parts: int, axis: int, i: int) -> Array:
    axis = as_axis(axis, x.ndim)
    length, surplus = divmod(x.shape[axis], check_count("parts", parts, 1))
    if surplus:
        raise ShapeError(f"length {x.shape[axis]} does not divide into {parts} equal parts.")
    return x[(_ALL,) * axis + (builtins.slice(i * length, (i + 1) * length),)]


@op(widen=True)
def as_strided(
    x: Tensor, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
) -> Array:
    """Reads a tensor at regular steps through its flattened entries.

    `out[i, j, ...]` is the entry of the flattened `x` at
    `offset + i * strides[0] + j * strides[1] + ...`.

    Args:
        x: A tensor of any shape and dtype.
        shape: The shape of the result.
        strides: The step for each axis of the result, in entries and not bytes. A step may be 0, or
            make entries overlap. None means row-major order.
        offset: The position of the first entry.

    Returns:
        A tensor of that shape.

    Raises:
        IndexError: If a position lies outside `x`.

    Examples:
        >>> lj.as_strided([1, 2, 3], (2, 2), (1, 1)).tolist()
        [[1, 2], [2, 3]]
    """
    shape = tuple(check_count("a length", n) for n in as_shape(shape))
    if strides is None:
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    strides = as_shape(strides)
    if len(strides) != len(shape):
        raise ShapeError(f"shape {shape} needs {len(shape)} strides, but got {strides}.")
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    for side in (min, max):
        extreme = offset + sum(side(reach, 0) for reach in reaches)
        _check_position("position", extreme, 0, x.size - 1, x.size)
    steps = (lax.broadcasted_iota(int, shape, i) * stride for i, stride in enumerate(strides))
    return x.ravel()[offset + sum(steps)]
