"""Helpers for GPU implementations in plain JAX, whose time goes mostly to memory traffic."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lampjax.core.convert import is_half
from lampjax.core.devices import target_gpu
from lampjax.core.types import PyTree
from lampjax.kernels.implementation import Implementation

#: Makes an implementation that is traced only if the program may run on a GPU.
for_gpu = functools.partial(
    Implementation, platform="cuda", available=lambda: target_gpu() is not None
)


def in_half_precision(_: Hashable, x: jax.Array, *others: Any) -> bool:
    return is_half(x.dtype)


def rounded(tree: PyTree) -> PyTree:
    """Returns the same values, but forces XLA to round those in half precision.

    XLA may otherwise skip the conversion, and store the array in float32.
    """

    def one(x: jax.Array) -> jax.Array:
        if not is_half(x.dtype):
            return x
        return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)

    return jax.tree.map(one, tree)


def recomputing(name: str, form: Callable[..., jax.Array], **fields: Any) -> Implementation:
    """Makes an implementation of `form` that saves only its inputs, and recomputes the rest.

    XLA would otherwise save the float32 values inside `form`, at twice the bytes of its inputs.
    """

    def forward(options: Hashable, *arrays: PyTree) -> tuple[jax.Array, None]:
        return form(options, *arrays), None

    def backward(options: Hashable, arrays: tuple[PyTree, ...], _: None, g: jax.Array) -> PyTree:
        # Behind the barrier, XLA cannot tell that the forward pass computed the same values.
        arrays, g = lax.optimization_barrier((arrays, g))
        return rounded(jax.vjp(functools.partial(form, options), *arrays)[1](g))

    return for_gpu(name, forward=forward, backward=backward, **fields)
