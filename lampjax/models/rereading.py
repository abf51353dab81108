"""Decoding under a `LongRopeScaling`, whose frequencies change once a text passes a length.

All that a cache holds of that text is then out of date, in every layer. So the cache also keeps
the ids, from which it is made again.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.autodiff import cond
from lampjax.core.storage import TensorLike
from lampjax.models.stack import Caches
from lampjax.nn.cache import CacheByRow, KeyValueCache
from lampjax.ops import lookup
from lampjax.ops.cache import written_at
from lampjax.params import Params
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheWithIds(KeyValueCache):
    #: (..., length): the token in each slot.
    ids: Array

    def reorder(self, order: TensorLike) -> "CacheWithIds":
        return CacheWithIds(**vars(super().reorder(order)), ids=lookup(self.ids, order).value)


def with_ids(cache: Caches, ids: Array) -> Caches:
    """The first layer's cache keeps the ids for all."""
    kind = CacheByRow if isinstance(cache[0], CacheByRow) else CacheWithIds
    return kind(**vars(cache[0]) | {"ids": ids}), *cache[1:]


def advance_and_reread(
    advance: Callable[[Params, Variable, Caches, Any], tuple[Variable, Caches]],
    lengths: Collection[int],
    params: Params,
    ids: Variable,
    cache: Caches,
    mask: TensorLike | None,
) -> tuple[Variable, Caches]:
    """`advance`, which starts again from the first token if a text has passed one of `lengths`."""
    first = cache[0]
    if not isinstance(first, CacheWithIds | CacheByRow) or first.ids is None:
        raise TypeError("Under LongRopeScaling a cache also keeps the ids. Use model.init_cache.")
    features, after = advance(params, ids, cache, mask)
    seen = written_at(first.position, first.ids, ids.value.astype(first.ids.dtype), -1)
    real, position = _filled(after[0]), after[0].position

    def reread(params: Params, features: Variable, after: Caches) -> tuple[Variable, Caches]:
        again, filled = advance(params, Variable(seen), jax.tree.map(jnp.zeros_like, after), real)
        steps = lax.broadcasted_iota(int, features.shape, features.ndim - 2)
        starts = jnp.expand_dims(first.position, range(jnp.ndim(first.position), features.ndim))
        newest = jnp.take_along_axis(again.value, starts + steps, -2, mode="clip")
        return Variable(newest), tuple(dataclasses.replace(x, position=position) for x in filled)

    if within_reach := [n for n in lengths if n < real.shape[-1]]:
        had, has = _filled(first).sum(-1), real.sum(-1)
        passed = jnp.stack([(had > 0) & (had <= n) & (has > n) for n in within_reach]).any()
        features, after = cond(passed, reread, lambda _, *same: same, params, features, after)
    return features, with_ids(after, seen)


def _filled(cache: KeyValueCache) -> Array:
    if isinstance(cache, CacheByRow):
        return jnp.arange(cache.keys.shape[2])[None] < cache.position[:, None]
    return cache.real
