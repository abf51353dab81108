"""What the models of text share: their inputs, and how their weights start."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable
from lampjax.params import Module, Parameter, init
from lampjax.params.module import describe, map_parameters
from lampjax.variable import Variable


def as_ids(model: Module, ids: TensorLike, max_length: int) -> Variable:
    """`ids` as (..., time), with a length that the model has positions for."""
    if isinstance(ids, str):
        raise TypeError(f"{describe(model)} takes token ids, not text. Run a tokenizer first.")
    ids = as_variable(ids)
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ShapeError(
            f"{describe(model)} takes ids of shape (..., time), with at least one token, but got "
            f"shape {ids.shape}."
        )
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{describe(model)} takes integer ids but got dtype {ids.dtype}.")
    if ids.shape[-1] > max_length:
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


def key_mask(x: Variable, mask: Variable) -> tuple[Variable, Variable]:
    """x (..., time, dim), and a tokenizer's mask of ones and zeros as an attention mask."""
    if mask.dtype != bool:
        x, mask = _checked_against(x, mask), mask != 0
    return x, mask[..., None, None, :]


@op(name="padding_mask")
def _checked_against(x: Floats, mask: Index) -> Array:
    return poison(x, jnp.expand_dims(check_index(mask, 2, "padding_mask", "value")[1], -1))


def started(layer: Module, std: float, residual_std: float | None = None) -> Any:
    """`layer` with normal matrices and zero biases. A block's two outputs take `residual_std`."""

    def start(parameter: Parameter) -> Parameter:
        name = str(parameter.name)
        if name.endswith("bias"):
            return parameter.changed(init=init.zeros)
        if residual_std is not None and name in ("attn.out.weight", "mlp.layers.1.weight"):
            return parameter.changed(init=init.normal(residual_std))
        return parameter.changed(init=init.normal(std)) if len(parameter.shape) == 2 else parameter

    return map_parameters(layer, start)
