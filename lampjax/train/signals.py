"""Handles Ctrl-C and SIGTERM during `fit`.

A signal is deferred while the state and its record are being changed, so that `fit` is always
interrupted at a point from which it can save.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from lampjax.train.processes import Processes

#: After this many signals, stop deferring them, so that the user can still interrupt a hung save.
_MOST_DEFERRED = 3


class Terminated(SystemExit):
    """Unwinds `fit` so that it saves. The signal is then raised again, and ends the process."""


class Signals:
    """Installs signal handlers for its `with` block. Off the main thread it does nothing.

    SIGTERM is handled only if the run `saves` checkpoints.
    """

    def __init__(self, processes: Processes, saves: bool = False) -> None:
        self._processes, self._saves, self._pid = processes, saves, os.getpid()
        self._previous: dict[int, Any] = {}
        self._pending: list[int] = []
        self._defer_depth = 0

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM)[: 1 + self._saves]:
                handler = signal.getsignal(number)
                if callable(handler) or (handler is signal.SIG_DFL and self._saves):
                    self._previous[number] = signal.signal(number, self._receive)

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        for number in dict.fromkeys(self._pending):
            signal.raise_signal(number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending.append(number)
        # A loader's forked worker inherits this handler, and must not defer anything.
        if os.getpid() != self._pid or len(self._pending) >= _MOST_DEFERRED:
            self._deliver(number)
        elif not self._defer_depth:
            self._interrupt()

    def _interrupt(self) -> None:
        """Acts now on the pending signals that need not wait for `deliver_after`.

        Two kinds must wait: any signal in a run whose processes have to save at the same step, and
        a SIGTERM for which the user has a handler, which must run after the save.
        """
        if self._saves and self._processes.count > 1:
            return
        for number in set(self._pending):
            if self._previous[number] is signal.SIG_DFL:
                raise Terminated(128 + number)
            if number == signal.SIGINT:
                self._deliver(number)

    def _deliver(self, number: int) -> None:
        """Raises the signal with the handler that was installed before ours."""
        self._pending = [other for other in self._pending if other != number]
        ours = signal.signal(number, self._previous.get(number, signal.getsignal(number)))
        try:
            signal.raise_signal(number)
        finally:
            signal.signal(number, ours)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Defers signals until the outermost such block ends."""
        self._defer_depth += 1
        try:
            yield
        finally:
            self._defer_depth -= 1
        if self._pending and not self._defer_depth:
            self._interrupt()

    @property
    def is_pending(self) -> bool:
        """Whether a signal waits for `deliver_after`."""
        return bool(self._pending)

    def deliver_after(self, save: Callable[[], None]) -> None:
        """If any process has a pending signal, every process saves and then receives that signal.

        If the user's signal handler returns normally, so does this method, and training continues.
        """
        if self._saves and (number := self._processes.gather(max(self._pending, default=0)).max()):
            save()
            self._deliver(int(number))
