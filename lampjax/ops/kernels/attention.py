"""Attention."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened


def attend(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
    dtype = q.dtype
    k, v = (jnp.repeat(a, q.shape[2] // a.shape[2], 2) for a in (k, v))
    q, k, v = (widened(a).swapaxes(1, 2) for a in (q, k, v))
    allowed = jnp.ones((1, 1, 1, k.shape[2]), bool) if mask is None else mask
    if causal:
        allowed &= jnp.tri(q.shape[2], k.shape[2], dtype=bool)
    sound = jnp.isfinite(k).all(-1, keepdims=True) & jnp.isfinite(v).all(-1, keepdims=True)
    k, v = jnp.where(sound, k, 0), jnp.where(sound, v, 0)
    some = allowed.any(-1, keepdims=True)
    scores = jnp.where(some, q, 0) * q.shape[-1] ** -0.5 @ k.mT + jnp.where(sound.mT, 0, jnp.nan)
    scores = jnp.where(allowed, scores, -jnp.inf)
    top = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(scores - jnp.where(some, top, 0))
    total = jnp.where(some, weights.sum(-1, keepdims=True), 1)
    return (weights @ v / total).swapaxes(1, 2).astype(dtype)
