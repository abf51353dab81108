"""The safetensors container: named arrays and text metadata. Reading copies nothing."""

import errno
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp

from lampjax.core.types import NumpyArray
from lampjax.io.files import Bytes, mapped, replacing

_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    rb"\x80[\x02-\x05]": "a pickle, which could run code and is never opened",
    rb"\x93NUMPY": "a .npy file, which numpy.load reads",
    rb"\x89HDF": "an HDF5 file",
    rb"GGUF": "a GGUF file",
    rb"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the file",
}


class Contents(NamedTuple):
    #: Read-only views of the mapped file.
    arrays: dict[str, NumpyArray]
    metadata: dict[str, str]
    header: bytes


def write(path: Path, arrays: Mapping[str, NumpyArray], metadata: dict[str, str]) -> None:
    """Writes row-major arrays, atomically."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, array in arrays.items():
        if array.dtype.name not in _DTYPES.values():
            raise TypeError(
                f"{name} has dtype {array.dtype}, which safetensors cannot hold. Convert it to one "
                f"of {', '.join(_DTYPES.values())}."
            )
    with replacing(path) as scratch:
        try:
            save_file(dict(arrays), scratch, metadata)
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else errno.EIO, str(error)) from None


def read(path: Path) -> Contents:
    """Maps a file, once the safetensors library has validated its header."""
    from safetensors import SafetensorError, safe_open

    # The file is opened twice, to map it and to parse it. Retry if a save replaces it in between.
    while True:
        before = path.stat()
        data = mapped(path)
        header = _header(path, data)
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                listed = [(name, x.get_dtype(), x.get_shape()) for name, x in slices.items()]
        except SafetensorError as error:
            if "not fully covered" not in str(error):
                raise damaged(path, f"its header is not valid ({error})") from None
            held = data.size - 8 - len(header)
            reason = f"its header claims more or less data than the {held} bytes that it holds"
            raise damaged(path, f"it is truncated or extended, as {reason}") from None
        if os.path.samestat(before, after := path.stat()) and (
            before.st_mtime_ns == after.st_mtime_ns
        ):
            break

    arrays, start = {}, 8 + len(header)
    for name, code, shape in listed:  # The format allows no gap between tensors.
        if code not in _DTYPES:
            raise ValueError(f"{path}: {name} has dtype {code}, which lampjax cannot read.")
        dtype = jnp.dtype(_DTYPES[code])
        stop = start + math.prod(shape) * dtype.itemsize
        try:
            arrays[name], start = data[start:stop].view(dtype).reshape(shape), stop
        except ValueError:
            raise damaged(path, f"{name} claims the impossible shape {shape}") from None
    return Contents(arrays, metadata, header)


def _header(path: Path, data: Bytes) -> bytes:
    start = data[:32].tobytes()
    length = int.from_bytes(start[:8], "little")
    if start[8:9] == b"{" and length <= data.size - 8:
        return data[8 : 8 + min(length, 10**8)].tobytes()  # safetensors' limit on header size.
    if start[8:10] == b'{"':
        raise damaged(
            path, f"its header claims {length} bytes, but it is truncated to {data.size} in all"
        )
    for magic, kind in _OTHER_FORMATS.items():
        if len(start) > 9 and re.match(magic, start):
            raise ValueError(f"{path} is not a safetensors file. It looks like {kind}.")
    if data.size < 10:
        raise damaged(path, f"it is {f'truncated to {data.size} bytes' if data.size else 'empty'}")
    raise ValueError(
        f"{path} is not a safetensors file, or its start is damaged. "
        "For a tensor with no header, use lj.io.load_raw."
    )


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Copy, download or save it again.")
