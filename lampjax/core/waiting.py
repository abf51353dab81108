"""Shows a notice that JAX is compiling, whenever compiling has taken more than a second.

It listens to the events that JAX reports, so it covers the user's own `jax.jit` too. The notice
appears in a terminal or in Jupyter, but not in a log file.
"""

import contextlib
import os
import sys
import threading
import time
from typing import Any

import jax

#: How long compiling may take before the notice appears.
_DELAY_SECONDS = 1.0
#: Compilation stages (tracing, lowering, compiling) with at most this gap count as one wait.
_GAP_SECONDS = 0.25
_TICK_SECONDS = 0.1
_STAGE_EVENTS = "/jax/core/compile/"
_TEXT = "JAX is compiling ({} s)"
_MAIN = threading.main_thread()


def notebook_display() -> Any:
    """IPython's `display`, if this process is the kernel of a notebook."""
    return sys.modules["IPython.display"].display if hasattr(_shell(), "kernel") else None


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None


def _cell() -> object:
    """The number of the notebook cell that is running, or None outside IPython."""
    return getattr(_shell(), "execution_count", None)


class _CompileWatcher:
    """Times the main thread's tracing, lowering and compiling, and shows the notice when due."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: The number of nested compilation stages that are running.
        self._depth = 0
        self._began = self._last_ended = 0.0
        self._notice: _TerminalNotice | _NotebookNotice | None = None
        self._cell: object = None

    def on_start(self, event: str, *args: object, **details: object) -> None:
        if not event.startswith(_STAGE_EVENTS) or threading.current_thread() is not _MAIN:
            return
        self._depth += 1
        if self._depth > 1:
            return
        with self._lock:
            now, cell = time.monotonic(), _cell()
            if now - self._last_ended > _GAP_SECONDS or cell != self._cell:
                self._began, self._cell, self._notice = now, cell, None
            if self._notice is None and (notice := _new_notice()):
                self._notice = notice
                threading.Thread(target=self._tick, args=[notice], daemon=True).start()

    def on_end(self, event: str, *args: object, **details: object) -> None:
        if not event.startswith(_STAGE_EVENTS) or threading.current_thread() is not _MAIN:
            return
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            with self._lock:  # Clear the notice at once, since the program may print next.
                self._last_ended = time.monotonic()
                if self._notice is not None:
                    self._notice.end(round(self._last_ended - self._began))

    def _tick(self, notice: "_TerminalNotice | _NotebookNotice") -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                now = time.monotonic()
                is_over = not self._depth and now - self._last_ended > _GAP_SECONDS
                if is_over or notice is not self._notice or _cell() != self._cell:
                    return
                if self._depth and now - self._began >= _DELAY_SECONDS:
                    notice.show(round(now - self._began))


class _TerminalNotice:
    """A notice on the line below the cursor. The cursor stays put, to keep progress bars intact."""

    def __init__(self) -> None:
        self._shown: int | None = None

    def show(self, seconds: int) -> None:
        if seconds != self._shown:
            self._shown = seconds
            # Scroll if there is no line below. Then save the cursor, write there, and go back.
            self._write(f"\x1bD\x1bM\x1b7\x1bD\r{_TEXT.format(seconds)}\x1b[K\x1b8")

    def end(self, seconds: int) -> None:
        if self._shown is not None:
            self._shown = None
            self._write("\x1b[J")

    def _write(self, codes: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
            print(codes, end="", file=sys.stderr, flush=True)


class _NotebookNotice:
    """A notice shown as a notebook cell's output, and updated in place."""

    def __init__(self, display: Any) -> None:
        self._display, self._shown = display, ""
        self._handle: Any = None

    def show(self, seconds: int) -> None:
        if self._handle is None:
            self._shown = _TEXT.format(seconds)
            self._handle = self._display({"text/plain": self._shown}, raw=True, display_id=True)
        self._update(_TEXT.format(seconds))

    def end(self, seconds: int) -> None:
        self._update(f"JAX was compiling for {seconds} s.")

    def _update(self, text: str) -> None:
        if self._handle is not None and text != self._shown:
            self._shown = text
            self._handle.update({"text/plain": text}, raw=True)


def _new_notice() -> _TerminalNotice | _NotebookNotice | None:
    if os.environ.get("LAMPJAX_NOTICES") == "0":
        return None
    if display := notebook_display():
        return _NotebookNotice(display)
    with contextlib.suppress(AttributeError, ValueError):  # There is no stream, or it is closed.
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return _TerminalNotice()
    return None


def announce_long_compilations() -> None:
    watch = _CompileWatcher()
    jax.monitoring.register_scalar_listener(watch.on_start)
    jax.monitoring.register_event_duration_secs_listener(watch.on_end)
