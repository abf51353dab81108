"""The inputs of the models of text: ids, and what goes with each id."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable
from lampjax.params import Module
from lampjax.params.module import describe
from lampjax.variable import Variable


def as_ids(model: Module, ids: TensorLike, max_length: int | None = None) -> Variable:
    """`ids` as (..., time), with a length that the model has positions for."""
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
    if max_length is not None and ids.shape[-1] > max_length:
        raise ShapeError(
            f"{describe(model)} has {max_length} positions but got ids of shape {ids.shape}. "
            "Truncate or split the sequence."
        )
    return ids


def like_ids(model: Module, name: str, value: TensorLike, ids: Variable) -> Variable:
    """`value`, which must hold an integer or a boolean for each id."""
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


def checked_against(x: Variable, flags: TensorLike | None, name: str = "mask") -> Variable:
    """x (..., time, dim), provided that `flags` (..., time) holds only ones and zeros."""
    is_plain = flags is None or as_variable(flags).dtype == bool
    return x if is_plain else _checked_against(x, flags, name)


@op(name="flags")
def _checked_against(x: Floats, flags: Index, name: str) -> Array:
    return poison(x, jnp.expand_dims(check_index(flags, 2, name, "value")[1], -1))


def over_keys(real: Variable | None) -> Variable | None:
    """The attention mask that hides all but the `real` tokens."""
    return None if real is None else real[..., None, None, :]
