"""Keeps the cache of the last single text, so that a chat's next turn reads only its new tokens.

The whole process keeps one cache, which is freed when the weights that it was made from are.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.types import PyTree
from lampjax.params import Registry


class KeptCache(NamedTuple):
    cache: PyTree
    room: int
    #: The tokens whose keys and values are in the cache.
    tokens: npt.NDArray[np.int32]

    def shared_with(self, text: npt.NDArray[np.int32]) -> int:
        """How many leading tokens of `text` are cached. The last is always read, for its logits."""
        length = min(len(self.tokens), len(text) - 1)
        return int(np.append(self.tokens[:length] != text[:length], True).argmax())


class _KeptWithOwner(NamedTuple):
    kept: KeptCache
    #: Everything except the weights that the cache depends on: the model and JAX's settings.
    identity: Any
    weights: list[weakref.ref[Any]]


_last: dict[None, _KeptWithOwner] = {}


def keep(kept: KeptCache, setup: Hashable, params: Registry) -> None:
    arrays, structure = jax.tree.flatten(params)
    # Do not keep the cache if the weights are NumPy arrays, which could change in place, or if an
    # interrupted call has donated the cache's buffers.
    if all(
        isinstance(x, jax.Array) and not x.is_deleted()
        for x in (*arrays, *jax.tree.leaves(kept.cache))
    ):
        weights = [weakref.ref(x, lambda _: _last.clear()) for x in arrays]
        _last[None] = _KeptWithOwner(kept, _identity(setup, structure), weights)


def take(setup: Hashable, params: Registry) -> KeptCache | None:
    """Removes the kept cache, and returns it if it was made by this model with these weights."""
    last, (arrays, structure) = _last.pop(None, None), jax.tree.flatten(params)
    if last is None or last.identity != _identity(setup, structure):
        return None
    is_same = all(old() is new for old, new in zip(last.weights, arrays, strict=True))
    return last.kept if is_same else None


def _identity(setup: Hashable, structure: Any) -> Any:
    config: Any = jax.config
    return setup, structure, config.jax_default_matmul_precision, config.jax_enable_x64
