"""The checksums of a checkpoint's arrays."""

import hashlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lampjax.core.checksum import checksum_of


def checksum(x: Any) -> int:
    return zlib.crc32(x.tobytes()) if isinstance(x, np.ndarray) else int(checksum_of(x))


def digest(checksums: Mapping[str, Any]) -> str:
    return hashlib.sha256(ascii(sorted(checksums.items())).encode()).hexdigest()
