"""Multi-head attention, and its cache for decoding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import as_dtype, is_float
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike
from lampjax.nn.heads import attend, attend_to_cache, stored, visible
from lampjax.nn.inputs import as_rate, as_variable, positive
from lampjax.nn.linear import Linear
from lampjax.params import Module, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    """What attention has decoded so far. It is a pytree of fixed shape, so a loop can carry it."""

    #: Both are (..., key heads, length, head width).
    keys: Array
    values: Array
    #: How many positions are filled.
    position: Array


class MultiHeadAttention(Module):
    """Attention from x (..., T, dim) to itself, or to a context (..., S, context_dim).

    `mask` is true where a query may attend, and broadcasts to (..., heads, T, S); for padding given
    as (batch, S), pass `mask[:, None, None, :]`. With fewer `key_heads`, groups of query heads
    share their keys and values. `dropout` applies to the attention weights.

    >>> layer = nn.MultiHeadAttention(8, 2)
    >>> params = layer.init(jax.random.key(0))
    >>> layer(params, np.ones((3, 5, 8)), causal=True).shape
    (3, 5, 8)
    >>> y, cache = layer.decode(params, np.ones((3, 1, 8)), layer.init_cache(3, 20))
    >>> y.shape, int(cache.position)
    ((3, 1, 8), 1)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        dropout: float = 0.0,
        *,
        bias: bool = True,
        context_dim: int | None = None,
        key_heads: int | None = None,
    ) -> None:
        self.dim, self.heads = positive(self, "dim", dim), positive(self, "heads", heads)
        self.key_heads = positive(self, "key_heads", heads if key_heads is None else key_heads)
        self.context_dim = positive(
            self, "context_dim", dim if context_dim is None else context_dim
        )
        self.dropout = as_rate(self, "the dropout rate", dropout)
        if dim % heads:
            raise ValueError(f"{describe(self)}: dim {dim} does not divide into {heads} heads.")
        if heads % self.key_heads:
            raise ValueError(f"{describe(self)}: key_heads {key_heads} must divide {heads} heads.")
        shared = self.key_heads * dim // heads
        # Glorot's bound for the three projections taken as one matrix, as in PyTorch.
        bound = math.sqrt(6 / (self.context_dim + 3 * dim))
        start = {"init": init.uniform(-bound, bound), "bias_init": init.zeros}
        self.query = Linear(dim, dim, bias, **start)
        self.key = Linear(self.context_dim, shared, bias, **start)
        self.value = Linear(self.context_dim, shared, bias, **start)
        self.out = Linear(dim, dim, bias, bias_init=init.zeros)

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool = False,
    ) -> Variable:
        x = self._sequence(x, self.dim)
        source = self._sequence(x if context is None else context, self.context_dim)
        if source.shape[:-2] != x.shape[:-2]:
            raise ShapeError(
                f"{describe(self)} needs the same batch axes on x, {x.shape}, and on its context, "
                f"{source.shape}."
            )
        if mask is not None:
            mask = self._full_rank(mask, x.shape, source.shape[-2])
            # A hidden NaN would otherwise reach the gradients of the projections.
            x, source = visible(x, mask, -1), visible(source, mask, -2)
        q, k, v = self.query(params, x), self.key(params, source), self.value(params, source)
        key = params.next_key() if self.dropout and params.training else None
        return self.out(params, attend(q, k, v, mask, self.heads, causal, self.dropout, key=key))

    def init_cache(
        self, batch: int | Sequence[int], length: int, dtype: Any = "float32"
    ) -> KeyValueCache:
        """An empty cache with room for `length` positions. `batch` is a size or a shape."""
        length, dtype = positive(self, "the cache's length", length), as_dtype(dtype)
        if not is_float(dtype):
            raise TypeError(f"{describe(self)}: a cache holds floats, not {dtype}.")
        shape = (*as_shape(batch), self.key_heads, length, self.dim // self.heads)
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    def decode(
        self, params: Params, x: TensorLike, cache: KeyValueCache, *, mask: TensorLike | None = None
    ) -> tuple[Variable, KeyValueCache]:
        """Causal self-attention for the next positions, x (..., T, dim), and the cache after them.

        `mask` broadcasts to (..., heads, T, the cache's length). Running out of room raises
        IndexError, or under plain `jax.jit` gives NaN.
        """
        x, (*batch, heads, length, width) = self._sequence(x, self.dim), cache.keys.shape
        if (tuple(batch), heads, width) != (x.shape[:-2], self.key_heads, self.dim // self.heads):
            raise ShapeError(
                f"{describe(self)} got shape {x.shape} with a cache of shape {cache.keys.shape}. "
                f"Make it with this layer's init_cache({x.shape[:-2]}, length)."
            )
        if x.shape[-2] > length:
            raise IndexError(
                f"{describe(self)}: {x.shape[-2]} positions overflow a cache of length {length}."
            )
        mask = None if mask is None else self._full_rank(mask, x.shape, length)
        keys = stored(cache.keys, self.key(params, x), cache.position).value
        values = stored(cache.values, self.value(params, x), cache.position).value
        key = params.next_key() if self.dropout and params.training else None
        q = self.query(params, x)
        y = attend_to_cache(q, keys, values, cache.position, mask, self.dropout, key=key)
        return self.out(params, y), KeyValueCache(keys, values, cache.position + x.shape[-2])

    def _sequence(self, x: TensorLike, features: int) -> Variable:
        x = as_variable(x)
        if x.ndim < 2 or x.shape[-1] != features:
            raise ShapeError(
                f"{describe(self)} takes shape (..., time, {features}) but got shape {x.shape}."
            )
        return x

    def _full_rank(self, mask: TensorLike, x: Shape, keys: int) -> Variable:
        mask, full = as_variable(mask), (*x[:-2], self.heads, x[-2], keys)
        if mask.dtype != bool:
            raise TypeError(
                f"{describe(self)}: the mask must be boolean, true where a query may attend, but "
                f"has dtype {mask.dtype}. Make one with a comparison."
            )
        shape = (1,) * (len(full) - mask.ndim) + mask.shape
        fits = len(shape) == len(full) and all(
            n in (1, m) for n, m in zip(shape, full, strict=True)
        )
        # Such a mask fits by coincidence if its first axis was meant for the batch.
        unclear = len(x) > 2 and 1 < mask.ndim < len(full) and mask.shape[0] == x[0] != 1
        if unclear or not fits:
            raise ShapeError(
                f"{describe(self)} takes a mask that broadcasts to (..., heads, queries, keys) = "
                f"{full} but got shape {mask.shape}{', which is ambiguous' if fits else ''}. "
                "Pass mask[:, None, None, :] for (batch, keys), mask[:, None] for (batch, queries, "
                "keys), or mask[None, None] for (queries, keys)."
            )
        return mask.reshape(shape)
