"""The gate of a SwiGLU, which saves only its two inputs for the backward pass."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.gating import gated


def _forward(_: None, gate: Array, up: Array) -> tuple[Array, None]:
    return gated(None, gate, up), None


def _backward(_: None, arrays: tuple[Array, Array], saved: None, g: Array) -> tuple[Array, Array]:
    # The `where` makes the sigmoid depend on g. Otherwise XLA would compute the sigmoid in the
    # forward pass and keep it in memory.
    gate, up = widened(jnp.where(jnp.isnan(g), g, arrays[0])), widened(arrays[1])
    sigmoid = lax.logistic(gate)
    share = widened(g) * sigmoid
    return (share * up * (1 + gate * (1 - sigmoid))).astype(g.dtype), (share * gate).astype(g.dtype)


RECOMPUTED_GATE = Implementation("recomputed gate", None, _forward, _backward)
