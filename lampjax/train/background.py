"""A thread that reads data or writes checkpoints, while the main thread keeps the device busy."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import jax

T = TypeVar("T")
#: How long `close` waits for a running job. The wait is bounded because a loader may hang forever.
_JOIN_SECONDS = 5.0


class BackgroundThread:
    """Runs jobs in order on a daemon thread, which unlike an executor's never blocks exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.is_closed = False
        settings = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._work, *settings),
            name=name,
            daemon=True,
        )

    def _work(self, x64: bool, device: object) -> None:
        with jax.enable_x64(x64), jax.default_device(device):  # These settings are thread-local.
            for job in iter(self._jobs.get, None):
                job()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(job())
            except BaseException as error:
                result.set_exception(error)

        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put(run)
        return result

    def close(self) -> None:
        self._jobs.put(None)
        was_closed, self.is_closed = self.is_closed, True
        if self._thread.ident is not None and not was_closed:
            self._thread.join(_JOIN_SECONDS)
