"""Activations and losses in one pass each way.

XLA's loops use short vectors, round to bfloat16 slowly, and are slow over a short last axis.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import Implementation, OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.activations import (
    exact_gelu,
    hard_swish,
    silu,
    softplus,
    tanh_gelu,
)
from lampjax.kernels.reference.gating import gated
from lampjax.kernels.reference.losses import ElementwiseLoss

#: The C++ selects a function by its index here, so the order must match source/elementwise.h.
ACTIVATIONS = (lax.logistic, silu, exact_gelu, tanh_gelu, softplus, hard_swish, gated)
_LOSSES = ("squared", "absolute", "smooth", "binary")


def _implementation(
    name: str, kernel: str, number: Callable[[Any], int], suits: Callable[..., bool]
) -> Implementation:
    """Makes an implementation that calls `kernel`, for the calls that `suits` accepts.

    `number(options)` is the index of the function to apply, among those that the kernel knows.
    """

    def supports(options: Hashable, x: Array, *others: Array) -> bool:
        return (
            x.size >= 2**15  # A small call is better fused with its neighbours by XLA.
            and x.dtype in (jnp.float32, jnp.bfloat16)
            and all((y.shape, y.dtype) == (x.shape, x.dtype) for y in others)
            and suits(options, x)
            and mesh_of((x, others)) is None
        )

    def run(options: Hashable, arrays: tuple[Array, ...], g: Array | None) -> Sequence[Array]:
        x = arrays[0]
        result = x.shape if kernel == "compare" else library.like(x)
        results = [result] if g is None else [library.like(x)] * len(arrays)
        return library.call(kernel, [*(*arrays, None)[:2], g], results, [number(options)])

    return OpaqueImplementation(
        name,
        "cpu",
        lambda options, *arrays: (run(options, arrays, None)[0], None),
        lambda options, arrays, _, g: tuple(run(options, arrays, g)),
        supports,
        library.available,
    )


def _suits_activation(function: Callable[..., Array], x: Array) -> bool:
    is_cheap = function is hard_swish and x.dtype == jnp.float32
    return function in ACTIVATIONS and not is_cheap


def _suits_loss(loss: ElementwiseLoss, x: Array) -> bool:
    """Whether the C++ beats XLA: for binary cross-entropy, or for any loss on a short last axis."""
    return loss.name == "binary" or 1 < x.shape[-1] < 16


NATIVE_ACTIVATION = _implementation(
    "native activation", "activate", ACTIVATIONS.index, _suits_activation
)
NATIVE_GATE = _implementation(
    "native gate", "activate", lambda _: ACTIVATIONS.index(gated), lambda *_: True
)
NATIVE_LOSSES = _implementation(
    "native losses", "compare", lambda x: _LOSSES.index(x.name), _suits_loss
)
