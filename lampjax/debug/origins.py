"""Tracks where each NaN and infinity began, element by element.

Each non-finite element has a *label*, which is the number of its Origin. No primitive needs its own
rule for propagating labels. To learn which non-finite input causes which output, the primitive is
run again with the other non-finite inputs replaced by an ordinary number.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax.core.types import NumpyArray
from lampjax.debug.sites import Location

Labels = npt.NDArray[np.int32]
#: The label of a finite element, and the label of a non-finite element that no input explains.
FINITE, NEW = 0, -1


class Labelled(NamedTuple):
    """An array, with the origin of each of its non-finite elements."""

    array: Any
    #: The label of each element. None if all the elements are finite.
    labels: Labels | None = None


@dataclasses.dataclass
class Origin:
    """Where a non-finite entry began."""

    #: "NaN", "inf" or "-inf".
    kind: str
    #: The location of the op that produced the value or, for a non-finite input or constant, of the
    #: first op to read it.
    location: Location | None
    #: For the report: the primitive and its operands' ranges, or the input's name and position.
    description: str
    #: The primitive that produced the value. None for an input or a constant.
    primitive: str | None = None
    #: Whether the value is assumed to be a deliberate infinity, such as an attention mask's -inf.
    is_mask: bool = False
    #: If `primitive` turned a mask's infinity into NaN, the Origin of that mask.
    mask: "Origin | None" = None
    #: Whether the non-finite value has passed through the backward pass of a gradient.
    backward: bool = False


def non_finite(array: Any) -> npt.NDArray[np.bool_] | None:
    """A mask of the elements that are NaN or infinite, or None if there are none."""
    inexact = isinstance(array, float | complex) or (
        hasattr(array, "dtype") and jnp.issubdtype(array.dtype, np.inexact)
    )
    if not inexact:
        return None
    finite = np.isfinite(np.asarray(array))
    return None if finite.all() else np.asarray(~finite)


def by_kind(array: Any, among: NumpyArray) -> dict[str, npt.NDArray[np.bool_]]:
    """Splits the mask `among`, of non-finite elements, into masks for NaN, inf and -inf."""
    array = np.asarray(array)
    nan, below = np.isnan(array), array == -np.inf
    kinds = {"NaN": among & nan, "inf": among & ~nan & ~below, "-inf": among & below}
    return {kind: entries for kind, entries in kinds.items() if entries.any()}


def labels_in(values: Sequence[Labelled]) -> set[int]:
    found: set[int] = set()
    for value in values:
        if value.labels is not None:
            found.update(np.flatnonzero(np.bincount(value.labels.ravel())).tolist())
    return found - {FINITE}


def propagate_labels(
    run: Callable[[list[Any]], Sequence[Any]],
    operands: Sequence[Labelled],
    results: Sequence[Any],
    causes: Sequence[int],
) -> list[Labelled]:
    """Labels each non-finite element of `results` with one of the labels `causes`, or with NEW.

    `results` is what `run` gave for the operands' arrays. If several causes explain an element, the
    first is used.
    """

    @functools.cache
    def with_only(cause: int, stand_in: float = 1.0) -> Sequence[Any]:
        others = [other for other in causes if other != cause]
        return (
            run([_with_replaced(value, others, stand_in) for value in operands])
            if others
            else results
        )

    def labelled(i: int) -> Labels | None:
        left = non_finite(results[i])
        if left is None:
            return None
        # An element is NEW if it stays non-finite after all non-finite inputs are replaced by a
        # finite number. Try both 1 and 0.5, because some functions have a pole at 1 and others are
        # undefined at 0.5.
        new = left & ~np.isfinite(np.asarray(with_only(FINITE)[i]))
        if new.any():
            new = new & ~np.isfinite(np.asarray(with_only(FINITE, 0.5)[i]))
        labels = np.where(new, NEW, FINITE).astype(np.int32)
        left = left & ~new
        is_nan = np.isnan(np.asarray(results[i]))
        for cause in causes:
            if left.any():
                alone = np.asarray(with_only(cause)[i])
                reached = left & np.where(is_nan, np.isnan(alone), np.isinf(alone))
                labels[reached], left = cause, left & ~reached
        for cause in causes:
            # The remaining elements needed two causes together, as `inf - inf` does.
            if left.any():
                reached = left & ~np.isfinite(np.asarray(with_only(cause)[i]))
                labels[reached], left = cause, left & ~reached
        labels[left] = causes[0] if causes else NEW
        return labels

    return [Labelled(result, labelled(i)) for i, result in enumerate(results)]


def _with_replaced(value: Labelled, causes: Collection[int], stand_in: float) -> Any:
    """The array, with `stand_in` in place of the elements that have one of these labels."""
    if value.labels is None:
        return value.array
    replaced = np.array(value.array)
    replaced[np.isin(value.labels, list(causes))] = stand_in
    return replaced
