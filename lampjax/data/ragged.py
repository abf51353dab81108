"""Fields that have a sequence of any length for each example."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Rows
from lampjax.data.fields import described


class Field:
    """The sequences of one field, concatenated in `values` and followed by the padding value.

    For a field that is not padded, `values` has a row for each example, and `lengths` is None.
    """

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

    def padded(self, rows: Rows, width: int) -> NumpyArray:
        assert self.lengths is not None
        offsets = np.arange(width)
        real = offsets < self.lengths[rows, None]
        return self.values[np.where(real, self.starts[rows, None] + offsets, -1)]


def fields_of(
    owner: str, fields: Sequence[Sequence[Any]], pad: Sequence[float | None]
) -> list[Field]:
    """Converts each of `fields` with its pad value. Errors name the field and the class `owner`."""
    converted = []
    for i, field in enumerate(fields):
        try:
            converted.append(Field(field, pad[i]))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{described(f'field {i}', field)} of {owner}: {error}") from None
    return converted
