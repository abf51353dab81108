"""Where a published model's files come from: a folder, or a repository on the Hugging Face hub."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from lampjax.core.types import NumpyArray
from lampjax.io import container
from lampjax.io.manifest import FOLDER_SEAL
from lampjax.models.hub.folder import Folder
from lampjax.models.hub.record import SaveRecord, record_in
from lampjax.models.hub.repository import Repository

FolderOrHubName: TypeAlias = str | os.PathLike[str]
Opened = TypeVar("Opened")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CHECKING_THREADS = 4


@contextlib.contextmanager
def reading(
    where: FolderOrHubName,
    revision: str | None,
    config: str,
    open_files: Callable[["Source"], Opened],
) -> Iterator[Opened]:
    """Yields the result of `open_files`, retrying until all its files come from the same save.

    Other threads compute the checksums while the `with` block copies the weights. A wrong checksum
    raises at the end of the block.
    """
    while True:
        source = Source(where, revision, config)
        try:
            opened = open_files(source)
        except (OSError, ValueError):
            if not source.has_changed():
                raise
        else:
            if not source.has_changed():
                break
    threads = ThreadPoolExecutor(_CHECKING_THREADS)
    try:
        checks = threads.map(FOLDER_SEAL.check, source.opened, source.opened.values())
        try:
            yield opened
        except ValueError:
            list(checks)  # Corruption may be what caused the error, so report it first.
            raise
        list(checks)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class Source:
    """The files of one model. A string is a hub name unless a folder of that name exists."""

    def __init__(
        self, source: FolderOrHubName, revision: str | None = None, config: str = CONFIG
    ) -> None:
        self.name, self.revision = os.fspath(source), revision
        path = Path(source).expanduser()
        self.is_folder = bool(self.name) and path.is_dir()
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file. Pass the folder that holds {config}.")
        if not self.is_folder and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a hub name such as 'distilbert/distilgpt2'."
            )
        if self.is_folder and revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}.")
        self._files = Folder(path, config) if self.is_folder else Repository(self.name, revision)
        #: The weights files that have been read.
        self.opened: dict[Path, container.Contents] = {}
        self._stamps: dict[str, object] = {}

    def path(self, name: str) -> Path:
        """The path of a file that must exist."""
        if (path := self.optional(name)) is None:
            is_adapter = name == CONFIG and self.optional(ADAPTER_CONFIG)
            repair = " It is an adapter: load its base model, and then use load_adapter."
            raise FileNotFoundError(f"{self.name} has no {name}.{repair if is_adapter else ''}")
        return path

    def optional(self, name: str) -> Path | None:
        """The path of a file, or None if it does not exist. Raises if the hub cannot say which."""
        path = self._files.find(name)
        self._stamps.setdefault(name, _stamp(path))
        return path

    def has_changed(self) -> bool:
        """Whether a save has replaced, added or removed a file since that file was looked for."""
        return self.is_folder and any(
            _stamp(self._files.find(name)) != stamp for name, stamp in self._stamps.items()
        )

    def tensors_in(self, name: str) -> dict[str, NumpyArray]:
        """The tensors of one file, as read-only views of it."""
        return self._read(self.path(name))[0].arrays

    @functools.cached_property
    def tensors(self) -> dict[str, NumpyArray]:
        """Every tensor of the model by its published name, from one file or from its shards."""
        try:
            if self.optional(WEIGHTS):
                return self.tensors_in(WEIGHTS)
        except ConnectionError:
            # Offline, the cache may not know that a sharded model has no model.safetensors. Ignore
            # the error if the index of the shards is cached.
            if not (isinstance(self._files, Repository) and self._files.is_cached(INDEX)):
                raise
        if (index := self.optional(INDEX)) is None:
            raise FileNotFoundError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. Pickled weights, such as "
                "pytorch_model.bin, are never opened: convert them to safetensors."
            )
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(shard, str) and Path(shard).name == shard for shard in shards.values()
        ):
            raise ValueError(f"{index} needs a weight_map from tensors to the files beside it.")
        return self._joined_shards(sorted(set(shards.values())))

    def _joined_shards(self, names: list[str]) -> dict[str, NumpyArray]:
        paths = {name: self.optional(name) for name in names}
        # Read the shards that exist before reporting a missing one, since they can show that the
        # real cause is a damaged index.
        shards = {name: self._read(path) for name, path in paths.items() if path}
        arrays: dict[str, NumpyArray] = {}
        previous = None
        for name in names:
            if name not in shards:
                raise FileNotFoundError(f"{self.name} lacks {name}, which its index lists.")
            contents, record = shards[name]
            if previous and record and record.previous != previous:
                raise ValueError(
                    f"{self.name} is damaged: {name} is not of the same save as the shard before "
                    "it. Copy, download or save the model again."
                )
            if twice := sorted(contents.arrays.keys() & arrays.keys()):
                raise ValueError(f"{self.name}: {twice[0]} is in {name} and in another shard.")
            arrays |= contents.arrays
            previous = contents.metadata.get(FOLDER_SEAL.checksum_key)
        return arrays

    def _read(self, path: Path) -> tuple[container.Contents, SaveRecord | None]:
        """Memory-maps a weights file. The first call also checks the JSON files saved with it."""
        contents = container.read(path)
        if (record := record_in(path, contents)) and not self.opened:
            for name, fingerprint in record.texts.items():
                if text := self.optional(name):
                    fingerprint.check(text)
        self.opened[path] = contents
        return contents, record


def _stamp(path: Path | None) -> object:
    """A value that changes when the file is moved or replaced."""
    if path is not None:
        with contextlib.suppress(FileNotFoundError):
            return path, (status := path.stat()).st_ino, status.st_mtime_ns
    return path


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a {kind.__name__} but holds a {type(value).__name__}.")
    return value
