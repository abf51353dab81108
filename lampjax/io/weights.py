"""Saving and loading Registries, and pytrees that hold them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from lampjax.core.convert import as_dtype, is_inexact, narrow
from lampjax.core.errors import ShapeError
from lampjax.core.keys import is_key
from lampjax.core.shapes import Shape
from lampjax.core.sharding import replicated
from lampjax.core.types import NumpyArray, PyTree
from lampjax.io import container, trees
from lampjax.io.files import PathLike, as_path, copied, on_host
from lampjax.io.manifest import Manifest, metadata_for, stored_name, verified
from lampjax.params import Module, Registry
from lampjax.params.sharding import MeshLike, mesh_in, new_layouts
from lampjax.params.spec import Entry, kind_of, other_scale

Tree = TypeVar("Tree")
#: Entries with their arrays, by name.
_Found = dict[str, tuple[Entry, NumpyArray]]


def save(path: PathLike, params: PyTree) -> None:
    """Saves a Registry, or any pytree of arrays, as one safetensors file.

    The file also records each entry's kind and frozen flag, and a checksum. Saving is atomic: if it
    fails or is killed, an earlier file at the path stays whole. All the values are gathered in host
    memory first, and with several processes, every process must call `save`.

    Args:
        path: The file to write. Its folder must exist. A URL is refused.
        params: A Registry, or any pytree of arrays, numbers, Registries and random keys. A pytree's
            leaves are stored under their paths, such as `opt/0/mu/weight`. A flat mapping from
            names to tensors is saved as a Registry.

    Raises:
        TypeError: If `params` is a model, is being traced, or has a dtype that safetensors lacks.
        OSError: If the file cannot be written.

    Examples:
        >>> path = getfixture("tmp_path") / "weights.safetensors"
        >>> params = lj.Registry({"w": [1.0, 2.0], "b": 0.5}).freeze("b")
        >>> lj.io.save(path, params)
        >>> lj.io.load(path) == params
        True
    """
    target = as_path(path)
    if isinstance(params, Module):
        raise TypeError("a model holds no values. Save its Registry, such as state.params.")
    if _is_flat(params):
        registry = params if isinstance(params, Registry) else Registry(params)
        pairs, layout = [], registry.layout
        for entry, x in zip(registry.entries, registry.arrays().values(), strict=True):
            array = on_host(x, entry.name)
            # A tree map can put NumPy arrays in a Registry. Narrow their dtype as reading them
            # would.
            pairs.append((entry, array if isinstance(x, jax.Array) else narrow(array)))
    else:
        pairs, layout = trees.flattened(params), None
    arrays = {stored_name(entry.name): x for entry, x in pairs}
    manifest = Manifest([entry for entry, _ in pairs], layout)
    container.write(target, arrays, metadata_for(manifest, arrays))


def _is_flat(tree: PyTree) -> bool:
    """Whether `tree` is a Registry, or a flat mapping from names to tensors."""

    def is_tensor(x: Any) -> bool:
        if isinstance(x, list | tuple):
            return all(isinstance(n, int | float) for n in jax.tree.leaves(x)) and type(x) is list
        return isinstance(x, int | float) or (hasattr(x, "__array__") and not is_key(x))

    return isinstance(tree, Registry) or (
        isinstance(tree, Mapping)
        and all(isinstance(k, str) and is_tensor(x) for k, x in tree.items())
    )


@overload
def load(
    path: PathLike, like: Module | Registry | None = None, *, mesh: MeshLike | None = None
) -> Registry: ...
@overload
def load(path: PathLike, like: Tree, *, mesh: MeshLike | None = None) -> Tree: ...
def load(path: PathLike, like: PyTree = None, *, mesh: MeshLike | None = None) -> PyTree:
    """Loads a safetensors file, which [`save`][lj.io.save] or another tool wrote.

    A file from `save` comes back with the same bits, kinds and frozen flags. In another tool's
    file, names and axes are taken as they are. Without `like`, its floats become trainable weights
    and its other tensors Buffers.

    Args:
        path: The file to read.
        like: A model, a Registry or any pytree, whose names, shapes and dtypes the file must have.
            A model accepts any float dtype where it declares none. `like` also decides the kind of
            each entry and, for another tool's file, which are frozen. By default nothing is
            compared.
        mesh: A mesh over which to split the entries, as `model.init(key, mesh=mesh)` does. Each
            entry is read straight into its shards.

    Returns:
        A Registry. If `like` is another kind of pytree, the result has its structure and its types
        instead.

    Raises:
        ShapeError: If a shape differs from that in `like`. The message lists every difference.
        ValueError: If names or dtypes differ from those in `like`, or if the file is damaged, is in
            another format, or needs a newer lampjax. Nothing is ever unpickled.
        OSError: If the file is missing or unreadable.

    Examples:
        >>> path = getfixture("tmp_path") / "weights.safetensors"
        >>> model = nn.Linear(3, 2)
        >>> lj.io.save(path, model.init(jax.random.key(0)))
        >>> list(lj.io.load(path, like=model))
        ['bias', 'weight']
    """
    path = as_path(path)
    contents = container.read(path)
    manifest = verified(path, contents)
    if manifest is None:
        found, layout = {name: _foreign(name, x) for name, x in contents.arrays.items()}, None
    else:
        found = {e.name: (e, contents.arrays[stored_name(e.name)]) for e in manifest.entries}
        layout = manifest.layout
    if not isinstance(like, Module | Registry | None):
        return _tree_like(like, path, found, mesh)
    if like is not None:
        wanted = _wanted(like)
        _check_same(path, found, wanted.entries)
        found = {
            name: (wanted.entries[name].adopt(entry, flagged=manifest is not None), x)
            for name, (entry, x) in found.items()
        }
        layout = wanted.layout
    layouts = new_layouts(mesh, {name: x.shape for name, (_, x) in found.items()})
    pairs = [
        (entry, _on_devices(f"{path}: {name}", x, layouts.get(name), exact=manifest is not None))
        for name, (entry, x) in found.items()
    ]
    return Registry.from_entries(pairs, layout)


def _tree_like(like: Tree, path: Path, found: _Found, mesh: MeshLike | None) -> Tree:
    if _is_flat(like):  # In a flat mapping a list is one tensor, as it was for `save`.
        like = {k: np.array(x) if isinstance(x, list) else x for k, x in like.items()}  # type: ignore[attr-defined,assignment]
    leaves = trees.leaves_of(like)
    wanted = {}
    for name, leaf in leaves.items():
        x = leaf.data
        if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
            raise TypeError(f"like is a model or a pytree of arrays, but holds {leaf.value!r}.")
        wanted[name] = _WantedEntry(
            leaf.entry or Entry(name, x.shape, x.dtype.name), x.shape, x.dtype
        )
    _check_same(path, found, wanted)
    # An optimizer's statistic is sharded like its weight only if it has the weight's shape.
    entries = {n: x.entry for n, x in leaves.items() if x.entry and x.entry.shape == x.data.shape}
    layouts = new_layouts(mesh, {entry.name: entry.shape for entry in entries.values()})
    values: dict[str, Any] = {}
    for name, leaf in leaves.items():
        x, sharding = found[name][1], getattr(leaf.value, "sharding", None)
        if not isinstance(leaf.value, jax.Array | jax.ShapeDtypeStruct):
            values[name] = copied(x)
            continue
        if mesh is not None:
            whole = replicated(mesh_in(mesh))
            sharding = layouts[entries[name].name] if name in entries else whole
        sharding = sharding if isinstance(sharding, NamedSharding) else None
        # A weakly typed leaf began as a Python number, which was saved in 64 bits and may be
        # narrowed.
        values[name] = _on_devices(f"{path}: {name}", x, sharding, exact=not leaf.data.weak_type)
    return trees.rebuilt(like, values, {name: entry.frozen for name, (entry, _) in found.items()})


def _foreign(name: str, x: NumpyArray) -> tuple[Entry, NumpyArray]:
    """Makes up an entry for a tensor from another tool's file, which has no manifest."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return Entry(name, x.shape, dtype.name, kind_of(dtype)), x


def _on_devices(what: str, x: NumpyArray, sharding: NamedSharding | None, exact: bool) -> jax.Array:
    try:
        if exact:
            # This raises for 64-bit weights outside x64 mode, rather than rounding them.
            as_dtype(x.dtype)
        # Copy first: on a CPU, the device array could otherwise keep using the mapped file.
        if sharding is None:
            return jax.device_put(narrow(copied(x)))
        return jax.make_array_from_callback(x.shape, sharding, lambda at: narrow(copied(x[at])))
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


class _WantedEntry(NamedTuple):
    entry: Entry
    #: The shape of the value, which in a stacked ensemble has more axes than the entry.
    shape: Shape
    #: The dtype, or None to accept any float, because a model leaves that choice to `init`.
    dtype: np.dtype[Any] | None

    def adopt(self, saved: Entry, flagged: bool) -> Entry:
        """Combines the two entries: `like` decides the kind, and the file whether it is frozen.

        `flagged` says that the file records frozen flags, as only lampjax's files do.
        """
        same_role = (saved.kind == "buffer") == (self.entry.kind == "buffer")
        frozen = saved.frozen if flagged and same_role else self.entry.frozen
        return self.entry._replace(dtype=self.entry.dtype or saved.dtype, frozen=frozen)


class _Wanted(NamedTuple):
    entries: dict[str, _WantedEntry]
    layout: str | None


def _wanted(like: Module | Registry) -> _Wanted:
    if isinstance(like, Registry):
        pairs = zip(like.entries, like.arrays().values(), strict=True)
        return _Wanted({e.name: _WantedEntry(e, x.shape, x.dtype) for e, x in pairs}, like.layout)
    entries, layout = {}, None
    for name, declared in like.parameters().items():
        entry = declared.entry(name, "")
        entries[name], layout = _WantedEntry(entry, entry.shape, declared.dtype), declared.layout
    return _Wanted(entries, layout)


def _check_same(path: Path, found: _Found, wanted: Mapping[str, _WantedEntry]) -> None:
    if differences := list(_differences(found, wanted)):
        misshapen = any(found[n][1].shape != wanted[n].shape for n in found.keys() & wanted.keys())
        raise (ShapeError if misshapen else ValueError)(
            f"{path} does not fit `like`:\n  " + "\n  ".join(differences) + "\nTo take a part of "
            "the file or convert its dtypes, load it without `like` and use params.merge(loaded)."
        )


def _differences(found: _Found, wanted: Mapping[str, _WantedEntry]) -> Iterator[str]:
    for name, want in wanted.items():
        if name not in found:
            yield f"{name} is missing from the file (expected shape {want.shape})"
            continue
        x = found[name][1]
        if x.shape != want.shape:
            yield f"{name} has shape {x.shape} in the file, but {want.shape} is expected"
        if want.dtype is None and not is_inexact(x.dtype):
            yield f"{name} has dtype {x.dtype} in the file, but a float is expected"
        if complaint := other_scale(name, found[name][0].scale, want.entry.scale):
            yield complaint
        held = jax.dtypes.canonicalize_dtype
        if want.dtype is not None and held(x.dtype) != held(want.dtype):
            yield f"{name} has dtype {x.dtype} in the file, but {want.dtype} is expected"
    for name, (_, x) in found.items():
        if name not in wanted:
            yield f"{name} is in the file (shape {x.shape}) but is not expected"
