"""Where a published model's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy.typing as npt

from lampjax.io import container

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Source:
    """The files of one model. A string is a hub name unless a folder of that name exists."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(source), revision
        path = Path(source).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file. Pass the folder that holds config.json.")
        if self.folder is None and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a hub name such as 'distilbert/distilgpt2'."
            )
        if self.folder is not None and revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}.")

    def path(self, name: str) -> Path:
        """A file that must be there."""
        if (path := self._find(name)) is None:
            is_adapter = name == "config.json" and self.optional(ADAPTER_CONFIG)
            repair = " It is an adapter: load its base model, and then use load_adapter."
            raise FileNotFoundError(f"{self.name} has no {name}.{repair if is_adapter else ''}")
        return path

    def optional(self, name: str) -> Path | None:
        """A file that many checkpoints lack. Offline, one that is not in the cache is absent."""
        try:
            return self._find(name)
        except ConnectionError:
            return None

    def arrays(self) -> dict[str, npt.NDArray[Any]]:
        """Every tensor by its published name, as a read-only view of its file."""
        # Offline, the cache of a sharded model may not know that there is no single file.
        is_sharded = self._is_cached(INDEX)
        if not is_sharded and (path := self._find(WEIGHTS)) is not None:
            return container.read(path).arrays
        if (index := self._find(INDEX)) is None:
            raise FileNotFoundError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. Pickled weights, such as "
                "pytorch_model.bin, are never opened: convert them to safetensors."
            )
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(shard, str) and Path(shard).name == shard for shard in shards.values()
        ):
            raise ValueError(f"{index} needs a weight_map from tensors to the files beside it.")
        arrays: dict[str, npt.NDArray[Any]] = {}
        for shard in sorted(set(shards.values())):
            if (path := self._find(shard)) is None:
                raise FileNotFoundError(f"{self.name} lacks {shard}, which its index lists.")
            found = container.read(path).arrays
            if twice := sorted(found.keys() & arrays.keys()):
                raise ValueError(f"{self.name}: {twice[0]} is in {shard} and in another shard.")
            arrays |= found
        return arrays

    def _is_cached(self, name: str) -> bool:
        if self.folder is not None:
            return False
        found = self._hub().try_to_load_from_cache(self.name, name, revision=self.revision)
        return isinstance(found, str)

    def _hub(self) -> Any:
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(
                f"{self.name} is not a folder, and reading it from the hub needs huggingface_hub: "
                "pip install 'lampjax[hub]'."
            ) from None
        return huggingface_hub

    def _find(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        hub = self._hub()
        from huggingface_hub import errors

        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if hub.try_to_load_from_cache(self.name, name, revision=self.revision) is not None:
                return None  # The cache remembers that the repository has no such file.
            raise ConnectionError(
                f"{self.name} is not a folder, its {name} has not been downloaded, and the hub "
                "did not supply it. Check the name and the connection, or pass a folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a hub repository that you may read."
            ) from error


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a {kind.__name__} but holds a {type(value).__name__}.")
    return value
