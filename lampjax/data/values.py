"""Joining the values of many nodes into flat arrays, with errors that name the example."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.core.types import NumpyArray, PyTree
from lampjax.data.epochs import Rows
from lampjax.data.fields import with_dicts


def is_single(x: object) -> bool:
    """Whether `x` counts as one leaf of a value, and not as a container of several.

    A list is one tensor. A Tree or a Graph is a leaf too, so that the error is about it as a whole.
    """
    return isinstance(x, list) or hasattr(type(x), "batched_by")


def joined(values: Sequence[PyTree], place: Callable[[int], str], *, have_rows: bool) -> PyTree:
    """Joins pytrees of the same structure leaf by leaf.

    The leaves are stacked, or if they `have_rows`, concatenated. `place(i)` describes value `i` for
    an error message.
    """
    first: Any = jax.tree.structure(with_dicts(values[0]), is_single)
    columns: list[list[NumpyArray]] = [[] for _ in range(first.num_leaves)]
    for i, value in enumerate(values):
        parts, structure = jax.tree.flatten(with_dicts(value), is_single)
        if structure != first:
            raise ValueError(
                f"{place(i)} has the form {_form(structure)}, but {place(0)} has {_form(first)}."
            )
        try:
            for column, part in zip(columns, parts, strict=True):
                column.append(to_numpy(part))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{place(i)}: {error}") from None
    return first.unflatten(_column(column, place, have_rows) for column in columns)


def _form(structure: Any) -> str:
    return repr(structure.unflatten(["*"] * structure.num_leaves)).replace("'*'", "array")


def _column(arrays: list[NumpyArray], place: Callable[[int], str], have_rows: bool) -> NumpyArray:
    # An empty list has no dtype or shape of its own, and must not turn ids into floats.
    kept = [i for i, x in enumerate(arrays) if not have_rows or len(x)] or [0]
    model = arrays[kept[0]]
    for i in kept:
        if arrays[i].shape[have_rows:] != model.shape[have_rows:]:
            raise ShapeError(
                f"{place(i)} has shape {arrays[i].shape}, but {place(kept[0])} has {model.shape}."
                + " Only the first axis may vary." * have_rows
            )
    parts = [arrays[i] for i in kept]
    return narrow(np.concatenate(parts) if have_rows else np.array(parts))


def joined_ranges(starts: Rows, counts: Rows) -> Rows:
    """Concatenates the ranges from `starts[i]` to `starts[i] + counts[i]`."""
    return np.repeat(starts - offsets(counts), counts) + np.arange(counts.sum())


def offsets(counts: Rows) -> Rows:
    """The offset at which each range starts, if ranges of the lengths `counts` lie end to end."""
    return np.cumsum(counts) - counts


def padded_to(x: NumpyArray, length: int, filler: Any) -> NumpyArray:
    """Pads the vector `x` to `length` with `filler`."""
    return np.concatenate([x, np.broadcast_to(filler, length - len(x))]).astype(x.dtype)
