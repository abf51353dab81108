"""The values of many nodes, laid end to end, and refused by example where they differ."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.data.epochs import Rows
from lampjax.data.fields import with_dicts


def is_single(x: object) -> bool:
    """Tuples and dicts hold several tensors. A list is one, and a Graph is refused as a whole."""
    return isinstance(x, list) or hasattr(type(x), "batched_by")


def joined(values: Sequence[Any], place: Callable[[int], str], *, have_rows: bool) -> Any:
    """Pytrees of one form as one pytree, with each stacked or, if they `have_rows`, concatenated.

    `place(i)` says in an error which value is meant.
    """
    first: Any = jax.tree.structure(with_dicts(values[0]), is_single)
    columns: list[list[npt.NDArray[Any]]] = [[] for _ in range(first.num_leaves)]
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


def _column(
    arrays: list[npt.NDArray[Any]], place: Callable[[int], str], have_rows: bool
) -> npt.NDArray[Any]:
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


def spans(starts: Rows, counts: Rows) -> Rows:
    """The ranges that begin at `starts` and have `counts` numbers, one after another."""
    return np.repeat(starts - firsts(counts), counts) + np.arange(counts.sum())


def firsts(counts: Rows) -> Rows:
    """Where each of some ranges begins, if they lie end to end."""
    return np.cumsum(counts) - counts


def filled(x: npt.NDArray[Any], length: int, filler: Any) -> npt.NDArray[Any]:
    """A vector, lengthened with `filler`."""
    return np.concatenate([x, np.broadcast_to(filler, length - len(x))]).astype(x.dtype)
