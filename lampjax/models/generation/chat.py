"""The cache of the last single text, from which a prompt that begins in the same way goes on.

One cache is kept in the whole process. It is freed with the weights that it was made from.
"""

import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt


class KeptCache(NamedTuple):
    cache: Any
    room: int
    #: The tokens that it has read.
    tokens: npt.NDArray[np.int32]

    def shared_with(self, text: npt.NDArray[np.int32]) -> int:
        """How many tokens of `text` need no reading. The last always does, for its logits."""
        length = min(len(self.tokens), len(text) - 1)
        return int(np.append(self.tokens[:length] != text[:length], True).argmax())


class _Entry(NamedTuple):
    kept: KeptCache
    #: The model and all else but the weights that the cache depends on.
    identity: Any
    weights: list[weakref.ref[Any]]


_last: dict[None, _Entry] = {}


def keep(kept: KeptCache, setup: Any, params: Any) -> None:
    arrays, structure = jax.tree.flatten(params)
    # A NumPy array may be written to, and an interrupted call may have used up the cache.
    if all(
        isinstance(x, jax.Array) and not x.is_deleted()
        for x in (*arrays, *jax.tree.leaves(kept.cache))
    ):
        weights = [weakref.ref(x, lambda _: _last.clear()) for x in arrays]
        _last[None] = _Entry(kept, _identity(setup, structure), weights)


def take(setup: Any, params: Any) -> KeptCache | None:
    """The kept cache, if it is of this model and these weights. Nothing is kept afterwards."""
    entry, (arrays, structure) = _last.pop(None, None), jax.tree.flatten(params)
    if entry is None or entry.identity != _identity(setup, structure):
        return None
    is_same = all(old() is new for old, new in zip(entry.weights, arrays, strict=True))
    return entry.kept if is_same else None


def _identity(setup: Any, structure: Any) -> Any:
    config: Any = jax.config
    return setup, structure, config.jax_default_matmul_precision, config.jax_enable_x64
