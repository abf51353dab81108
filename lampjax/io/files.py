"""Paths, atomic writes, and moving numbers between bytes and arrays."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import to_numpy
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.types import NumpyArray

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Bytes: TypeAlias = npt.NDArray[np.uint8]
_ALIGNMENT, _PIECE_BYTES = 64, 2**22


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path, as a string or a Path, but got {type(path).__name__}.")
    text = os.fsdecode(path)
    # One slash is enough, because Path turns "s3://" into "s3:/".
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise ValueError(
            f"{text} is a URL, and lampjax reads and writes only the file system. Mount the bucket "
            "(with gcsfuse or mountpoint-s3, say) and give its folder, or copy the file."
        )
    return Path(text).expanduser()


def _check_regular(path: Path) -> None:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Is a pipe or a device, not a regular file", str(path))


def mapped(path: Path) -> Bytes:
    """The file's bytes, read-only. A page is read when it is first touched."""
    _check_regular(path)
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # An empty file cannot be mapped.
            return np.frombuffer(b"", np.uint8)
        return np.asarray(np.memmap(file, mode="r"))


def check_replaceable(path: Path) -> None:
    """Raises if something is at `path` that is not a regular file that may be written."""
    with contextlib.suppress(FileNotFoundError):
        _check_regular(path)
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only", str(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` if the block succeeds.

    As with `open`, a link is followed, and an existing file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    try:
        check_replaceable(target)
        # Write in a temporary folder, so that any extra files that the writer creates are removed.
        with tempfile.TemporaryDirectory(prefix=".lampjax-", dir=target.parent) as folder:
            scratch, fresh = Path(folder, "new"), Path(folder, "default-permissions")
            fresh.touch()
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            shutil.copymode(target if target.exists() else fresh, scratch)
            os.replace(scratch, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Makes renames in `folder` survive a power cut, on the systems that can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def on_host(x: TensorLike, what: str) -> NumpyArray:
    """All of `x` as a row-major, little-endian NumPy array. `what` names it in errors."""
    data = unwrap(x)
    if isinstance(data, jax.core.Tracer):
        raise TypeError(f"{what} is being traced and has no values yet. Save outside jit and grad.")
    if isinstance(data, jax.Array) and not data.is_fully_addressable:
        from jax.experimental import multihost_utils

        data = multihost_utils.process_allgather(data, tiled=True)
    try:
        array = to_numpy(data)
    except TypeError as error:
        raise TypeError(f"{what} cannot be saved: {error}") from None
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def bytes_of(array: NumpyArray) -> Bytes:
    """The bytes of a row-major array, without a copy."""
    return array.reshape(-1).view(np.uint8)


def copied(view: NumpyArray, dtype: npt.DTypeLike | None = None) -> NumpyArray:
    """Copies `view` into aligned memory, which a CPU device can take over without another copy."""
    dtype = np.dtype(view.dtype if dtype is None else dtype)
    size = view.size * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    out = room[start : start + size].view(dtype).reshape(view.shape)
    # XLA assumes that a bool is the byte 0 or 1. Converting from uint8 makes each nonzero byte 1.
    source = view.view(np.uint8) if view.dtype == bool else view
    for part in pieces(view):
        out[part] = source[part]
    return out


def pieces(view: NumpyArray, *others: NumpyArray) -> Iterator[Any]:
    """Yields indices that cover `view` in pieces of a few megabytes.

    If `view` or one of `others` maps a file, its pages are released after each piece, so that
    reading a large file does not fill the memory.
    """
    axis = int(np.argmax(view.strides)) if view.nbytes > _PIECE_BYTES else None
    parts: list[Any] = [...]
    if axis is not None:
        step = max(view.shape[axis] * _PIECE_BYTES // view.nbytes, 1)
        before = (slice(None),) * axis
        parts = [(*before, slice(i, i + step)) for i in range(0, view.shape[axis], step)]
    for part in parts:
        yield part
        for base in (view, *others):
            while isinstance(base, np.ndarray):
                base = base.base  # type: ignore[assignment]
            # Dropping the pages of a writable map could lose what was written to them.
            is_read_only_map = isinstance(base, mmap.mmap) and memoryview(base).readonly
            if is_read_only_map and hasattr(mmap, "MADV_DONTNEED"):
                base.madvise(mmap.MADV_DONTNEED)
