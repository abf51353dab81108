"""A folder of checkpoints: named arrays and a record, written by Orbax and checked when read."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.train.checksums import checksum
from lampjax.train.placement import Placement

FORMAT = 1
_KEPT = 3
_METADATA = "_CHECKPOINT_METADATA"
_FINISHED = re.compile(r"checkpoint-(\d{8,})")
_UNFINISHED = re.compile(r"checkpoint-\d{8,}\.(orbax-checkpoint-tmp.*|pruned)")


@dataclasses.dataclass(frozen=True)
class Saved:
    record: dict[str, Any]
    arrays: dict[str, Any]


class _Damaged(Exception):
    pass


class Folder:
    def __init__(self, path: str | os.PathLike[str], placement: Placement) -> None:
        self.path, self._placement = Path(path).expanduser().resolve(), placement
        self._damaged: set[Path] = set()
        self._checkpointer = _checkpointer(placement)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go of the lock when the process ends."""
        import fcntl

        with contextlib.ExitStack() as stack:
            taken = False
            self.path.mkdir(parents=True, exist_ok=True)
            if self._placement.leads:
                lock = stack.enter_context((self.path / ".lampjax-lock").open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Forked data loaders share the lock, and must not keep it after the run.
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                except BlockingIOError:
                    taken = True
            if self._placement.anywhere(taken):
                raise RuntimeError(
                    f"another run is using the checkpoint folder {self.path}. "
                    "Wait for it to end, or give this run a folder of its own."
                )
            self._placement.agree("the checkpoints in the folder", [p.name for p in self._listed()])
            yield

    def _listed(self) -> list[Path]:
        """The checkpoints, oldest first."""
        ours = [p for p in self.path.iterdir() if _FINISHED.fullmatch(p.name) and p.is_dir()]
        return sorted(ours, key=_number)

    def save(self, arrays: Mapping[str, Any], record: dict[str, Any]) -> None:
        listed = self._listed()
        path = self.path / f"checkpoint-{_number(listed[-1]) + 1 if listed else 1:08d}"
        index = [
            [name, x.shape, x.dtype.name, checksum(x), isinstance(x, np.ndarray)]
            for name, x in arrays.items()
        ]
        body = json.dumps({"record": record, "arrays": index})
        manifest = {"lampjax_format": FORMAT, "sha256": _sha256(FORMAT, body), "body": body}
        # Orbax refuses empty arrays, and the index describes them in full.
        stored = {str(i): x for i, x in enumerate(arrays.values()) if x.size}
        self._remove_unfinished()
        others = set(threading.enumerate())
        try:
            self._checkpointer.save(path, stored, custom_metadata=manifest)
            _manifest(path)
        except Exception as error:
            # Orbax raises at the first failure, while its other writers are still at work.
            for writer in set(threading.enumerate()) - others:
                writer.join(timeout=1)
            self._remove_unfinished()
            raise OSError(
                f"the checkpoint {path} could not be written (is the disk full?): {error}\n"
                "The earlier checkpoints are untouched."
            ) from error
        self._prune()

    def _prune(self) -> None:
        if self._placement.leads:
            listed = self._listed()
            oldest_kept = [path for path in listed if path not in self._damaged][-_KEPT:][0]
            for path in listed[: listed.index(oldest_kept)]:
                if (path / _METADATA).exists() or path in self._damaged:
                    # Renamed first, so that a crash never leaves half a checkpoint.
                    path.rename(path.with_suffix(".pruned"))
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        if self._placement.leads:
            for path in self.path.iterdir():
                if _UNFINISHED.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)

    def newest(self, check: Callable[[dict[str, Any]], None]) -> Saved | None:
        """The newest whole checkpoint. `check(record)` may refuse it before its arrays are read."""
        problems: list[str] = []
        for path in reversed(self._listed()):
            try:
                body = _manifest(path)
                check(body["record"])
                saved = Saved(body["record"], self._arrays(path, body["arrays"]))
            except _Damaged as problem:
                self._damaged.add(path)
                problems.append(f"the checkpoint {path} is damaged: {problem}")
                continue
            if problems:
                warnings.warn(f"{'; '.join(problems)}. Using {path.name} instead.", stacklevel=2)
            return saved
        if problems:
            raise ValueError(f"{'; '.join(problems)}. The folder has no whole checkpoint.")
        return None

    def _arrays(self, path: Path, index: list[Any]) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        requests = {}
        for i, (name, shape, dtype, _, on_host) in enumerate(index):
            like = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
            if not on_host and jax.dtypes.canonicalize_dtype(dtype) != like.dtype:
                raise ValueError(f"{name} was saved as {dtype}, which needs JAX's x64 mode.")
            if like.size and (on_host or self._placement.mesh is None):
                requests[str(i)] = ocp.RestoreArgs(restore_type=np.ndarray)
            elif like.size:
                sharding = self._placement.sharding(like)
                requests[str(i)] = ocp.ArrayRestoreArgs(sharding=sharding)
        try:
            stored = self._checkpointer.restore(path, restore_args=requests)
        except (PermissionError, MemoryError, Warning, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore report damage in many types.
            raise _Damaged(str(error).split(" [source locations")[0][:300]) from error
        arrays = {}
        for i, (name, shape, dtype, expected, on_host) in enumerate(index):
            x = stored.pop(str(i)) if str(i) in stored else np.zeros(shape, jnp.dtype(dtype))
            x = np.asarray(x) if on_host else self._placement.put(jnp.asarray(x))
            if (list(x.shape), x.dtype.name, checksum(x)) != (shape, dtype, expected):
                raise _Damaged(f"{name} does not match its checksum")
            arrays[name] = x
        return arrays


def _checkpointer(placement: Placement) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.options.MultiprocessingOptions()
    if placement.processes < jax.process_count():  # This run is one process's own.
        me = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Weights barely compress, so trying would only slow the save.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _number(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def _sha256(version: object, body: str) -> str:
    return hashlib.sha256(f"{version}\n{body}".encode()).hexdigest()


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / _METADATA).read_bytes())["custom_metadata"]
        version, body = manifest["lampjax_format"], manifest["body"]
        whole = manifest["sha256"] == _sha256(version, body)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise _Damaged(f"its manifest cannot be read ({error!r})") from error
    if not whole:
        raise _Damaged("its manifest does not match its checksum")
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint {path} has format version {version}, and this lampjax reads up to "
            f"{FORMAT}. Upgrade lampjax."
        )
    return json.loads(body)
