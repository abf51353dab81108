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

#: A spreadsheet saves numbers as it displays them, which may be with three digits.
_SPREADSHEET_ROUNDING = 0.01


class CSV(Log):
    """Writes a column `step` and one for each measure, with a row for each step that has any.

    Rows that the file has up to the state's step stay, so one file can follow several calls.
    Before a new run replaces later rows, `log.csv` is copied to `log.1.csv`, or the next number
    that is free.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._names: list[str] = []
        #: The file's rows that belong to this call of `fit`, or to the calls before it.
        self._rows: Table = []
        #: The file's rows after those. They stay for as long as this call repeats them.
        self._ahead: collections.deque[tuple[int, Cells]] = collections.deque()
        self._needs_copy = self._needs_rewrite = False

    def on_start(self, run: Run) -> None:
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
            if self._first_step:  # Only the file has the rows of the earlier calls.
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
        # A finished call that is run again takes no step. The rows ahead are then the next call's.
        if run.step > self._resumed_at:
            self._drop_rows_ahead()
            self._add([])

    def _ends_at(self, step: int) -> bool:
        return bool(self._rows) and self._rows[-1][0] == step

    def _compare_with_row_ahead(self, step: int, cells: Cells, tolerance: float) -> None:
        """Keeps the file's next row, with any cells a user added, if it is this row again."""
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
        except OSError:  # A full disk may have cut a number short, and it would still look valid.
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
