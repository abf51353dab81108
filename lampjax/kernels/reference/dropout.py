"""Dropout of attention weights, where each draw is a hash of its query's seeds and its key's place.

So any tile of the mask can be made at any time, and every entry makes the same one. JAX's own
generator could do that too, but on a CPU it would cost more than the attention itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_BITS = 24
# The multipliers of MurmurHash3's last step.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


class Draws(NamedTuple):
    #: Two random words for each query, (B, H, T, 1).
    seed: Array
    salt: Array
    #: A draw below this is dropped, (1, 1, 1, 1).
    threshold: Array

    @staticmethod
    def of(key: Array, rate: float | Array, queries: tuple[int, ...]) -> "Draws":
        words = jax.random.bits(key, (*queries, 2), jnp.uint32)
        threshold = jnp.full((1, 1, 1, 1), rate * 2**_BITS, jnp.float32).astype(jnp.uint32)
        return Draws(words[..., :1], words[..., 1:], threshold)

    def kept(self, keys: Array) -> Array:
        """(B, H, T, S): whether each query keeps the keys at those places."""
        places = _mixed(keys.astype(jnp.uint32)[None, None, None], np.uint32(0))
        return _mixed(places ^ self.seed, self.salt) >> (32 - _BITS) >= self.threshold


def _mixed(x: Array, salt: Array | np.uint32) -> Array:
    x = (x ^ x >> 16) * _FIRST
    return ((x ^ x >> 13) + salt) * _SECOND
