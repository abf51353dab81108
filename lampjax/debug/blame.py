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

from lampjax.debug.sites import Place

Labels = npt.NDArray[np.int32]
#: The label of a finite entry, and of a spoiled one that no input accounts for.
FINE, FRESH = 0, -1


class Value(NamedTuple):
    array: Any
    #: For each entry, the number of its Origin. None if all are finite.
    blame: Labels | None = None


@dataclasses.dataclass
class Origin:
    """Where a non-finite entry began."""

    #: "NaN", "inf" or "-inf".
    kind: str
    #: The op that made it or, for one that came in from outside, that read it first.
    place: Place | None
    #: A sentence of facts; for one that came in from outside, where it was.
    facts: str
    #: The primitive that made it. None if it came in from outside.
    primitive: str | None = None
    #: An infinity that was put there on purpose, to be discarded later.
    is_mask: bool = False
    #: The mask that `primitive` turned into NaN.
    mask: "Origin | None" = None
    #: Whether it has passed through the backward pass of a gradient.
    backward: bool = False


def spoiled(array: Any) -> npt.NDArray[np.bool_] | None:
    """Which entries are NaN or infinite; None if there is none."""
    inexact = isinstance(array, float | complex) or (
        hasattr(array, "dtype") and jnp.issubdtype(array.dtype, np.inexact)
    )
    if not inexact:
        return None
    finite = np.isfinite(np.asarray(array))
    return None if finite.all() else np.asarray(~finite)


def by_kind(array: Any, among: Any) -> dict[str, npt.NDArray[np.bool_]]:
    """The non-finite entries `among`, as NaN, inf and -inf."""
    array = np.asarray(array)
    nan, below = np.isnan(array), array == -np.inf
    kinds = {"NaN": among & nan, "inf": among & ~nan & ~below, "-inf": among & below}
    return {kind: entries for kind, entries in kinds.items() if entries.any()}


def labels_in(values: Sequence[Value]) -> set[int]:
    found: set[int] = set()
    for value in values:
        if value.blame is not None:
            found.update(np.flatnonzero(np.bincount(value.blame.ravel())).tolist())
    return found - {FINE}


def spread(
    run: Callable[[list[Any]], Sequence[Any]],
    operands: Sequence[Value],
    results: Sequence[Any],
    causes: Sequence[int],
) -> list[Value]:
    """`results`, which `run` gave, with each spoiled entry put down to one of `causes` or FRESH.

    Where several causes would do, the first wins.
    """

    @functools.cache
    def with_only(cause: int, stand_in: float = 1.0) -> Sequence[Any]:
        others = [other for other in causes if other != cause]
        return run([_cured(value, others, stand_in) for value in operands]) if others else results

    def labelled(i: int) -> Labels | None:
        left = spoiled(results[i])
        if left is None:
            return None
        # Some functions have a pole at 1, and some have no value at 0.5.
        fresh = left & ~np.isfinite(np.asarray(with_only(FINE)[i]))
        if fresh.any():
            fresh = fresh & ~np.isfinite(np.asarray(with_only(FINE, 0.5)[i]))
        labels = np.where(fresh, FRESH, FINE).astype(np.int32)
        left = left & ~fresh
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
        labels[left] = causes[0] if causes else FRESH
        return labels

    return [Value(result, labelled(i)) for i, result in enumerate(results)]


def _cured(value: Value, causes: Collection[int], stand_in: float) -> Any:
    if value.blame is None:
        return value.array
    cured = np.array(value.array)
    cured[np.isin(value.blame, list(causes))] = stand_in
    return cured
