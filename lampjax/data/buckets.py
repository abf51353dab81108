"""Sequences of different lengths, padded into batches of a few shapes."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from lampjax.core.convert import narrow
from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Epochs, Gather, Rows
from lampjax.data.fields import check_aligned
from lampjax.data.ragged import Field, fields_of
from lampjax.data.shapes import LITTLE_PADDING, few_shapes

_MOST_SHAPES = 9


class Buckets(Epochs):
    """Batches sequences of similar length together, and pads them to a few shapes.

    Each batch is `(*fields, lengths)`. If the padded fields agree in length in every example, as
    words and tags do, they share a width and `lengths` has the shape `(batch,)`. Otherwise, as for
    a text and its translation, each has its own width, and `lengths` has a column for each padded
    field.

    An epoch has each example once, in at most 11 shapes: up to nine for the full batches, and up to
    two short batches. Shapes are added until padding is under 15%. To keep padding out of the
    results, pass `lengths` to recurrent layers, and mask attention.

    Args:
        fields: A tuple of fields, each a list with one sequence for each example. Only the first
            axis of a sequence may vary.
        size: The number of examples in a batch.
        pad: The padding value of each field, such as 0 for ids and -100 for labels, which the
            losses ignore. A field whose value is None, or that has one number for each example, is
            batched without padding.
        shuffle: Whether each epoch regroups the examples of each shape and reorders the batches.
            Otherwise the examples come from the shortest to the longest.
        seed: The seed of the shuffles.

    Raises:
        ValueError: If `pad` does not have one value for each field, if a value does not fit its
            field's dtype, or if no field has sequences to pad.
        ShapeError: If the examples of a field differ in an axis that is not padded.

    Examples:
        >>> words, tags = [[5, 6, 7], [8]], [[1, 0, 1], [0]]
        >>> [x.tolist() for x in next(iter(lj.data.Buckets((words, tags), size=2, pad=(0, -100))))]
        [[[8, 0, 0], [5, 6, 7]], [[0, -100, -100], [1, 0, 1]], [1, 3]]
    """

    is_padded = True

    def __init__(
        self,
        fields: Sequence[Sequence[Any]],
        size: int,
        *,
        pad: Sequence[float | None],
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(pad, tuple | list) or len(pad) != len(fields):
            raise ValueError(
                f"Buckets takes a tuple of fields and one pad value for each, but got "
                f"{len(fields)} fields and pad={pad!r}. For one field: Buckets((ids,), pad=(0,))."
            )
        super().__init__([len(field) for field in fields], size, shuffle, seed)
        check_aligned(fields)
        self._fields = fields_of("Buckets", fields, pad)
        self._lengths = _lengths_of(self._fields)
        columns = self._lengths.reshape(self.examples, -1)
        self._by_length = np.argsort(columns.sum(1), kind="stable")
        self._ordered = columns[self._by_length]
        self._choose_shapes(self._ordered)

    def among(self, gather: Gather) -> Self:
        shared = copy.copy(self)
        shared._choose_shapes(gather(self._ordered).max(0))
        # All processes must shuffle alike, so that their batches have the same width at each step.
        shared.seed = int(gather(self.seed)[0])
        return shared

    def _choose_shapes(self, ordered: Rows) -> None:
        """Chooses the cuts between batches and each example's padded width.

        `ordered` has the lengths of the examples, shortest first, in the shape (examples, columns).
        """
        self._cuts = _cuts(ordered.sum(1), self.size)
        widths = np.maximum(np.maximum.reduceat(ordered, self._cuts[:-1]), 1)
        full = np.diff(self._cuts) == self.size
        self._in_full = np.repeat(full, np.diff(self._cuts))
        if full.any():
            needed, real = widths[full], ordered[self._in_full].sum() / self.size
            few = few_shapes(needed, needed.sum(1), lambda x: x.sum(1), real, _MOST_SHAPES)
            fits = (few >= needed[:, None]).all(2)
            widths[full] = few[np.where(fits, few.sum(1), np.inf).argmin(1)]
        self._widths = np.empty_like(ordered, np.intp)
        self._widths[self._by_length] = np.repeat(widths, np.diff(self._cuts), 0)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def plan(self, epoch: int) -> tuple[Rows, Rows]:
        if not self.shuffle:
            return self._by_length, self._cuts
        generator = self._generator(epoch)
        # Shuffle the examples of the full batches, but only among batches of the same shape.
        order = self._by_length.copy()
        shuffled = generator.permutation(order[self._in_full])
        order[self._in_full] = shuffled[np.lexsort(self._widths[shuffled].T)]
        batches = np.split(order, self._cuts[1:-1])
        batches = [batches[i] for i in generator.permutation(len(batches))]
        return np.concatenate(batches), np.cumsum([0, *map(len, batches)])

    def take(self, rows: Rows) -> tuple[Any, ...]:
        # There is either one width that all fields share, or one for each padded field.
        widths = itertools.cycle(self._widths[rows].max(0))
        batch = (
            field.values[rows] if field.lengths is None else field.padded(rows, next(widths))
            for field in self._fields
        )
        return (*batch, narrow(self._lengths[rows]))

    def contents(self) -> list[NumpyArray]:
        return [self._lengths, *(field.values for field in self._fields)]


def _lengths_of(fields: list[Field]) -> Rows:
    """Each example's length: a vector if the padded fields agree, or else a column for each."""
    ragged = [field.lengths for field in fields if field.lengths is not None]
    if not ragged:
        raise ValueError("Buckets got no field of sequences to pad. For plain arrays, use Batches.")
    lengths = np.stack(ragged, 1)
    return ragged[0] if (lengths == lengths[:, :1]).all() else lengths


def _cuts(ordered: Rows, size: int) -> Rows:
    """Where to cut sorted lengths into batches, of which only the first and last may be short."""

    def ending_with(last: int) -> Rows:
        return np.append(0, np.append(np.arange(len(ordered) - last, 0, -size)[::-1], len(ordered)))

    def cells(cuts: Rows) -> int:
        return int(np.diff(cuts) @ ordered[cuts[1:] - 1])

    plain = ending_with(len(ordered) % size or size)
    if cells(plain) * (1 - LITTLE_PADDING) <= ordered.sum() or len(ordered) <= size:
        return plain
    # Try each size for the last batch, so that a few very long examples can get a small batch of
    # their own instead of forcing padding on a full batch.
    return min([plain, *map(ending_with, range(2, size + 1))], key=cells)
