"""Dropout in which each random number is a hash of the key and of the element's index.

So any part of a mask can be recomputed at any time, and no mask is stored. JAX's own generator
allows that too, but costs more than the layers around the dropout.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from lampjax.core.shapes import Shape

_BITS = 24
# The multipliers of MurmurHash3's last step.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def threshold_of(rate: float | Array) -> Array:
    """The threshold for this rate: an element is dropped if its random bits are below it."""
    return jnp.asarray(rate * 2**_BITS, jnp.float32).astype(jnp.uint32)


def key_words(key: Array) -> Array:
    """Two 32-bit hashes of a key, which differ widely even for the keys of the seeds 0 and 1."""
    words = jnp.array([_FIRST, _SECOND])
    for word in jax.random.key_data(key):
        words = _mixed(_mixed(words ^ word, _FIRST), _SECOND)
    return words


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def drop(draws: Shape, x: Array, words: Array, threshold: Array, scale: Array) -> Array:
    """`x * scale`, with zeros where an element is dropped. `draws` is the shape of the mask."""
    # A NaN is never dropped: that would hide it on some steps and not on others.
    return jnp.where(_kept(draws, words, threshold) | jnp.isnan(x), x * scale, 0)


@functools.partial(drop.defjvp, symbolic_zeros=True)
def _drop_jvp(draws: Shape, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> Any:
    (x, words, threshold, scale), (of_x, _, _, of_scale) = primals, tangents
    change = jnp.zeros_like(x) if isinstance(of_x, SymbolicZero) else of_x * scale
    change = change if isinstance(of_scale, SymbolicZero) else change + x * of_scale
    # The barrier makes XLA recompute the mask, instead of storing it in the forward pass.
    kept = _kept(draws, lax.optimization_barrier(words), threshold)
    return drop(draws, *primals), jnp.where(kept, change, 0)


def _kept(draws: Shape, words: Array, threshold: Array) -> Array:
    places = jnp.zeros(draws, jnp.uint32)
    for axis, length in enumerate(draws):
        places = places * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, draws, axis)
    return _mixed(places * _FIRST + words[0], words[1]) >> (32 - _BITS) >= threshold


class AttentionDropout(NamedTuple):
    """The random state from which the dropout mask of attention's weights is computed."""

    #: Two random words for each query, (B, H, T, 1).
    seed: Array
    salt: Array
    #: A weight is dropped if its random bits are below this, (1, 1, 1, 1).
    threshold: Array

    @staticmethod
    def of(key: Array, rate: float | Array, queries: tuple[int, ...]) -> "AttentionDropout":
        words = jax.random.bits(key, (*queries, 2), jnp.uint32)
        return AttentionDropout(
            words[..., :1], words[..., 1:], threshold_of(rate).reshape(1, 1, 1, 1)
        )

    def kept(self, keys: Array) -> Array:
        """The mask (B, H, T, S): whether each query keeps the keys at the positions `keys`."""
        places = _mixed(keys.astype(jnp.uint32)[None, None, None], np.uint32(0))
        return _mixed(places ^ self.seed, self.salt) >> (32 - _BITS) >= self.threshold


def _mixed(x: Array, salt: Array | np.uint32) -> Array:
    x = (x ^ x >> 16) * _FIRST
    return ((x ^ x >> 13) + salt) * _SECOND
