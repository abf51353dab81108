"""Activations and losses in one pass each way.

XLA's loops use short vectors, round to bfloat16 slowly, and are slow over a short last axis.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.activations import (
    LeakyReLU,
    exact_gelu,
    hard_swish,
    silu,
    softplus,
    tanh_gelu,
)
from lampjax.kernels.reference.gating import gated
from lampjax.kernels.reference.losses import ElementwiseLoss

#: The C++ selects a function by its index here, so the order must match source/elementwise.h.
#: The index after the last stands for a LeakyReLU.
ACTIVATIONS = (lax.logistic, silu, exact_gelu, tanh_gelu, softplus, hard_swish, gated)
_LOSSES = ("squared", "absolute", "smooth", "binary")
#: How many values one job of the C++ takes.
_JOB = 2**15


def _supports(x: Array, *others: Array) -> bool:
    return (
        x.size >= _JOB  # A small call is better fused with its neighbours by XLA.
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and all((y.shape, y.dtype) == (x.shape, x.dtype) for y in others)
        and mesh_of((x, others)) is None
    )


def _supports_activation(function: Callable[..., Array], x: Array) -> bool:
    if isinstance(function, LeakyReLU):
        is_number = isinstance(function.negative_slope, int | float)
        return is_number and x.dtype == jnp.bfloat16 and _supports(x)
    is_cheap = function is hard_swish and x.dtype == jnp.float32
    return function in ACTIVATIONS and not is_cheap and _supports(x)


def _activate(
    function: Callable[..., Array], arrays: Sequence[Array], g: Array | None = None
) -> Sequence[Array]:
    """The result or, if its gradient `g` is given, the gradient of each array."""
    results = [library.like(arrays[0])] * (1 if g is None else len(arrays))
    if isinstance(function, LeakyReLU):
        settings = [len(ACTIVATIONS), False, int(np.float32(function.negative_slope).view("u4"))]
    else:
        settings = [ACTIVATIONS.index(function), False]
    return library.call("activate", [*(*arrays, None)[:2], g], results, settings)


def _supports_loss(loss: ElementwiseLoss, x: Array, target: Array) -> bool:
    """XLA is as fast for each element's own loss, if that is cheap and the last axis is long."""
    return _supports(x, target) and (
        loss.is_summed or loss.name == "binary" or 1 < x.shape[-1] < 16
    )


def _losses(loss: ElementwiseLoss, x: Array, target: Array) -> tuple[Array, None]:
    shape = (-(-x.size // _JOB),) if loss.is_summed else x.shape
    settings = [_LOSSES.index(loss.name), loss.is_summed]
    (y,) = library.call("compare", [x, target, None], [shape], settings)
    return y.sum() if loss.is_summed else y, None


def _losses_backward(
    loss: ElementwiseLoss, arrays: tuple[Array, Array], _: None, g: Array
) -> tuple[Array, ...]:
    settings = [_LOSSES.index(loss.name), loss.is_summed]
    return tuple(library.call("compare", [*arrays, g], [*map(library.like, arrays)], settings))


NATIVE_ACTIVATION = OpaqueImplementation(
    "native activation",
    "cpu",
    lambda function, x: (_activate(function, [x])[0], None),
    lambda function, arrays, _, g: tuple(_activate(function, arrays, g)),
    _supports_activation,
    library.available,
)
NATIVE_GATE = OpaqueImplementation(
    "native gate",
    "cpu",
    lambda _, *arrays: (_activate(gated, arrays)[0], None),
    lambda _, arrays, saved, g: tuple(_activate(gated, arrays, g)),
    lambda _, *arrays: _supports(*arrays),
    library.available,
)
NATIVE_LOSSES = OpaqueImplementation(
    "native losses", "cpu", _losses, _losses_backward, _supports_loss, library.available
)
