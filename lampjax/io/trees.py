"""Converting any pytree to flat entries that are named by their paths, and back."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.keys import is_key
from lampjax.core.storage import Storage
from lampjax.core.types import NumpyArray, PyTree
from lampjax.io.files import on_host
from lampjax.params import Registry
from lampjax.params.spec import Entry


class Leaf(NamedTuple):
    value: Any
    #: The leaf's entry, if it is in a Registry.
    entry: Entry | None

    @property
    def data(self) -> Any:
        """The leaf as an array or a ShapeDtypeStruct. A random key gives its raw bits."""
        if is_key(self.value):
            return jax.random.key_data(self.value)
        if _holds_keys(self.value):
            return jax.eval_shape(jax.random.key_data, self.value)
        return self.value if hasattr(self.value, "shape") else np.asarray(self.value)


def _holds_keys(x: Any) -> bool:
    """Whether `x` has the dtype of a random key. Unlike `is_key`, it takes a ShapeDtypeStruct."""
    return jnp.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key)


def _is_whole(node: Any) -> bool:
    return isinstance(node, Registry | Storage)


def leaves_of(tree: PyTree) -> dict[str, Leaf]:
    """The leaves in the tree's order, under names such as `opt_state/0/mu/head.bias`."""
    named = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_whole):
        place = jax.tree_util.keystr(path, simple=True, separator="/")
        if isinstance(node, Registry):
            held = zip(node.entries, node.arrays().values(), strict=True)
            named += [
                (f"{place}/{entry.name}", Leaf(x, entry))
                for entry, value in held
                # The state of a masked optimizer has no array for some entries.
                for x in jax.tree.leaves(value)
            ]
        else:
            named.append((place, Leaf(node.value if isinstance(node, Storage) else node, None)))
    for name, count in collections.Counter(name for name, _ in named).items():
        if count > 1:
            raise ValueError(f"two leaves of the tree have the path {name!r}. Rename one's key.")
    return dict(named)


def flattened(tree: PyTree) -> list[tuple[Entry, NumpyArray]]:
    pairs = []
    for name, leaf in leaves_of(tree).items():
        x = on_host(leaf.data, name or "the tree")
        entry = leaf.entry or Entry(name, x.shape, x.dtype.name, "buffer")
        pairs.append((entry._replace(name=name), x))
    return pairs


def rebuilt(like: PyTree, values: Mapping[str, Any], frozen: Mapping[str, bool]) -> PyTree:
    """Builds a pytree like `like` from `values` and `frozen` flags, which are both given by name.

    Each leaf gets the type that it has in `like`: an array, a random key or a Python number.
    """

    def typed(old: Any, new: Any) -> Any:
        if _holds_keys(old):
            return jax.random.wrap_key_data(new, dtype=old.dtype)
        return new if hasattr(old, "shape") else new.item()

    def flagged(path: Any, node: Any) -> Any:
        if not isinstance(node, Registry):
            return node
        place = jax.tree_util.keystr(path, simple=True, separator="/")
        entries = (
            e._replace(frozen=frozen.get(f"{place}/{e.name}", e.frozen)) for e in node.entries
        )
        return Registry.from_entries(zip(entries, node.arrays().values(), strict=True), node.layout)

    leaves = [typed(leaf.value, values[name]) for name, leaf in leaves_of(like).items()]
    tree = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return jax.tree.map_with_path(flagged, tree, is_leaf=_is_whole)
