"""What lampjax adds to a safetensors file's metadata: a version, the entries and a checksum."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lampjax.core.types import NumpyArray
from lampjax.io.container import Contents, damaged
from lampjax.io.files import bytes_of, pieces
from lampjax.params.spec import Entry, layout_of

VERSION = 1


class Seal(NamedTuple):
    """The metadata keys for a format version, a JSON description and a checksum.

    The checksum covers the description and the tensors. Any one of the three keys marks a file as
    lampjax's, so damage to one key cannot turn the checks off.
    """

    version_key: str
    description_key: str
    checksum_key: str
    #: Further metadata, which is the same in every file.
    constants: Mapping[str, str]

    def metadata(self, description: object, arrays: Mapping[str, NumpyArray]) -> dict[str, str]:
        text = _compact(description)
        return {
            **self.constants,
            self.version_key: str(VERSION),
            self.description_key: text,
            self.checksum_key: _checksum(text, arrays),
        }

    def description(self, path: Path, contents: Contents) -> str | None:
        """Returns the file's description, or None if the file has none of these keys.

        No tensor is read, so the checksum is not verified.
        """
        metadata, keys = contents.metadata, self[:3]
        if not any(key in metadata for key in keys):
            return None
        version = metadata.get(self.version_key, "")
        if re.fullmatch("[0-9]{1,9}", version) and int(version) > VERSION:
            raise ValueError(
                f"{path} has format version {version}, which is newer than the version {VERSION} "
                "that this lampjax reads. Upgrade lampjax."
            )
        if version != str(VERSION) or not all(key in metadata for key in keys):
            raise damaged(path, "its format version, its description or its checksum is missing")
        if not self.constants.items() <= metadata.items():
            raise damaged(path, "its metadata has changed")
        if not contents.header.rstrip(b" ").endswith(b"}"):
            raise damaged(path, "its header's padding has changed")
        return metadata[self.description_key]

    def check(self, path: Path, contents: Contents) -> str | None:
        """Verifies the checksum and returns the description, or None without these keys."""
        text = self.description(path, contents)
        saved = contents.metadata.get(self.checksum_key)
        if text is not None and _checksum(text, contents.arrays) != saved:
            raise damaged(path, "its checksum does not match, so it has changed since it was saved")
        return text


#: The keys in the files of `lj.io.save`.
REGISTRY_SEAL = Seal("lampjax.version", "lampjax.registry", "lampjax.sha256", {})
#: The keys in the weights files of a model's or an adapter's folder. transformers requires
#: `format`.
FOLDER_SEAL = Seal(
    "lampjax.folder.version", "lampjax.folder", "lampjax.folder.sha256", {"format": "pt"}
)


class Manifest(NamedTuple):
    entries: list[Entry]
    #: The layout of the whole model, where the entries are only a part of it.
    layout: str | None


def stored_name(name: str) -> str:
    """The name under which an entry is stored. It is escaped, as safetensors reserves one name."""
    return "_" + name if re.fullmatch("_*__metadata__", name) else name


def metadata_for(manifest: Manifest, arrays: Mapping[str, NumpyArray]) -> dict[str, str]:
    whole = manifest.layout == layout_of((entry.name, entry.shape) for entry in manifest.entries)
    entries = [entry._asdict() for entry in manifest.entries]
    # The scales are stored beside the entries and not in them, so that older releases, which read
    # the same format version, ignore them.
    scales = {e["name"]: scale for e in entries if (scale := e.pop("scale")) is not None}
    parts = {"entries": entries, "layout": None if whole else manifest.layout}
    return REGISTRY_SEAL.metadata(parts | ({"scales": scales} if scales else {}), arrays)


def verified(path: Path, contents: Contents) -> Manifest | None:
    """Verifies the file's checksums. Returns its manifest, or None unless `lj.io.save` wrote it."""
    FOLDER_SEAL.check(path, contents)
    if (description := REGISTRY_SEAL.check(path, contents)) is None:
        return None
    registry = json.loads(description)
    entries = [
        Entry(**e | {"shape": tuple(e["shape"])}, scale=registry.get("scales", {}).get(e["name"]))
        for e in registry["entries"]
    ]
    return Manifest(entries, registry["layout"])


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(description: str, arrays: Mapping[str, NumpyArray]) -> str:
    names = sorted(arrays)
    tensors = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = hashlib.sha256((description + _compact(tensors)).encode())
    for name in names:
        data = bytes_of(arrays[name])
        for part in pieces(data):
            digest.update(data[part].data)
    return digest.hexdigest()
