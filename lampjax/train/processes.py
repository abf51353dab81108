"""The processes that feed one mesh, and how they stay in step. With one, all this is free."""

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
    count: int = 1

    @property
    def index(self) -> int:
        return jax.process_index() if self.count > 1 else 0

    @property
    def leads(self) -> bool:
        """Whether this process shows progress, writes logs and looks after the checkpoints."""
        return self.index == 0

    def gather(self, x: npt.ArrayLike) -> NumpyArray:
        """Every process's `x`, stacked, with all its bits."""
        x = np.asarray(x)
        if self.count == 1:
            return x[None]
        from jax.experimental import multihost_utils

        with jax.set_mesh(None):
            rows = multihost_utils.process_allgather(np.frombuffer(x.tobytes(), np.uint8))
        return np.frombuffer(rows.tobytes(), x.dtype).reshape(self.count, *x.shape)

    def in_any(self, condition: bool) -> bool:
        return condition if self.count == 1 else bool(self.gather(condition).any())

    def gather_json(self, value: Any) -> list[Any]:
        """Every process's `value`, which may differ in size."""
        data = json.dumps(value).encode()
        padded = np.frombuffer(data.ljust(self.gather(len(data)).max()), np.uint8)
        return [json.loads(bytes(row)) for row in self.gather(padded)]

    def _texts(self, text: str) -> list[tuple[bytes, str]]:
        """A digest of each process's text, and how that text begins."""
        data = text.encode(errors="replace")
        message = np.frombuffer((hashlib.sha256(data).digest() + data[:200]).ljust(232), np.uint8)
        rows = map(bytes, self.gather(message))
        return [(row[:32], row[32:].decode(errors="replace").rstrip()) for row in rows]

    def check_same(self, what: str, value: object) -> None:
        """Raises in every process unless `value` prints the same in all of them."""
        if self.count > 1 and len(set(views := self._texts(str(value)))) > 1:
            told = "; ".join(f"process {i} has {text}" for i, (_, text) in enumerate(views))
            raise synchronized(ValueError(f"the processes disagree on {what}: {told}."))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails in one process, it fails in all, so that they can save together."""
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
    """`error`, marked as one that every process raises at the same step."""
    vars(error)[_SYNCHRONIZED] = True
    return error


def is_synchronized(error: BaseException) -> bool:
    return _SYNCHRONIZED in vars(error)
