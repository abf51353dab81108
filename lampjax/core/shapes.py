"""Checks of shapes and axes. They run while tracing and cost nothing at run time."""

import itertools
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from lampjax.core.errors import ShapeError

Shape: TypeAlias = tuple[int, ...]
#: One axis, several, or None for all of them.
Axes: TypeAlias = int | Sequence[int] | None


def is_symbolic(length: Any) -> bool:
    """Whether `length` is left open, as the batch size of an exported function is."""
    return jax.export.is_symbolic_dim(length)


def at_least(name: str, value: Any, least: int) -> int:
    """Checks that the argument `name` is an integer of at least `least`, and returns it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer but is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least} but is {value}.")
    return operator.index(value)


def as_shape(shape: int | Sequence[int]) -> Shape:
    lengths: Any = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(n if is_symbolic(n) else operator.index(n) for n in lengths)


def as_axis(axis: int, ndim: int) -> int:
    """Checks `axis` against the rank `ndim`, and returns it as a non-negative number."""
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"an axis is one integer, but got {axis!r}.")
    if not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {ndim}.")
    return axis % ndim


def as_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """The axes that `axis` names, as non-negative numbers in the order given. None is all axes."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(as_axis(a, ndim) for a in (axis if isinstance(axis, Sequence) else (axis,)))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axes {axis} name one axis twice.")
    return axes


def makes_all_pairs(column: Shape, vector: Shape) -> bool:
    """Whether shapes such as `(N, 1)` and `(N,)` would broadcast to all `(N, N)` pairs."""
    is_column = len(column) > len(vector) > 0 and column[-2:] == (vector[-1], 1)
    return is_column and vector[-1] not in (0, 1)


def all_pairs_complaint(column: Shape, vector: Shape) -> str:
    return (
        f"shapes {column} and {vector} would broadcast to all pairs. To pair them one to one, "
        "squeeze the last axis of the first: a.squeeze(-1). For all pairs, give the second the "
        "same rank: b[None]."
    )


def check_broadcast(*arrays: Any) -> Shape:
    """The shape that `arrays` broadcast to. Raises ShapeError if they do not."""
    shapes = [jnp.shape(array) for array in arrays]
    try:
        return jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast.") from None


def check_features(*arrays: Any) -> Shape:
    """Like `check_broadcast`, for an op that matches up the features of its arguments.

    It also refuses to broadcast a column `(N, 1)` against a vector `(M,)`, whatever their lengths.
    """
    for a, b in itertools.permutations(dict.fromkeys(map(jnp.shape, arrays)), 2):
        if len(a) > len(b) > 0 and a[-1] == 1 != b[-1]:
            raise ShapeError(all_pairs_complaint(a, b))
    return check_broadcast(*arrays)


def broadcast_to(x: jax.Array, shape: Shape, name: str) -> jax.Array:
    """Broadcasts `x` to `shape`. If it cannot, the error calls the argument `name`."""
    if x.ndim > len(shape) or any(
        got not in (1, want) for got, want in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError(f"{name} has shape {x.shape}, which does not broadcast to {shape}.")
    return jnp.broadcast_to(x, shape)


def along(vector: jax.Array, axis: int, ndim: int) -> jax.Array:
    """Reshapes `vector` to rank `ndim`, with its elements along `axis`, ready to broadcast."""
    return jnp.expand_dims(vector, [i for i in range(ndim) if i != axis])


def check_shape(
    shape: Shape, pattern: Sequence[int | EllipsisType | None], name: str | None = None
) -> None:
    """Raises unless `shape` fits `pattern`: None is any length, and `...` any number of axes."""
    full = list(pattern)
    if full.count(...) > 1:
        raise ValueError("a shape pattern takes at most one '...'.")
    if ... in full:
        at = full.index(...)
        full[at : at + 1] = [None] * (len(shape) - len(full) + 1)
    if len(full) != len(shape) or any(
        want is not None and want != got for want, got in zip(full, shape, strict=True)
    ):
        wanted = ", ".join("..." if length is ... else str(length) for length in pattern)
        subject = f" for {name}" if name else ""
        raise ShapeError(f"expected shape ({wanted}){subject} but got {shape}.")


def power_of_two_within(most: float) -> int:
    """The largest power of two that is at most `most`, or 1."""
    return 1 << max(int(most).bit_length() - 1, 0)
