"""Checks and conversions for the inputs of text models: token ids, masks and segments."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_segments, as_variable
from lampjax.ops.checks import require
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module
from lampjax.params.module import describe
from lampjax.variable import Variable


def as_ids(
    model: Module,
    ids: TensorLike,
    max_length: int | None = None,
    segments: TensorLike | None = None,
) -> Variable:
    """Checks that `ids` are integers of shape (..., time), with at most `max_length` tokens.

    With `segments`, the limit applies to each packed text, so the row may be longer.
    """
    first = ids[0] if isinstance(ids, list | tuple) and ids else ids
    if isinstance(first, str):
        raise TypeError(f"{describe(model)} takes token ids, not text. Run a tokenizer first.")
    if isinstance(ids, Mapping):
        raise TypeError(
            f"{describe(model)} takes token ids, not a tokenizer's whole output. Pass "
            'x["input_ids"], and x["attention_mask"] as the mask.'
        )
    ids = as_variable(ids)
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ShapeError(
            f"{describe(model)} takes ids of shape (..., time), with at least one token, but got "
            f"shape {ids.shape}."
        )
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{describe(model)} takes integer ids but got dtype {ids.dtype}.")
    segments = None if segments is None else as_segments(model, segments, ids.shape)
    if max_length is None or ids.shape[-1] <= max_length:
        return ids
    if segments is not None:
        return _with_length_check(ids, positions_in_texts(segments), max_length, describe(model))
    raise ShapeError(
        f"{describe(model)} has {max_length} positions but got ids of shape {ids.shape}. "
        "Truncate or split the sequence."
    )


@op(name="segments")
def _with_length_check(ids: Index, positions: Index, max_length: int, model: str) -> Array:
    """Returns `ids`, with a run-time check that no packed text is longer than `max_length`."""
    complaint = f"{model} has {max_length} positions, and a packed text is longer. Truncate it."
    fits = (positions < max_length).all(-1, keepdims=True)
    return poison(ids.astype(int), require(fits, "segments", complaint))


def given_inputs(**segments: TensorLike | None) -> dict[str, Any]:
    """The inputs that are not None, as keyword arguments.

    Leaving the others out lets a user's layer work without accepting `segments`, as long as the
    rows are not packed.
    """
    return {name: as_variable(x) for name, x in segments.items() if x is not None}


def check_packable(model: Module, task: str, segments: TensorLike | None) -> None:
    """Refuses packed rows for a task that gives one result for a whole row."""
    if segments is not None and task in ("classify", "embed", "project"):
        raise ValueError(
            f"{describe(model)}: the task {task!r} gives one result for each row, which would mix "
            "the texts of a packed row. Pass one text a row with a mask, or take each text's "
            "states from model.features(params, ids, segments=segments)."
        )


def like_ids(model: Module, name: str, value: TensorLike, ids: Variable) -> Variable:
    """Checks that `value` holds an integer or a boolean for each id, and returns it."""
    value = as_variable(value)
    if value.dtype.kind not in "biu":
        raise TypeError(
            f"{describe(model)}: {name} must hold booleans or integers, but has dtype "
            f"{value.dtype}. Make it with a comparison."
        )
    if value.shape != ids.shape:
        raise ShapeError(
            f"{describe(model)}: {name} must have the shape of the ids, {ids.shape}, but has "
            f"{value.shape}."
        )
    return value


def real_tokens(model: Module, mask: TensorLike | None, ids: Variable) -> Variable | None:
    """A tokenizer's mask as booleans."""
    return None if mask is None else like_ids(model, "mask", mask, ids) != 0


def with_mask_check(x: Variable, flags: TensorLike | None, name: str = "mask") -> Variable:
    """Returns x (..., time, dim), with a run-time check that `flags` (..., time) is all 0 or 1."""
    is_plain = flags is None or as_variable(flags).dtype == bool
    return x if is_plain else _with_mask_check(x, flags, name)


@op(name="flags")
def _with_mask_check(x: Floats, flags: Index, name: str) -> Array:
    return poison(x, jnp.expand_dims(check_index(flags, 2, name, "value")[1], -1))


def key_mask(real: Variable | None) -> Variable | None:
    """Reshapes a mask of real tokens (..., time) into an attention mask that hides padded keys."""
    return None if real is None else real[..., None, None, :]
