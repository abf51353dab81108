"""Sequences of different lengths, padded into batches of a few shapes."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.data.epochs import Epochs, Gather, Rows
from lampjax.data.fields import check_aligned, described
from lampjax.data.shapes import LITTLE_PADDING, few_shapes

_MOST_WIDTHS = 9


class Buckets(Epochs):
    """Batches `(*padded, lengths)` of sequences of similar length, in at most 11 shapes.

    `fields` are lists with one sequence per example, of the same length in every field. `pad` has
    the padding value of each field, such as 0 for ids and -100 for labels. A field whose pad is
    None, or that holds one number per example, is batched as it is.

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
        self._fields = []
        for i, field in enumerate(fields):
            try:
                self._fields.append(_Field(field, pad[i]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{described(f'field {i}', field)} of Buckets: {error}") from None
        self._lengths = _common_lengths(self._fields)
        self._by_length = np.argsort(self._lengths, kind="stable")
        self._make_room(self._lengths[self._by_length])

    def among(self, gather: Gather) -> Self:
        shared = copy.copy(self)
        shared._make_room(gather(self._lengths[self._by_length]).max(0))
        shared.seed = int(gather(self.seed)[0])  # The order of the batches is that of their widths.
        return shared

    def _make_room(self, ordered: Rows) -> None:
        """Chooses the cuts and the widths for examples that, sorted, are at most so long."""
        self._cuts = _cuts(ordered, self.size)
        widths = np.maximum(ordered[self._cuts[1:] - 1], 1)
        full = np.diff(self._cuts) == self.size
        self._in_full = np.repeat(full, np.diff(self._cuts))
        if full.any():
            needed, real = widths[full], ordered[self._in_full].sum() / self.size
            few = few_shapes(needed[:, None], needed, np.ravel, real, _MOST_WIDTHS).ravel()
            widths[full] = few[np.searchsorted(few, needed)]
        self._width = np.empty(self.examples, np.intp)
        self._width[self._by_length] = np.repeat(widths, np.diff(self._cuts))

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def plan(self, epoch: int) -> tuple[Rows, Rows]:
        if not self.shuffle:
            return self._by_length, self._cuts
        generator = self._generator(epoch)
        # The examples of the full batches are dealt anew within each width.
        order = self._by_length.copy()
        dealt = generator.permutation(order[self._in_full])
        order[self._in_full] = dealt[np.argsort(self._width[dealt], kind="stable")]
        batches = np.split(order, self._cuts[1:-1])
        batches = [batches[i] for i in generator.permutation(len(batches))]
        return np.concatenate(batches), np.cumsum([0, *map(len, batches)])

    def take(self, rows: Rows) -> tuple[Any, ...]:
        width = self._width[rows].max()
        return (*(field.take(rows, width) for field in self._fields), narrow(self._lengths[rows]))

    def contents(self) -> list[npt.NDArray[Any]]:
        return [self._lengths, *(field.values for field in self._fields)]


class _Field:
    """One field, with its sequences laid end to end."""

    def __init__(self, examples: Sequence[Any], pad: float | None) -> None:
        items = [to_numpy(example) for example in examples]
        self.lengths: Rows | None = None
        ragged = pad is not None and items[0].ndim > 0
        for i, item in enumerate(items):
            if item.shape[ragged:] != items[0].shape[ragged:] or item.ndim != items[0].ndim:
                raise ShapeError(
                    f"it has shape {items[0].shape} in example 0 but "
                    f"{item.shape} in example {i}. Only the first axis of a padded field may vary."
                )
        if not ragged:
            self.values = narrow(np.stack(items))
            return
        self.lengths = np.array([len(item) for item in items], np.intp)
        self.starts = np.cumsum(self.lengths) - self.lengths
        # An empty list has no dtype of its own, and must not turn ids into floats.
        values = narrow(np.concatenate([item for item in items if len(item)] or items))
        filler: Any = np.full((1, *values.shape[1:]), pad)
        if values.dtype.kind in "biu" and not np.array_equal(filler.astype(values.dtype), filler):
            raise ValueError(f"the pad value {pad} does not fit its {values.dtype}.")
        self.values = np.concatenate([values, filler.astype(values.dtype)])

    def take(self, rows: Rows, width: int) -> npt.NDArray[Any]:
        if self.lengths is None:
            return self.values[rows]
        offsets = np.arange(width)
        real = offsets < self.lengths[rows, None]
        return self.values[np.where(real, self.starts[rows, None] + offsets, -1)]


def _common_lengths(fields: list[_Field]) -> Rows:
    ragged = [(i, field.lengths) for i, field in enumerate(fields) if field.lengths is not None]
    if not ragged:
        raise ValueError("Buckets got no field of sequences to pad. For plain arrays, use Batches.")
    first, lengths = ragged[0]
    for number, other in ragged[1:]:
        for i in np.flatnonzero(other != lengths):
            raise ValueError(
                f"example {i} has length {lengths[i]} in field {first} of Buckets but {other[i]} "
                f"in field {number}. The padded fields of an example share one length."
            )
    return lengths


def _cuts(ordered: Rows, size: int) -> Rows:
    """Where to cut sorted lengths into batches, of which only the first and last may be short."""

    def ending_with(last: int) -> Rows:
        return np.append(0, np.append(np.arange(len(ordered) - last, 0, -size)[::-1], len(ordered)))

    def cells(cuts: Rows) -> int:
        return int(np.diff(cuts) @ ordered[cuts[1:] - 1])

    plain = ending_with(len(ordered) % size or size)
    if cells(plain) * (1 - LITTLE_PADDING) <= ordered.sum() or len(ordered) <= size:
        return plain
    # A few very long examples get a batch to themselves, rather than pad a whole one.
    return min([plain, *map(ending_with, range(2, size + 1))], key=cells)
