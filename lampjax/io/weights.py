"""Saving and loading Registries."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh

from lampjax.core.convert import as_dtype, is_float, narrow
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape
from lampjax.core.sharding import checked_mesh, split_weight
from lampjax.core.storage import TensorLike
from lampjax.io import container
from lampjax.io.files import PathLike, as_path, copied, on_host
from lampjax.io.manifest import Manifest, metadata_for, stored_name, verified
from lampjax.params import Module, Registry
from lampjax.params.spec import Entry

#: Entries with their arrays, by name.
_Found = dict[str, tuple[Entry, npt.NDArray[Any]]]


def save(path: PathLike, params: Mapping[str, TensorLike]) -> None:
    """Writes a Registry, or a mapping from names to tensors, as one safetensors file.

    Kinds, frozen flags and a checksum go into its metadata. If the save fails or is killed, an
    earlier file stays whole.

    >>> path = getfixture("tmp_path") / "weights.safetensors"
    >>> params = lj.Registry({"w": [1.0, 2.0], "b": 0.5}).freeze("b")
    >>> lj.io.save(path, params)
    >>> lj.io.load(path) == params
    True
    """
    target = as_path(path)
    if not isinstance(params, Mapping) or not all(
        isinstance(name, str) and not isinstance(x, Mapping) for name, x in params.items()
    ):
        raise TypeError(
            "save takes a Registry, such as model.init(key) or state.params, or a flat mapping "
            f"from names to tensors, but got a {type(params).__name__} that is neither."
        )
    params = params if isinstance(params, Registry) else Registry(params)
    arrays = {}
    for name, x in params.arrays().items():
        array = on_host(x, name)
        # NumPy leaves, which a tree map can leave, are saved as the Registry would read them.
        arrays[stored_name(name)] = array if isinstance(x, jax.Array) else narrow(array)
    manifest = Manifest(list(params.entries), params.layout)
    container.write(target, arrays, metadata_for(manifest, arrays))


def load(
    path: PathLike, like: Module | Registry | None = None, *, mesh: Mesh | None = None
) -> Registry:
    """The Registry in a safetensors file, which `save` or another tool wrote.

    With `like`, names, shapes and dtypes must be those of that model or Registry, and the error
    lists every difference. With a `mesh`, each entry is read straight into its shards.

    >>> path = getfixture("tmp_path") / "weights.safetensors"
    >>> model = nn.Linear(3, 2)
    >>> lj.io.save(path, model.init(jax.random.key(0)))
    >>> list(lj.io.load(path, like=model))
    ['bias', 'weight']
    """
    path = as_path(path)
    wanted = None if like is None else _wanted(like)
    mesh = None if mesh is None else checked_mesh(mesh)
    contents = container.read(path)
    manifest = verified(path, contents)
    if manifest is None:
        found, layout = {name: _foreign(name, x) for name, x in contents.arrays.items()}, None
    else:
        found = {e.name: (e, contents.arrays[stored_name(e.name)]) for e in manifest.entries}
        layout = manifest.layout
    if wanted is not None:
        _check_same(path, found, wanted.entries)
        found = {
            name: (wanted.entries[name].adopt(entry, flagged=manifest is not None), x)
            for name, (entry, x) in found.items()
        }
        layout = wanted.layout

    pairs = []
    for name, (entry, x) in found.items():
        try:
            if manifest is not None:
                as_dtype(x.dtype)  # Our own 64-bit weights come back exactly or not at all.
            pairs.append((entry, _on_devices(x, mesh)))
        except ValueError as error:
            raise ValueError(f"{path}: {name}: {error}") from None
    return Registry.from_entries(pairs, layout)


def _foreign(name: str, x: npt.NDArray[Any]) -> tuple[Entry, npt.NDArray[Any]]:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return Entry(name, x.shape, dtype.name, "parameter" if is_float(dtype) else "buffer"), x


def _on_devices(x: npt.NDArray[Any], mesh: Mesh | None) -> jax.Array:
    # On CPU a device array may share a NumPy array's memory, which must not be the file's.
    if mesh is None:
        return jax.device_put(narrow(copied(x)))
    sharding = split_weight(mesh, x.shape)
    return jax.make_array_from_callback(x.shape, sharding, lambda at: narrow(copied(x[at])))


class _WantedEntry(NamedTuple):
    entry: Entry
    #: The shape of the value, which in a stacked ensemble has more axes than the entry.
    shape: Shape
    #: None for any float, as a model leaves that to `init`.
    dtype: np.dtype[Any] | None

    def adopt(self, saved: Entry, flagged: bool) -> Entry:
        """The entry to load. The model decides what it is, and the file whether it is frozen."""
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
    if not isinstance(like, Module):
        raise TypeError(f"like must be a Module or a Registry, not {type(like).__name__}.")
    entries, layout = {}, None
    for name, declared in like.parameters().items():
        frozen = not declared.trainable and declared.kind != "buffer"
        entry = Entry(name, declared.stored_shape, "", declared.kind, frozen)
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
        if want.dtype is None and not is_float(x.dtype):
            yield f"{name} has dtype {x.dtype} in the file, but a float is expected"
        held = jax.dtypes.canonicalize_dtype
        if want.dtype is not None and held(x.dtype) != held(want.dtype):
            yield f"{name} has dtype {x.dtype} in the file, but {want.dtype} is expected"
    for name, (_, x) in found.items():
        if name not in wanted:
            yield f"{name} is in the file (shape {x.shape}) but is not expected"
