"""What lampjax adds to a safetensors file's metadata: a version, the entries and a checksum."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy.typing as npt

from lampjax.io.container import Contents, damaged
from lampjax.io.files import bytes_of
from lampjax.params.spec import Entry, layout_of

VERSION = 1
# Any one of these marks a file as ours, so damage to one cannot turn the checks off.
_VERSION, _REGISTRY, _CHECKSUM = _KEYS = "lampjax.version", "lampjax.registry", "lampjax.sha256"


class Manifest(NamedTuple):
    entries: list[Entry]
    #: The layout of the whole model, where the entries are only a part of it.
    layout: str | None


def stored_name(name: str) -> str:
    """The name of an entry's tensor. safetensors keeps `__metadata__` for itself."""
    return "_" + name if re.fullmatch("_*__metadata__", name) else name


def metadata_for(manifest: Manifest, arrays: Mapping[str, npt.NDArray[Any]]) -> dict[str, str]:
    whole = manifest.layout == layout_of((entry.name, entry.shape) for entry in manifest.entries)
    entries = [entry._asdict() for entry in manifest.entries]
    # Beside the entries, where every release that reads this version passes over them.
    scales = {e["name"]: scale for e in entries if (scale := e.pop("scale")) is not None}
    parts = {"entries": entries, "layout": None if whole else manifest.layout}
    registry = _compact(parts | ({"scales": scales} if scales else {}))
    return {_VERSION: str(VERSION), _REGISTRY: registry, _CHECKSUM: _checksum(registry, arrays)}


def verified(path: Path, contents: Contents) -> Manifest | None:
    """The manifest of a file that is as it was saved; None for another tool's file."""
    metadata = contents.metadata
    if not any(key in metadata for key in _KEYS):
        return None
    version = metadata.get(_VERSION, "")
    if re.fullmatch("[0-9]{1,9}", version) and int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version {VERSION} "
            "that this lampjax reads. Upgrade lampjax."
        )
    if version != str(VERSION) or not all(key in metadata for key in _KEYS):
        raise damaged(path, "its format version, its list of entries or its checksum is missing")
    if not contents.header.rstrip(b" ").endswith(b"}"):
        raise damaged(path, "its header's padding has changed")
    if _checksum(metadata[_REGISTRY], contents.arrays) != metadata[_CHECKSUM]:
        raise damaged(path, "its checksum does not match, so it has changed since it was saved")
    registry = json.loads(metadata[_REGISTRY])
    entries = [
        Entry(**e | {"shape": tuple(e["shape"])}, scale=registry.get("scales", {}).get(e["name"]))
        for e in registry["entries"]
    ]
    return Manifest(entries, registry["layout"])


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(registry: str, arrays: Mapping[str, npt.NDArray[Any]]) -> str:
    names = sorted(arrays)
    tensors = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = hashlib.sha256((registry + _compact(tensors)).encode())
    for name in names:
        digest.update(bytes_of(arrays[name]).data)
    return digest.hexdigest()
