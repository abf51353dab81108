"""Following each NaN and infinity from where it began, entry by entry.

No primitive needs a rule of its own. To learn which spoiled input reaches which output, the
primitive is run again with the other spoiled inputs replaced by an ordinary number.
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
#: The label of a finite entry, and of a spoiled one that no input accounts for.
FINITE, NEW = 0, -1


class Labelled(NamedTuple):
    array: Any
    #: For each entry, the number of its Origin. None if all are finite.
    labels: Labels | None = None


@dataclasses.dataclass
class Origin:
    """Where a non-finite entry began."""

    #: "NaN", "inf" or "-inf".
    kind: str
    #: The op that made it or, for one that came in from outside, that read it first.
    location: Location | None
    #: A sentence of facts; for one that came in from outside, where it was.
    description: str
    #: The primitive that made it. None if it came in from outside.
    primitive: str | None = None
    #: An infinity that was put there on purpose, to be discarded later.
    is_mask: bool = False
    #: The mask that `primitive` turned into NaN.
    mask: "Origin | None" = None
    #: Whether it has passed through the backward pass of a gradient.
    backward: bool = False


def non_finite(array: Any) -> npt.NDArray[np.bool_] | None:
    """Which entries are NaN or infinite; None if there is none."""
    inexact = isinstance(array, float | complex) or (
        hasattr(array, "dtype") and jnp.issubdtype(array.dtype, np.inexact)
    )
    if not inexact:
        return None
    finite = np.isfinite(np.asarray(array))
    return None if finite.all() else np.asarray(~finite)


def by_kind(array: Any, among: NumpyArray) -> dict[str, npt.NDArray[np.bool_]]:
    """The non-finite entries `among`, as NaN, inf and -inf."""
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
    """`results`, which `run` gave, with each spoiled entry put down to one of `causes` or FRESH.

    Where several causes would do, the first wins.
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
        # Some functions have a pole at 1, and some have no value at 0.5.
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
        for cause in causes:  # What is left took two causes, as inf - inf does.
            if left.any():
                reached = left & ~np.isfinite(np.asarray(with_only(cause)[i]))
                labels[reached], left = cause, left & ~reached
        labels[left] = causes[0] if causes else NEW
        return labels

    return [Labelled(result, labelled(i)) for i, result in enumerate(results)]


def _with_replaced(value: Labelled, causes: Collection[int], stand_in: float) -> Any:
    if value.labels is None:
        return value.array
    replaced = np.array(value.array)
    replaced[np.isin(value.labels, list(causes))] = stand_in
    return replaced
