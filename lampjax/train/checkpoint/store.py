"""A folder of checkpoints. Each has named arrays and JSON metadata, and is verified when read.

Orbax writes the files. A checkpoint's *manifest* has its metadata and an index of its arrays.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import re
import shutil
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from lampjax.core.checksum import checksum_of
from lampjax.core.types import NumpyArray
from lampjax.io.files import PathLike, as_path
from lampjax.train.processes import Processes

T = TypeVar("T")

FORMAT = 3
#: A folder keeps the newest `_KEPT` checkpoints, and the last checkpoint of each of the newest
#: `_KEPT_CALLS` calls.
_KEPT, _KEPT_CALLS = 3, 10
_READ_BACK_BYTES = 2**28
_CLEAN_UPS, _SECONDS_FOR_LATE_WRITES = 10, 0.5
_ORBAX_METADATA_FILE = "_CHECKPOINT_METADATA"
_FINISHED = re.compile(r"checkpoint-(\d{8,})")
_UNFINISHED = re.compile(r"checkpoint-\d{8,}\.(orbax-checkpoint-tmp.*|pruned)")
# Matches TensorStore's messages for a file system failure. A missing or truncated file does not
# match, because it means that the checkpoint itself is damaged.
_SYSTEM_FAILED = re.compile(
    r"os_error_code='(?!2')|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED"
)

#: A dict that is stored as JSON.
Metadata = dict[str, Any]
#: Gives the sharding to load an array with, from its name and shape. None means the default device.
Layouts = Callable[[str, tuple[int, ...]], NamedSharding | None]


@dataclasses.dataclass(frozen=True)
class LoadedCheckpoint:
    metadata: Metadata
    arrays: dict[str, Any]


def checksum(x: jax.Array | NumpyArray) -> int:
    return (
        zlib.crc32(x.ravel().view("u1").data) if isinstance(x, np.ndarray) else int(checksum_of(x))
    )


class _Damaged(Exception):
    pass


class CheckpointFolder:
    def __init__(self, path: PathLike, processes: Processes) -> None:
        self.path, self._processes = as_path(path).resolve(), processes
        if "\\" in self.path.as_posix():
            raise ValueError(
                f"the checkpoint folder {self.path} has a backslash in its path, which Orbax would "
                "take for a slash. Choose or rename it to one without."
            )
        self._damaged: dict[Path, str] = {}
        #: For each checkpoint, the fingerprint of the state that its call began with.
        self._origins: dict[Path, str] = {}
        self._checkpointer = _checkpointer(processes)
        self._last, self._has_read = 0, False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder. The system releases the lock if the process dies."""
        with contextlib.ExitStack() as stack:
            with self._processes.failing_together():
                self.path.mkdir(parents=True, exist_ok=True)
                if self._processes.leads:
                    self._lock(stack)
            listed = self._listed()
            self._processes.check_same("the checkpoints in the folder", [p.name for p in listed])
            self._last = max(map(_number, listed), default=0)
            yield

    def _lock(self, stack: contextlib.ExitStack) -> None:
        import fcntl

        lock = stack.enter_context((self.path / ".lampjax-lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use_error() from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
            warnings.warn(
                f"the file system of {self.path} has no locks, so a second run on that folder will "
                "be noticed only when one of the two saves. Give each run a folder of its own.",
                stacklevel=2,
            )
        else:
            # Unlock explicitly, because forked loader workers inherit the file and would keep the
            # lock.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)

    def _in_use_error(self) -> RuntimeError:
        return RuntimeError(
            f"another run is using the checkpoint folder {self.path}. "
            "Wait for it to end, or give this run a folder of its own."
        )

    def _listed(self) -> list[Path]:
        """The checkpoints, oldest first."""
        ours = [p for p in self.path.iterdir() if _FINISHED.fullmatch(p.name) and p.is_dir()]
        return sorted(ours, key=_number)

    # Writing

    def save(
        self, arrays: Mapping[str, Any], checksums: Mapping[str, int], metadata: Metadata
    ) -> Callable[[], None]:
        """Starts a save, and returns a function that finishes it and may run on any thread.

        The arrays have been read from their devices by the time that this returns.
        """
        path = self.path / f"checkpoint-{self._last + 1:08d}"
        if self._processes.count == 1 and max(map(_number, self._listed()), default=0) > self._last:
            raise self._in_use_error()
        index = [
            [name, x.shape, x.dtype.name, checksums[name], isinstance(x, np.ndarray)]
            for name, x in arrays.items()
        ]
        body = json.dumps({"record": metadata, "arrays": index})
        manifest = {"lampjax_format": FORMAT, "sha256": _sha256(FORMAT, body), "body": body}
        # Leave out empty arrays. Orbax refuses them, and the index has enough to rebuild them.
        stored = {str(i): x for i, x in enumerate(arrays.values()) if x.size}
        self._remove_unfinished()
        others = set(threading.enumerate())
        with self._writing(path, others):
            self._checkpointer.save(path, stored, custom_metadata=manifest)

        def finish() -> None:
            with self._writing(path, others):
                self._checkpointer.wait_until_finished()
                self._last, self._origins[path] = _number(path), metadata["run"]["origin"]
                if self._processes.leads:
                    self._read_back(path)
            self._prune()

        return finish

    @contextlib.contextmanager
    def _writing(self, path: Path, others: set[threading.Thread]) -> Iterator[None]:
        """Cleans up after a failed write. `others` are the threads from before the write."""
        try:
            yield
        except Exception as error:
            # Orbax raises at the first failure, while its other writers are still at work.
            for writer in set(threading.enumerate()) - others - {threading.current_thread()}:
                writer.join(timeout=1)
            # TensorStore's own threads cannot be joined, and a late write makes the folder again.
            for _ in range(_CLEAN_UPS):
                self._remove_unfinished()
                time.sleep(_SECONDS_FOR_LATE_WRITES)
                if not self._unfinished():
                    break
            raise OSError(
                f"the checkpoint {path} could not be written (is the disk full?): {error}\n"
                "The earlier checkpoints are untouched."
            ) from error

    def _read_back(self, path: Path) -> None:
        """Verifies a new checkpoint's manifest.

        If this run has not read any arrays from the folder yet, it also verifies the checkpoint's
        arrays, smallest first, up to `_READ_BACK_BYTES` in total.
        """
        index = dict(enumerate(_manifest(path)["arrays"]))
        if not self._has_read:
            sizes = {i: np.prod(x[1]) * jnp.dtype(x[2]).itemsize for i, x in index.items()}
            order = sorted(sizes, key=sizes.__getitem__)
            count = np.searchsorted(np.cumsum([sizes[i] for i in order]), _READ_BACK_BYTES)
            self._arrays(path, {i: index[i] for i in order[:count]}, lambda *_: None)

    def _prune(self) -> None:
        if self._processes.leads:
            listed = self._listed()
            intact = [path for path in listed if path not in self._damaged]
            last_of_call = {self._origins[path]: path for path in intact if path in self._origins}
            kept = sorted(last_of_call.values(), key=_number)[-_KEPT_CALLS:]
            for path in listed[: listed.index(intact[-_KEPT:][0])]:
                if path not in kept and (path / _ORBAX_METADATA_FILE).exists():
                    # Renamed first, so that a crash never leaves half a checkpoint.
                    path.rename(path.with_suffix(".pruned"))
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        for path in self._unfinished():
            shutil.rmtree(path, ignore_errors=True)

    def _unfinished(self) -> list[Path]:
        """What failed saves and pruning have left. Only the leading process looks."""
        paths = self.path.iterdir() if self._processes.leads else ()
        return [path for path in paths if _UNFINISHED.fullmatch(path.name)]

    # Reading

    def metadata(self) -> dict[Path, Metadata]:
        """The metadata of each checkpoint whose manifest is intact, newest first."""
        found = {}
        for path in reversed(self._listed()):
            try:
                found[path] = _manifest(path)["record"]
                self._origins[path] = found[path]["run"]["origin"]
            except _Damaged as problem:
                self._damaged[path] = str(problem)
        if self._damaged and not found:
            raise self._all_damaged_error()
        return found

    def newest(self, paths: list[Path], layouts: Layouts) -> LoadedCheckpoint:
        """Loads the first of these checkpoints that is intact, and warns of damaged newer ones."""
        for path in paths:
            try:
                body = _manifest(path)
                arrays = self._arrays(path, dict(enumerate(body["arrays"])), layouts)
            except _Damaged as problem:
                self._damaged[path] = str(problem)
                continue
            if problems := self._problems(after=_number(path)):
                warnings.warn(f"{problems}. Using {path.name} instead.", stacklevel=2)
            return LoadedCheckpoint(body["record"], arrays)
        raise self._all_damaged_error()

    def _problems(self, after: int = -1) -> str:
        newer = ((path, why) for path, why in self._damaged.items() if _number(path) > after)
        return "; ".join(f"the checkpoint {path} is damaged: {why}" for path, why in newer)

    def _all_damaged_error(self) -> ValueError:
        return ValueError(f"{self._problems()}. The folder has no whole checkpoint of this run.")

    def _arrays(self, path: Path, index: dict[int, list[Any]], layouts: Layouts) -> dict[str, Any]:
        requests, shardings = {}, {}
        for i, (name, shape, dtype, _, on_host) in index.items():
            if not on_host and jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
                raise ValueError(f"{name} was saved as {dtype}, which needs JAX's x64 mode.")
            shardings[name] = None if on_host else layouts(name, tuple(shape))
            if all(shape):
                requests[str(i)] = shardings[name]
        stored = _read(path, lambda: _read_arrays(self._checkpointer, path, requests))
        arrays = {}
        for i, (name, shape, dtype, expected, on_host) in index.items():
            x = stored.pop(str(i)) if str(i) in stored else np.zeros(shape, jnp.dtype(dtype))
            x = np.asarray(x) if on_host else jax.device_put(x, shardings[name])
            if (list(x.shape), x.dtype.name, checksum(x)) != (shape, dtype, expected):
                raise _Damaged(f"{name} does not match its checksum")
            arrays[name] = x
        self._has_read = True
        return arrays


def _read(path: Path, read: Callable[[], T]) -> T:
    """Calls `read`, with one retry.

    A second failure raises OSError if the file system caused it, and `_Damaged` otherwise.
    """
    for _ in range(2):
        try:
            return read()
        except (PermissionError, MemoryError, Warning, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore report damage in many types.
            failure = error
    cause: BaseException | None = failure
    while cause is not None:
        has_failed = isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT)
        if has_failed or _SYSTEM_FAILED.search(str(cause)):
            raise OSError(
                f"the checkpoint {path} could not be read: {cause}\nIt may well be whole. Try "
                "again when the file system is back."
            ) from failure
        cause = cause.__cause__
    raise _Damaged(str(failure).split(" [source locations")[0][:300]) from failure


def _number(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def _sha256(version: object, body: str) -> str:
    return hashlib.sha256(f"{version}\n{body}".encode()).hexdigest()


def _manifest(path: Path) -> Metadata:
    def read() -> tuple[int, str, str]:
        manifest = json.loads((path / _ORBAX_METADATA_FILE).read_bytes())["custom_metadata"]
        return manifest["lampjax_format"], manifest["body"], manifest["sha256"]

    try:
        version, body, digest = _read(path, read)
    except _Damaged as problem:
        raise _Damaged(f"its manifest cannot be read ({problem})") from problem
    if digest != _sha256(version, body):
        raise _Damaged("its manifest does not match its checksum")
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint {path} has format version {version}, and this lampjax reads up to "
            f"{FORMAT}. Upgrade lampjax."
        )
    found = json.loads(body)
    found["record"]["format"] = version
    return found


# Orbax


def _checkpointer(processes: Processes) -> Any:
    """An Orbax checkpointer that also works if the folder's name has brackets.

    Orbax finds its own files with glob patterns, in which a bracket has a special meaning.
    """
    import orbax.checkpoint as ocp

    options = ocp.options.MultiprocessingOptions()
    if processes.count < jax.process_count():  # This process trains by itself, without the others.
        me = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    arrays = ocp.type_handlers.ArrayHandler(
        primary_host=options.primary_host, array_metadata_store=None
    )
    handlers = (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # Weights barely compress, so trying would only slow the save.
        multiprocessing_options=options,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(*handlers),
    )
    # Patch the instance, because Orbax looks up a handler's arguments by its exact class.
    finalize = handler.finalize
    # Pass a pathlib.Path, whose `glob` does not treat the directory's own name as a pattern.
    handler.finalize = lambda directory: finalize(Path(directory))
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=options)


def _read_arrays(
    checkpointer: Any, path: Path, layouts: dict[str, NamedSharding | None]
) -> dict[str, Any]:
    """Reads the arrays under the keys of `layouts`. An array with no sharding comes as NumPy."""
    import orbax.checkpoint as ocp
    from etils import epath

    requests = {
        key: ocp.RestoreArgs(np.ndarray)
        if layout is None
        else ocp.ArrayRestoreArgs(sharding=layout)
        for key, layout in layouts.items()
    }
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), requests, partial_restore=True)
    return checkpointer.handler.restore(epath.Path(path), args=wanted)
