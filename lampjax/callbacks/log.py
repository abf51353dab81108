"""The base of the logs, which follows the History and recovers from an interrupted write."""

import abc
from collections.abc import Sequence
from pathlib import Path

from lampjax.metrics.metric import Value
from lampjax.train.callback import Callback, Run

Row = tuple[int, dict[str, Value]]


class Log(Callback, abc.ABC):
    """Copies the History's rows to a file, at a cost that depends only on the new rows.

    A resumed run repeats the steps since its last checkpoint, so the file may already have a row
    that is new to the History. Each log compares the two, and writes only what is missing.
    """

    may_change_globals = False
    #: The file being written.
    path: Path
    #: The file's version after the last complete write, or None if a write was interrupted.
    _version: tuple[int, ...] | None = None

    @abc.abstractmethod
    def _open(self, run: Run, is_unchanged: bool) -> None:
        """Reads what has been logged, and writes the rows of the whole History that are missing.

        `is_unchanged` says that the file is as this object left it in an earlier call of `fit`.
        """

    @abc.abstractmethod
    def _add(self, rows: Sequence[Row]) -> None:
        """Logs the newest rows. The first may repeat the last logged step, with more metrics."""

    @abc.abstractmethod
    def _finish(self, run: Run) -> None:
        """At the end of a run, removes rows of an earlier attempt that this run did not repeat."""

    def on_start(self, run: Run) -> None:
        """Opens the log, and writes any rows of the History that it lacks. Only `fit` calls this.

        Args:
            run: The current call of `fit`.
        """
        #: The step of the state that `fit` was given. Rows up to it are from earlier calls.
        self._first_step = run.step - run.history.steps.count
        if run.leads:
            self._update(run, None)

    def on_pause(self, run: Run) -> None:
        """Writes the History's new rows. Only `fit` calls this.

        Args:
            run: The current call of `fit`.
        """
        if not run.leads:
            return
        rows, start = run.history.rows, self._row_count
        # When a step gains metrics, the History replaces its row.
        if start and rows[start - 1] is not self._last_row:
            start -= 1
        if start < len(rows):
            self._update(run, rows[start:])

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """Writes the History's last rows. Only `fit` calls this.

        Args:
            run: The current call of `fit`.
            error: The exception that ended the run, or None. After an error, later rows from an
                earlier attempt stay in the log.
        """
        self.on_pause(run)
        if run.leads and error is None:
            self._update(run, [], is_last=True)

    def _update(self, run: Run, new_rows: Sequence[Row] | None, is_last: bool = False) -> None:
        is_unchanged = self._version is not None and self._version == _version_of(self.path)
        self._version = None
        if new_rows is not None and is_unchanged:
            self._add(new_rows)
        else:
            self._open(run, is_unchanged)
        if is_last:
            self._finish(run)
        rows = run.history.rows
        self._row_count, self._last_row = len(rows), rows[-1] if rows else None
        self._version = _version_of(self.path)


def _version_of(path: Path) -> tuple[int, ...] | None:
    """A value that changes when another program edits, replaces or deletes the file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
