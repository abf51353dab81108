"""The checks and conversions that layers apply to their arguments and their inputs."""

import math
from collections.abc import Callable
from typing import Any

from lampjax.core.bounds import poison
from lampjax.core.convert import as_number, is_half, is_traced
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, at_least
from lampjax.core.storage import TensorLike
from lampjax.ops.checks import require
from lampjax.params import Module, Parameter, Params
from lampjax.params.module import describe
from lampjax.params.scope import in_compute_dtype
from lampjax.variable import Variable


def positive(layer: Module, name: str, size: object) -> int:
    """Returns `size` as an int, or raises with the layer's name unless it is at least 1."""
    return at_least(f"{describe(layer)}: {name}", size, 1)


def as_variable(x: TensorLike) -> Variable:
    return x if isinstance(x, Variable) else Variable(x)


def with_features(layer: Module, x: TensorLike, features: int) -> Variable:
    """Returns `x` as a Variable, after checking that its last axis has length `features`."""
    x = as_variable(x)
    if x.shape[-1:] != (features,):
        raise ShapeError(f"{describe(layer)} takes {features} features but got shape {x.shape}.")
    return x


def in_dtype_of(weight: Variable, x: Variable) -> Variable:
    """Converts `x` to the dtype of a half-precision `weight`, so that the product stays in half.

    Beside any other weight, and if it is complex, `x` is returned unchanged.
    """
    converts = is_half(weight.dtype) and x.dtype != weight.dtype and x.dtype.kind != "c"
    return x.astype(weight.dtype) if converts else x


def as_rate(layer: Module, name: str, rate: Any) -> Any:
    """`rate` as a float from 0 to 1, or as a scalar array if it is traced."""
    rate, complaint = as_number(rate, f"{describe(layer)}: {name}"), f"{name} must be from 0 to 1"
    in_range = (rate >= 0) & (rate <= 1)
    if is_traced(rate):
        return poison(rate, require(in_range, describe(layer), f"{complaint}."))
    if not in_range:
        raise ValueError(f"{describe(layer)}: {complaint} but is {rate:g}.")
    return rate


def as_factor(layer: Module, name: str, factor: Any) -> Any:
    """`factor` as a positive float, or as a scalar array if it is traced."""
    factor = as_number(factor, f"{describe(layer)}: {name}")
    if not is_traced(factor) and not 0 < factor < math.inf:
        raise ValueError(f"{describe(layer)}: {name} must be positive and finite but is {factor}.")
    return factor


def is_zero(rate: Any) -> bool:
    """Whether `rate` is known to be 0. A traced rate is not."""
    return not is_traced(rate) and rate == 0


def optional(params: Params, declared: Parameter | None) -> Variable | None:
    """Reads a bias or a gain, or returns None if the layer has none.

    Under mixed precision it is converted to the compute dtype like the weights, even if it is
    frozen.
    """
    return None if declared is None else in_compute_dtype(params, params[declared])


def with_one_batch_axis(fn: Callable[[Variable], Variable], x: Variable, rank: int) -> Variable:
    """Applies `fn`, which takes exactly one batch axis, to an `x` with any number of them.

    The last `rank` axes of `x` are one example.
    """
    if x.ndim == rank + 1:
        return fn(x)
    batch, example = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    y = fn(x.reshape((math.prod(batch), *example)))
    return y.reshape(batch + y.shape[1:])


def with_rank_of(like: Variable, x: Variable) -> Variable:
    """`x` with leading axes of length 1, so that broadcasting it needs no rank promotion."""
    return x.reshape((1,) * (like.ndim - x.ndim) + x.shape)


def as_segments(
    layer: Module, segments: TensorLike, tokens: Shape, name: str = "segments"
) -> Variable:
    """Checks the `segments` of packed rows: they must be integers of the shape `tokens`."""
    segments = as_variable(segments)
    if segments.dtype.kind not in "iu":
        raise TypeError(
            f"{describe(layer)}: {name} must hold integers, which number a row's texts from 1 with "
            f"0 for padding, but has dtype {segments.dtype}."
        )
    if segments.shape != tokens:
        raise ShapeError(
            f"{describe(layer)}: {name} must have one number for each token, shape {tokens}, but "
            f"has shape {segments.shape}."
        )
    return segments
