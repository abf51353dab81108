"""Keeps the processes of a multi-host run in lockstep. With one process, nothing is sent."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.types import NumpyArray

_SYNCHRONIZED = "_lampjax_in_every_process"


@dataclasses.dataclass(frozen=True)
class Processes:
    """The processes that share a mesh. All of them must call each method at the same point."""

    count: int = 1

    @property
    def index(self) -> int:
        return jax.process_index() if self.count > 1 else 0

    @property
    def leads(self) -> bool:
        """Whether this process shows progress, writes logs and looks after the checkpoints."""
        return self.index == 0

    def gather(self, x: npt.ArrayLike) -> NumpyArray:
        """Every process's `x`, stacked. It is sent as bytes, so 64-bit values are not narrowed."""
        x = np.asarray(x)
        if self.count == 1:
            return x[None]
        from jax.experimental import multihost_utils

        with jax.set_mesh(None):
            rows = multihost_utils.process_allgather(np.frombuffer(x.tobytes(), np.uint8))
        return np.frombuffer(rows.tobytes(), x.dtype).reshape(self.count, *x.shape)

    def in_any(self, condition: bool) -> bool:
        """Whether `condition` is true in any process."""
        return condition if self.count == 1 else bool(self.gather(condition).any())

    def gather_json(self, value: Any) -> list[Any]:
        """Every process's `value`, which may differ in size."""
        data = json.dumps(value).encode()
        padded = np.frombuffer(data.ljust(self.gather(len(data)).max()), np.uint8)
        return [json.loads(bytes(row)) for row in self.gather(padded)]

    def _texts(self, text: str) -> list[tuple[bytes, str]]:
        """For each process, a digest of its `text`, and the first 200 bytes of that text."""
        data = text.encode(errors="replace")
        message = np.frombuffer((hashlib.sha256(data).digest() + data[:200]).ljust(232), np.uint8)
        rows = map(bytes, self.gather(message))
        return [(row[:32], row[32:].decode(errors="replace").rstrip()) for row in rows]

    def check_same(self, what: str, value: object) -> None:
        """Raises in every process unless `str(value)` is the same in all of them."""
        if self.count > 1 and len(set(views := self._texts(str(value)))) > 1:
            told = "; ".join(f"process {i} has {text}" for i, (_, text) in enumerate(views))
            raise synchronized(ValueError(f"the processes disagree on {what}: {told}."))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails in one process, raises in all of them, so that they can all save."""
        if self.count == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            if not is_synchronized(error):
                self._texts(repr(error))
            raise synchronized(error)  # noqa: B904  (it is the same error)
        for i, (_, text) in enumerate(self._texts("")):
            if text:
                raise synchronized(RuntimeError(f"process {i} failed with {text}"))


def synchronized(error: Exception) -> Exception:
    """Marks `error` as raised by every process at the same step, so that saving is still safe."""
    vars(error)[_SYNCHRONIZED] = True
    return error


def is_synchronized(error: BaseException) -> bool:
    return _SYNCHRONIZED in vars(error)
