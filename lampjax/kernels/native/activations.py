"""Activations in one pass each way. XLA's loops use narrow vectors, and round to bfloat16 slowly."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.activations import (
    exact_gelu,
    hard_swish,
    silu,
    softplus,
    tanh_gelu,
)

_Function = Callable[..., Array]
#: In the order of source/activations.h.
FUNCTIONS: tuple[_Function, ...] = (lax.logistic, silu, exact_gelu, tanh_gelu, softplus, hard_swish)


def _supports(function: _Function, x: Array, *_: Array) -> bool:
    """A small or a cheap activation is better fused with the work round it."""
    is_cheap = function is hard_swish and x.dtype == jnp.float32
    return (
        function in FUNCTIONS
        and not is_cheap
        and x.size >= 2**15
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and mesh_of(x) is None
    )


def _forward(function: _Function, x: Array, factor: Array | None = None) -> tuple[Array, None]:
    (y,) = library.call("activate", [x, factor], [library.like(x)], [FUNCTIONS.index(function)])
    return y, None


def _backward(
    function: _Function, arrays: tuple[Array, ...], _: None, g: Array
) -> tuple[Array, ...]:
    x, factor = (*arrays, None)[:2]
    results = [library.like(x), None if factor is None else library.like(x)]
    grads = library.call("activate_backward", [x, factor, g], results, [FUNCTIONS.index(function)])
    return tuple(grads[: len(arrays)])


NATIVE_ACTIVATION = OpaqueEntry(
    "native activation", "cpu", _forward, _backward, _supports, library.available
)
NATIVE_GATE = OpaqueEntry(
    "native gate",
    "cpu",
    lambda _, *arrays: _forward(silu, *arrays),
    lambda _, *others: _backward(silu, *others),
    lambda _, gate, up: gate.shape == up.shape and _supports(silu, gate) and mesh_of(up) is None,
    library.available,
)
