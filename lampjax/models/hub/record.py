"""What a save notes about itself in each weights file, to recognise its files and their damage.

A library that rewrites the weights drops the record with their metadata, so it is never stale.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lampjax.io.container import Contents, damaged
from lampjax.io.manifest import FOLDER_SEAL

_FILE_NAME = re.compile(r"(\w[\w-]*/)?\w[\w.-]*")


class Fingerprint(NamedTuple):
    """Of a JSON file. People edit those, so a difference counts as damage only if it is one bit."""

    sha256: str
    #: The sum of the positions, from 1, of the bits that are set. One changed bit moves the sum by
    #: its own position.
    bit_sum: int

    @classmethod
    def of(cls, data: bytes) -> "Fingerprint":
        positions = np.flatnonzero(np.unpackbits(np.frombuffer(data, np.uint8))) + 1
        return cls(hashlib.sha256(data).hexdigest(), int(positions.sum()))

    def check(self, path: Path) -> None:
        data = bytearray(path.read_bytes())
        byte, bit = divmod(abs(self.of(bytes(data)).bit_sum - self.bit_sum) - 1, 8)
        if not 0 <= byte < len(data):
            return
        data[byte] ^= 0x80 >> bit
        if hashlib.sha256(data).hexdigest() == self.sha256:
            line = data.count(b"\n", 0, byte) + 1
            raise ValueError(
                f"{path} is damaged: one bit in line {line} has changed since it was saved. Copy, "
                "download or save it again. If the change is your own edit, add an empty line at "
                "the end of the file."
            )


class Record(NamedTuple):
    #: The save's JSON files and its weights files, by their names in the folder.
    texts: dict[str, Fingerprint]
    weights: list[str]
    #: In every shard but the first, the checksum of the shard before it.
    previous: str | None


def record_in(path: Path, contents: Contents) -> Record | None:
    """None for a file that lampjax did not save. The checksum is left for the caller to check."""
    if (description := FOLDER_SEAL.description(path, contents)) is None:
        return None
    try:
        record = Record(**json.loads(description))
        texts = {name: Fingerprint(sha, int(bits)) for name, (sha, bits) in record.texts.items()}
        if all(_FILE_NAME.fullmatch(name) for name in (*texts, *record.weights)):
            return record._replace(texts=texts)
    except (AttributeError, TypeError, ValueError):
        pass
    raise damaged(path, "its list of the files that were saved with it cannot be read")
