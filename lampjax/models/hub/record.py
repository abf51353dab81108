"""The record that a save stores in each weights file, to list its files and to detect damage.

The record is in the file's metadata. Another library that rewrites the weights drops the metadata,
so a record is never out of date.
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


class JsonFingerprint(NamedTuple):
    """Detects a single flipped bit in a JSON file. Any other change is taken as a user's edit."""

    sha256: str
    #: The sum of the positions, counted from 1, of the bits that are set. Flipping one bit changes
    #: the sum by that bit's position, which tells `check` where to look.
    bit_sum: int

    @classmethod
    def of(cls, data: bytes) -> "JsonFingerprint":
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


class SaveRecord(NamedTuple):
    #: The save's JSON files and its weights files, by their names in the folder.
    texts: dict[str, JsonFingerprint]
    weights: list[str]
    #: In every shard but the first, the checksum of the shard before it.
    previous: str | None


def record_in(path: Path, contents: Contents) -> SaveRecord | None:
    """The record in a weights file, or None if lampjax did not save the file.

    The caller must check the file's checksum.
    """
    if (description := FOLDER_SEAL.description(path, contents)) is None:
        return None
    try:
        record = SaveRecord(**json.loads(description))
        texts = {
            name: JsonFingerprint(sha, int(bits)) for name, (sha, bits) in record.texts.items()
        }
        if all(_FILE_NAME.fullmatch(name) for name in (*texts, *record.weights)):
            return record._replace(texts=texts)
    except (AttributeError, TypeError, ValueError):
        pass
    raise damaged(path, "its list of the files that were saved with it cannot be read")
