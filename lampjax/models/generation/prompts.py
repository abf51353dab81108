"""Converts and checks the caller's prompts, and joins them with the new tokens afterwards.

Prompts that are not traced stay in NumPy, since JAX would compile each operation for each length.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape
from lampjax.core.storage import TensorLike
from lampjax.models.text import as_ids, like_ids
from lampjax.params import Module
from lampjax.params.module import describe
from lampjax.variable import Variable


class Prompts(NamedTuple):
    #: Both are (rows, time). The mask is the caller's, as integers.
    ids: Any
    mask: Any
    #: The batch axes that the caller gave.
    batch: Shape
    #: Whether the prompts came as a list with different lengths. The results are then a list too.
    is_ragged: bool = False

    def widened(self, width: int) -> tuple[Any, Any]:
        """The ids and the mask, padded on the right."""
        padding = ((0, 0), (0, width - self.ids.shape[1]))
        ids, mask = (_numpy_for(x).pad(x, padding) for x in (self.ids, self.mask))
        return ids, mask

    def rows(self, model: Module, vocabulary: int | None) -> list[npt.NDArray[np.int32]]:
        """The ids of each prompt without padding. Raises for an empty prompt or an invalid id."""
        for row, place in np.argwhere((self.mask != 0) & (self.mask != 1))[:1]:
            raise IndexError(
                f"{describe(model)}: a mask holds 0 and 1, but that of prompt {row} has the value "
                f"{self.mask[row, place]}."
            )
        rows = [ids[real == 1] for ids, real in zip(self.ids, self.mask, strict=True)]
        for number, ids in enumerate(rows):
            _check_not_empty(model, number, ids)
            for wrong in ids[(ids < 0) | (ids >= (vocabulary or 2**31))][:1]:
                raise IndexError(
                    f"{describe(model)}: prompt {number} has the id {wrong}, which is not among "
                    f"the {vocabulary or 'possible'} tokens."
                )
        return [ids.astype(np.int32) for ids in rows]

    def followed_by(self, tokens: Any) -> Variable | list[Variable]:
        if self.is_ragged:
            rows = zip(self.ids, self.mask.sum(1), tokens, strict=True)
            return [_joined(ids[:length], new) for ids, length, new in rows]
        shape = (*self.batch, self.ids.shape[1] + tokens.shape[1])
        return _joined(self.ids, tokens, shape)


def as_prompts(model: Module, ids: Any, mask: TensorLike | None) -> Prompts:
    ids = _as_list_if_ragged(model, ids)
    is_list = isinstance(ids, list | tuple) and all(np.ndim(row) == 1 for row in ids)
    for number, row in enumerate(ids if is_list else ()):
        _check_not_empty(model, number, row)
    if is_list and len(lengths := {len(row) for row in ids}) > 1:
        if mask is not None:
            raise ValueError(
                "prompts of different lengths need no mask. Leave it out, or pad them."
            )
        each = [_checked_row(model, row, number) for number, row in enumerate(ids)]
        xp = _numpy_for(*each)
        padded = xp.stack([xp.pad(row, (0, max(lengths) - len(row))) for row in each])
        real = np.arange(max(lengths))[None] < np.array([[len(row)] for row in each])
        return Prompts(padded, real.astype(np.int32), (len(each),), is_ragged=True)
    checked = as_ids(model, _placed(ids))
    real = np.ones(checked.shape, bool)
    if mask is not None:
        real = on_host(like_ids(model, "mask", _placed(mask), checked).value)
    shape = (math.prod(checked.shape[:-1]), checked.shape[-1])
    rows = on_host(checked.value).reshape(shape)
    return Prompts(rows, real.astype(np.int32).reshape(shape), checked.shape[:-1])


def on_host(x: Any) -> Any:
    """`x` in NumPy, unless it is being traced."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def _as_list_if_ragged(model: Module, ids: Any) -> Any:
    """Converts the forms in which tokenizers give ragged prompts to a list of vectors.

    Those forms are an array of objects, and a list of arrays of shape (1, time).
    """
    if isinstance(ids, np.ndarray) and ids.dtype == object and ids.ndim == 1:
        ids = list(ids)
    if not isinstance(ids, list | tuple):
        return ids
    if any(isinstance(row, Mapping) for row in ids):
        raise TypeError(
            f"{describe(model)} takes token ids, but got a list of a tokenizer's whole outputs. "
            'Pass [x["input_ids"] for x in outputs].'
        )
    shapes = {tuple(getattr(row, "shape", ())) for row in ids}
    are_single_rows = all(len(shape) == 2 and shape[0] == 1 for shape in shapes)
    return [row[0] for row in ids] if are_single_rows and len(shapes) > 1 else ids


def _checked_row(model: Module, row: Any, number: int) -> Any:
    try:
        return on_host(as_ids(model, _placed(row)).value)
    except (TypeError, ValueError) as error:
        error.add_note(f"That is prompt {number}.")
        raise


def _check_not_empty(model: Module, number: int, ids: Any) -> None:
    if not len(ids):
        raise ShapeError(
            f"{describe(model)}: prompt {number} is empty, or all padding. It needs at least one "
            "token, such as the one that begins a text."
        )


def _placed(x: Any) -> Any:
    """`x` as a JAX array, by `device_put`, because `jnp.array` compiles for each new shape."""
    if any(isinstance(leaf, str | Mapping | jax.core.Tracer) for leaf in (x, *jax.tree.leaves(x))):
        return x
    return jax.device_put(np.array(narrow(to_numpy(x))))


def _numpy_for(*arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.core.Tracer) for x in arrays) else np


def _joined(ids: Any, tokens: Any, shape: Shape = (-1,)) -> Variable:
    dtype = jax.dtypes.canonicalize_dtype(int)
    joined = _numpy_for(ids, tokens).concatenate([ids.astype(dtype), tokens.astype(dtype)], -1)
    return Variable(_placed(joined.reshape(shape)))
