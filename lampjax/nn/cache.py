"""The keys and values that attention keeps while it decodes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable
from lampjax.ops.cache import update_cache, written_at
from lampjax.ops.gathering import lookup
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    """What attention has read so far. It is a pytree of fixed shape, so a loop can carry it."""

    #: Both are (..., key heads, length, head width).
    keys: Array
    values: Array
    #: (..., length): true where a slot holds a token, and not padding or nothing. The
    #: others hold zeros.
    real: Array
    #: How many slots are filled, which is the same for every sequence.
    position: Array

    def reorder(self, order: TensorLike) -> "KeyValueCache":
        """The cache whose sequence i is this one's `order[i]`. Sequences may repeat, or drop out.

        >>> nn.MultiHeadAttention(8, 2).init_cache(2, 5).reorder([0, 0, 1]).keys.shape
        (3, 2, 5, 4)
        """
        order = as_variable(order)
        if self.real.ndim < 2 or order.ndim != 1:
            raise ShapeError(
                f"reorder takes a vector of indices into the cache's first batch axis, but got "
                f"shape {order.shape} for a batch of shape {self.real.shape[:-1]}."
            )
        keys, values, real = (lookup(x, order).value for x in (self.keys, self.values, self.real))
        return KeyValueCache(keys, values, real, self.position)

    def positions(self, real: Array) -> Array:
        """For the next tokens, of which some are `real` (..., T), their places among those."""
        filled = lax.broadcasted_iota(int, self.real.shape, self.real.ndim - 1) < self.position
        return jnp.maximum((self.real & filled).sum(-1, keepdims=True) + real.cumsum(-1) - 1, 0)

    def extended(self, keys: Variable, values: Variable, real: Array) -> "KeyValueCache":
        """With keys and values (..., key heads, T, head width) in the next slots."""
        return KeyValueCache(
            update_cache(self.keys, keys, self.position, real).value,
            update_cache(self.values, values, self.position, real).value,
            written_at(self.position, self.real, real, -1),
            self.position + real.shape[-1],
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheByRow(KeyValueCache):
    """The form in which generation keeps a cache, so that each row can be at its own point.

    It has one batch axis, and a `position` for each row, which is the number of its tokens. Padding
    must come after a call's tokens, and takes no slot. So `real` is None, and what lies beyond a
    row's position is never used.
    """

    #: (batch, length): the token in each slot, for a model that may have to read them again.
    ids: Array | None = None

    def positions(self, real: Array) -> Array:
        return jnp.maximum(self.position[:, None] + real.cumsum(-1) - 1, 0)

    def extended(self, keys: Variable, values: Variable, real: Array) -> "CacheByRow":
        return dataclasses.replace(
            self,
            keys=update_cache(self.keys, keys, self.position, real).value,
            values=update_cache(self.values, values, self.position, real).value,
            position=self.position + real.sum(-1, dtype=self.position.dtype),
        )


def with_position(cache: Any, position: Any) -> Any:
    """A pytree of `CacheByRow`s that has forgotten all but each row's first `position` tokens."""

    def shortened(x: CacheByRow) -> CacheByRow:
        return x if x.position is None else dataclasses.replace(x, position=position)

    return jax.tree.map(shortened, cache, is_leaf=lambda x: isinstance(x, CacheByRow))
