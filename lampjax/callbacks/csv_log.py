"""The History as a CSV file, which is copied before anything in it is dropped or reformatted."""

import collections
import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Sequence

import numpy as np

from lampjax.callbacks.csv_format import Cells, Table, header_bytes, parse, rows_bytes
from lampjax.callbacks.log import Log, Row
from lampjax.io.files import PathLike, as_path, replacing
from lampjax.metrics.metric import Value
from lampjax.train.callback import Run

#: The relative tolerance for numbers in the file. A spreadsheet saves them as it displays them,
#: which may be with only three digits.
_SPREADSHEET_ROUNDING = 0.01


class CSV(Log):
    """A callback that writes the History to a CSV file.

    The file has a column `step` and a column for each metric, with a row for each step that has
    any metric. An array is written as JSON. A name that a spreadsheet would take for a formula,
    such as `-elbo`, gets an apostrophe in front. With several processes, only process 0 writes.

    The file has each step once, over resumes and over several calls of `fit`:

    - Rows up to the step from which a call starts are kept, and so are later rows that a resumed
      run repeats. Other later rows are replaced.
    - A file that a spreadsheet has saved again, with semicolons or decimal commas for instance, is
      continued in the plain format. Columns that you added stay.
    - Before anything is dropped or reformatted, `log.csv` is copied to `log.1.csv`, or to the next
      number that is free.

    Args:
        path: The file to write. Its folder is created if necessary.

    Raises:
        FileExistsError: In `fit`, if the file is not a log: it has no column `step`, or is not
            UTF-8 text. The file is left alone.
        ValueError: In `fit`, if the file has a repeated or unclear step, or a repeated column. A
            run from step 0 instead copies the file and starts afresh.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._names: list[str] = []
        #: The file's rows that belong to this call of `fit`, or to the calls before it.
        self._rows: Table = []
        #: The file's rows for steps that this call has not reached. They are kept for as long as
        #: the call reproduces them.
        self._ahead: collections.deque[tuple[int, Cells]] = collections.deque()
        self._needs_copy = self._needs_rewrite = False

    def on_start(self, run: Run) -> None:
        """Reads the file, and writes any rows of the History that it lacks. Only `fit` calls this.

        Args:
            run: The current call of `fit`.
        """
        self._resumed_at = run.step
        super().on_start(run)

    def _open(self, run: Run, is_unchanged: bool) -> None:
        if not is_unchanged:
            self._read()
        while self._rows and self._rows[-1][0] > self._first_step:
            self._ahead.appendleft(self._rows.pop())
        while self._ahead and self._ahead[0][0] <= self._first_step:
            self._rows.append(self._ahead.popleft())
        if run.name is None and not run.history.rows:  # Without checkpoints, nothing is resumed.
            self._drop_rows_ahead()
        self._add(run.history.rows, tolerance=_SPREADSHEET_ROUNDING)

    def _read(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        content = self.path.read_bytes() if self.path.is_file() else b""
        try:
            self._names, self._rows = parse(self.path, content)
        except ValueError:
            if self._first_step:  # Do not overwrite the only copy of earlier `fit` calls' rows.
                raise
            self._names, self._rows = [], []
        self._ahead.clear()
        self._needs_rewrite = content != self._content()
        self._needs_copy = self._needs_rewrite and bool(content)

    def _add(self, rows: Sequence[Row], tolerance: float = 0.0) -> None:
        appended = []
        for step, measures in rows:
            cells = {name: _cell(value) for name, value in measures.items()}
            if self._ahead and not self._ends_at(step):
                self._compare_with_row_ahead(step, cells, tolerance)
            if not self._ends_at(step):
                self._rows.append((step, cells))
                appended.append((step, cells))
            elif not cells.items() <= self._rows[-1][1].items():
                self._rows[-1][1].update(cells)
                self._needs_rewrite = True
            if new_names := cells.keys() - self._names:
                self._names += [name for name in cells if name in new_names]
                self._needs_rewrite = True
        if self._needs_rewrite:
            self._rewrite()
        elif appended:
            self._append(appended)

    def _finish(self, run: Run) -> None:
        # If a finished call of `fit` is run again, it takes no step. The later rows then belong to
        # the next call, and must stay.
        if run.step > self._resumed_at:
            self._drop_rows_ahead()
            self._add([])

    def _ends_at(self, step: int) -> bool:
        return bool(self._rows) and self._rows[-1][0] == step

    def _compare_with_row_ahead(self, step: int, cells: Cells, tolerance: float) -> None:
        """Keeps the file's next row, with any cells that a user added, if the run repeats it.

        Otherwise the run has diverged from the file, and all the later rows are dropped.
        """
        old_step, old = self._ahead[0]
        pairs = [(old[name], cell) for name, cell in cells.items() if name in old]
        if old_step == step and pairs and all(_are_close(a, b, tolerance) for a, b in pairs):
            self._rows.append(self._ahead.popleft())
            self._needs_copy |= any(a != b for a, b in pairs)
        else:
            self._drop_rows_ahead()

    def _drop_rows_ahead(self) -> None:
        if self._ahead:
            self._ahead.clear()
            used = {name for _, cells in self._rows for name in cells}
            self._names = [name for name in self._names if name in used]
            self._needs_copy = self._needs_rewrite = True

    def _content(self) -> bytes:
        return header_bytes(self._names) + rows_bytes(self._names, [*self._rows, *self._ahead])

    def _rewrite(self) -> None:
        with replacing(self.path) as scratch:
            scratch.write_bytes(self._content())
            if self._needs_copy:
                self._keep_copy()
        self._needs_copy = self._needs_rewrite = False

    def _keep_copy(self) -> None:
        paths = (self.path.with_suffix(f".{n}{self.path.suffix}") for n in itertools.count(1))
        copy = next(path for path in paths if not os.path.lexists(path))
        with replacing(copy) as scratch:
            shutil.copyfile(self.path, scratch)
        shutil.copymode(self.path, copy)

    def _append(self, rows: Table) -> None:
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(rows_bytes(self._names, rows))
        except OSError:  # Undo the write: a number cut short by a full disk would look valid.
            with contextlib.suppress(OSError):
                os.truncate(self.path, size)
            raise


def _cell(value: Value) -> str:
    return json.dumps(value.tolist()) if isinstance(value, np.ndarray) else str(value)


def _are_close(a: str, b: str, tolerance: float) -> bool:
    try:
        return a == b or math.isclose(float(a), float(b), rel_tol=tolerance)
    except ValueError:
        return False
