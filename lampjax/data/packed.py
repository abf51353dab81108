"""Texts of different lengths, laid side by side in rows of one length."""

import bisect
import collections
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.shapes import at_least
from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Epochs, Gather, Rows
from lampjax.data.fields import check_aligned
from lampjax.data.ragged import Field, fields_of

#: Rows mix long and short texts, unless that raises the number of batches by more than this share.
_COST_OF_MIXING = 0.01


class Packed(Epochs):
    """Packs several whole texts into each row of a batch, so that little of it is padding.

    Each batch is `(*fields, segments)`, all of shape `(size, length)`. `segments` numbers the texts
    of each row from 1, with 0 for padding. `model.loss`, the attention layers and
    [`lj.attention`][lj.attention] take it, and keep the texts apart.

    An epoch has each text once, and every epoch has the same number of batches. The texts are
    chosen to fill the rows, so they lose their order even without `shuffle`.

    Args:
        fields: A tuple of fields, such as the ids and the labels. Each is a list with one sequence
            for each text, which has one value for each token.
        length: The number of tokens in a row. No text may be longer.
        size: The number of rows in a batch.
        pad: The padding value of each field. The default is 0 for all.
        shuffle: Whether each epoch groups the rows into new batches, and exchanges texts of equal
            length between rows.
        seed: The seed of the shuffles.

    Raises:
        TypeError: If `fields` is not a tuple of lists of sequences. For one field, pass `(texts,)`.
        ValueError: If a text is longer than `length`, or if `pad` does not have one value for each
            field.
        ShapeError: If a text has different lengths in two fields.

    Examples:
        >>> texts = [[5, 6, 7], [8], [9, 9], [4]]
        >>> ids, segments = next(iter(lj.data.Packed((texts,), length=4, size=2)))
        >>> ids.tolist(), segments.tolist()
        ([[5, 6, 7, 8], [9, 9, 4, 0]], [[1, 1, 1, 2], [1, 1, 2, 0]])
    """

    def __init__(
        self,
        fields: Sequence[Sequence[Any]],
        length: int,
        size: int,
        *,
        pad: Sequence[float] | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        pad = [0] * len(fields) if pad is None else pad
        if not isinstance(fields, tuple | list) or not all(map(_holds_sequences, fields)):
            raise TypeError(
                "Packed takes a tuple of fields, each of which has a sequence of numbers for every "
                "text. For the ids alone: Packed((texts,), length, size)."
            )
        if not isinstance(pad, tuple | list) or len(pad) != len(fields) or None in pad:
            raise ValueError(
                f"Packed takes one pad value for each of its {len(fields)} fields, but got "
                f"pad={pad!r}."
            )
        super().__init__([len(field) for field in fields], size, shuffle, seed)
        check_aligned(fields)
        self.length = at_least("length", length, 1)
        self._fields = fields_of("Packed", fields, pad)
        self._lengths = _checked_lengths(self._fields, self.length)
        rows = _tight_rows(self._lengths[self._lengths > 0], self.length, self.size)
        #: A place is the part of a row that holds one text. `_places` has the length of each place,
        #: row after row, and `_counts` has the number of places in each row.
        self._places, self._counts = np.concatenate(rows), np.array([*map(len, rows)])
        self._batches = -(-len(rows) // self.size)

    def among(self, gather: Gather) -> Self:
        shared = copy.copy(self)
        shared._batches = int(gather(self._batches).max())
        return shared

    def __len__(self) -> int:
        return self._batches

    def plan(self, epoch: int) -> tuple[Rows, Rows]:
        texts, ranks = np.flatnonzero(self._lengths), np.arange(len(self._counts))
        if self.shuffle:
            generator = self._generator(epoch)
            texts, ranks = generator.permutation(texts), generator.permutation(ranks)
        # Sorting both the texts and the places by length pairs each text with a place of its size.
        by_length = texts[np.argsort(self._lengths[texts], kind="stable")]
        in_places = np.empty_like(texts)
        in_places[np.argsort(self._places, kind="stable")] = by_length
        rows = np.repeat(ranks, self._counts)
        order = np.argsort(rows, kind="stable")
        # Empty rows are spread over the batches, so that no step learns from only a few texts.
        first_rows = -(-np.arange(len(self) + 1) * len(ranks) // len(self))
        return in_places[order], np.searchsorted(rows[order], first_rows)

    def take(self, rows: Rows) -> tuple[Any, ...]:
        segments = np.zeros((self.size, self.length), np.int32)
        # The index -1 reads a field's padding value, which is stored last.
        tokens = np.full(segments.shape, -1)
        starts, row, column, number = self._fields[0].starts, 0, 0, 0
        for text, length in zip(rows, self._lengths[rows].tolist(), strict=True):
            if column + length > self.length:
                row, column, number = row + 1, 0, 0
            place, column, number = (
                (row, slice(column, column + length)),
                column + length,
                number + 1,
            )
            segments[place], tokens[place] = number, starts[text] + np.arange(length)
        return (*(field.values[tokens] for field in self._fields), segments)

    def contents(self) -> list[NumpyArray]:
        return [np.array([self.length]), self._lengths, *(field.values for field in self._fields)]


def _holds_sequences(field: Any) -> bool:
    if isinstance(field, str) or not hasattr(field, "__len__"):
        return False
    first = next(iter(field), ())
    return (
        hasattr(first, "__len__") and not isinstance(first, str) and getattr(first, "ndim", 1) > 0
    )


def _checked_lengths(fields: list[Field], room: int) -> Rows:
    lengths, *others = (field.lengths for field in fields if field.lengths is not None)
    for i, other in enumerate(others, 1):
        if (other != lengths).any():
            text = (other != lengths).argmax()
            raise ShapeError(
                f"Packed needs one value for each token in every field, but text {text} has "
                f"{lengths[text]} in field 0 and {other[text]} in field {i}."
            )
    if (too_long := np.flatnonzero(lengths > room)).size:
        raise ValueError(
            f"Packed does not split texts, but text {too_long[0]} has {lengths[too_long[0]]} "
            f"tokens and a row has {room}. Truncate or drop the {len(too_long)} such texts, or "
            f"pass length={lengths.max()}."
        )
    if not lengths.any():
        raise ValueError("Packed got only empty texts.")
    return lengths


def _tight_rows(lengths: Rows, room: int, size: int) -> list[list[int]]:
    """Divides the texts' `lengths` among rows of `room` tokens, whatever their order or the seed.

    Always taking the longest text that fits packs most tightly, but the last rows then have only
    short texts. Such rows are not a fair sample of the data, and cuDNN is slower on them. So long
    and short texts are mixed, unless that needs too many further batches.
    """
    drawn = np.random.default_rng(0).permutation(np.sort(lengths)).tolist()
    mixed = _filled_rows(lengths, room, itertools.cycle(drawn))
    tightest = _filled_rows(lengths, room, itertools.repeat(room))
    batches, fewest = (-(-len(rows) // size) for rows in (mixed, tightest))
    return mixed if batches <= fewest * (1 + _COST_OF_MIXING) else tightest


def _filled_rows(lengths: Rows, room: int, targets: Iterator[int]) -> list[list[int]]:
    """Fills one row after another, and returns the lengths of the texts in each.

    A row starts with the longest remaining text. Each further text is the longest that is within
    the next of the `targets`, provided that a typical text would still fit after it. Otherwise it
    is the longest that fits.
    """
    left = collections.Counter(lengths.tolist())
    choices, typical, rows = sorted(left), float(np.median(lengths)), []
    while choices:
        row, free = list[int](), room
        while choices and choices[0] <= free:
            target = next(targets)
            limit = target if row and choices[0] <= target <= free - typical else free
            index = bisect.bisect_right(choices, limit) - 1
            row.append(length := choices[index])
            free, left[length] = free - length, left[length] - 1
            if not left[length]:
                del choices[index]
        rows.append(row)
    return rows
