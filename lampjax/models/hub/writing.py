"""Writing the files of a model or an adapter, replacing those of an earlier save."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from lampjax.io import container
from lampjax.io.files import replacing
from lampjax.io.manifest import FOLDER_SEAL
from lampjax.models.hub import generation_config, sentence_files
from lampjax.models.hub.choosing_family import as_json
from lampjax.models.hub.family import FAMILIES, Tensors
from lampjax.models.hub.folder import Folder
from lampjax.models.hub.record import JsonFingerprint, SaveRecord, record_in
from lampjax.models.hub.source import CONFIG, INDEX, WEIGHTS, read_json

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def write_folder(
    path: Path, config: str, weights: Mapping[str, Callable[[], Tensors]], files: Mapping[str, Any]
) -> None:
    """Writes the `weights` files, and `files` as JSON. Either all are replaced or none is.

    Only one weights file is in memory at a time. `config` is the name of the model's or the
    adapter's config among `files`. Every process must call this function, and only the first
    writes.
    """
    texts = {
        name: (json.dumps(x, indent=2, default=as_json) + "\n").encode()
        for name, x in files.items()
    }
    if jax.process_index() != 0:
        for gather in weights.values():  # Every process must take part in gathering shards.
            gather()
        return
    fingerprints = {name: JsonFingerprint.of(text) for name, text in texts.items()}
    shard_checksums: list[str | None] = [None]

    def write_weights(name: str, target: Path) -> None:
        tensors, is_shard = weights[name](), _SHARD.fullmatch(name)
        record = SaveRecord(fingerprints, list(weights), shard_checksums[-1] if is_shard else None)
        metadata = FOLDER_SEAL.metadata(record._asdict(), tensors)
        container.write(target, tensors, metadata)
        if is_shard:
            shard_checksums.append(metadata[FOLDER_SEAL.checksum_key])

    def write_text(name: str, target: Path) -> None:
        with replacing(target) as scratch:
            scratch.write_bytes(texts[name])

    writers = {name: functools.partial(write_weights, name) for name in weights}
    writers |= {name: functools.partial(write_text, name) for name in texts}
    # An adapter is always saved as the same two files, so there are no stale files to delete.
    Folder(path, config).replace(writers, _model_files if config == CONFIG else lambda _: ())


def _model_files(folder: Path) -> list[str]:
    """The files in `folder` that belong to the model that was saved there, and not to the user."""

    def matching(*patterns: str) -> list[str]:
        paths = (path for x in patterns for path in sorted(folder.glob(x)) if path.is_file())
        return [path.relative_to(folder).as_posix() for path in paths]

    # Always list the old weights files for deletion, whichever library wrote them. Otherwise a
    # loader could mistake them for the new weights.
    weights = [*matching(WEIGHTS), *filter(_SHARD.fullmatch, matching("model-*")), *matching(INDEX)]
    for_embedding, for_generation = (
        matching(*sentence_files.PATTERNS),
        matching(generation_config.FILE),
    )
    with contextlib.suppress(OSError, ValueError):  # A damaged model can be saved over too.
        if weights and (record := record_in(x := folder / weights[0], container.read(x))):
            saved = {*record.texts, *record.weights}
            return weights + [name for name in for_embedding + for_generation if name in saved]
    # Without a `SaveRecord`, infer from the kind of model which files were saved with the weights.
    if sentence_files.MODULES in for_embedding:
        weights += for_embedding
    return weights + for_generation if _generates(folder) else weights


def _generates(folder: Path) -> bool:
    try:
        classes = read_json(folder / CONFIG).get("architectures")
        return bool(classes) and any(x.task_of(classes) == "generate" for x in FAMILIES)
    except (OSError, TypeError, ValueError):
        return False
