"""Cross-entropy."""

import jax.numpy as jnp
from jax import Array, lax


def picked(x: Array, labels: Array) -> Array:
    return jnp.take_along_axis(x, labels[..., None], -1, mode="promise_in_bounds")[..., 0]


def cross_entropies(logits: Array, labels: Array, kept: Array) -> Array:
    logits = jnp.where(kept[..., None], logits, 0)
    shifted = logits - lax.stop_gradient(logits).max(-1, keepdims=True)
    return jnp.where(kept, jnp.log(jnp.exp(shifted).sum(-1)) - picked(shifted, labels), 0)
