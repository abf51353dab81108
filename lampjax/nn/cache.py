"""The keys and values that attention keeps while it decodes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.core.types import PyTree
from lampjax.nn.inputs import as_variable
from lampjax.ops.cache import update_cache, written_at
from lampjax.ops.gathering import lookup
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    """The keys and values of the tokens that an attention layer has read so far.

    Make one with [`MultiHeadAttention.init_cache`][lj.nn.MultiHeadAttention.init_cache]. It is an
    immutable pytree of fixed shape, so a compiled loop can carry it.

    Attributes:
        keys: An array of shape `(..., key_heads, length, head_dim)`.
        values: An array of the same shape.
        real: Booleans of shape `(..., length)`, true where a slot holds a token. Slots that are
            empty or hold padding are false, and their keys and values are zeros.
        position: The number of filled slots, padding included. It is one scalar for all sequences.
    """

    keys: Array
    values: Array
    real: Array
    position: Array

    def reorder(self, order: TensorLike) -> "KeyValueCache":
        """Selects sequences along the first batch axis, as beam search does.

        Args:
            order: A vector of indices into that axis. An index may repeat, or be left out.

        Returns:
            A cache whose sequence `i` is sequence `order[i]` of this cache.

        Raises:
            ShapeError: If `order` is not a vector, or if the cache has no batch axis.

        Examples:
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
        """Computes the positions of the next tokens, without counting padding.

        Attention layers call this while they decode.

        Args:
            real: Booleans of shape `(..., time)` for the next tokens, false for padding.

        Returns:
            The index of each token among the real tokens of its sequence, of shape `(..., time)`.
        """
        filled = lax.broadcasted_iota(int, self.real.shape, self.real.ndim - 1) < self.position
        return jnp.maximum((self.real & filled).sum(-1, keepdims=True) + real.cumsum(-1) - 1, 0)

    def extended(self, keys: Variable, values: Variable, real: Array) -> "KeyValueCache":
        """Writes the next tokens into the first free slots.

        Attention layers call this while they decode.

        Args:
            keys: The new keys, of shape `(..., key_heads, time, head_dim)`.
            values: The new values, of the same shape.
            real: Booleans of shape `(..., time)`, false for padding.

        Returns:
            A new cache, whose `position` is larger by `time`.
        """
        return KeyValueCache(
            update_cache(self.keys, keys, self.position, real).value,
            update_cache(self.values, values, self.position, real).value,
            written_at(self.position, self.real, real, -1),
            self.position + real.shape[-1],
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheByRow(KeyValueCache):
    """The cache that generation uses, in which each row has its own position.

    It has one batch axis, and `position` is the number of tokens in each row. Padding must come
    after the tokens of a call, and takes no slot. So `real` is None, and the slots beyond a row's
    position are never used.
    """

    #: The token id in each slot, of shape (batch, length), for a model that may have to recompute
    #: its keys.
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


def with_position(cache: PyTree, position: Any) -> PyTree:
    """Rewinds each CacheByRow in the pytree `cache` to the first `position` tokens of each row."""

    def shortened(x: CacheByRow) -> CacheByRow:
        return x if x.position is None else dataclasses.replace(x, position=position)

    return jax.tree.map(shortened, cache, is_leaf=lambda x: isinstance(x, CacheByRow))
