"""Attention: in tiles on a CPU, and on other devices whole unless the scores are too many."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.ops.kernels.choice import by_platform, tunable
from lampjax.ops.kernels.scores import allowed_keys, softmax_terms, split_values
from lampjax.ops.kernels.tiles import attend_in_tiles

#: How many scores a tile holds: what a CPU's cache takes, and what keeps an accelerator busy.
_CPU_TILE, _ACCELERATOR_TILE = 2**20, 2**28


def by_head(q: Array, k: Array, v: Array) -> list[Array]:
    """Each as (B, H, time, features), with the keys and values repeated for their query heads."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    return [x.swapaxes(1, 2) for x in (q, k, v)]


def attend(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
    """q (B, T, H, D), k (B, S, G, D), v (B, S, G, E) and a mask of rank 4 give (B, T, H, E)."""
    q, k, v = by_head(q, k, v)
    tiled = functools.partial(_tiled, causal=causal)
    plain = functools.partial(_whole, causal=causal)
    if tunable(q, k, v) and math.prod(q.shape[:3]) * k.shape[2] > _ACCELERATOR_TILE:
        plain = functools.partial(tiled, tile=_ACCELERATOR_TILE)
    cpu = functools.partial(tiled, tile=_CPU_TILE)
    return by_platform(q, k, v, mask, cpu=cpu, plain=plain).swapaxes(1, 2)


# As a function of its own, it is traced and differentiated once for all the layers of a model.
@functools.partial(jax.jit, static_argnames=("causal", "tile"))
def _tiled(q: Array, k: Array, v: Array, mask: Array | None, causal: bool, tile: int) -> Array:
    scaled = widened(q) * q.shape[-1] ** -0.5
    return attend_in_tiles(scaled, widened(k), widened(v), mask, causal, tile).astype(q.dtype)


def _whole(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
    """Half precision stays so in the two products, which an accelerator accumulates in float32."""
    weights, v = weights_and_values(q, k, v, mask, causal)
    return weights.astype(v.dtype) @ v


def weights_and_values(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool
) -> tuple[Array, Array]:
    """The two factors of attention on (B, H, time, features)."""
    allowed = allowed_keys(mask, causal, jnp.arange(q.shape[2]), k.shape[2])
    v, spoiled = split_values(v, hides=causal or mask is not None)
    terms, _, total = softmax_terms(q * q.shape[-1] ** -0.5, k, spoiled, allowed)
    # The second mask keeps a huge hidden value, whose product may overflow, out of the gradient.
    return jnp.where(allowed, terms / total, 0), v
