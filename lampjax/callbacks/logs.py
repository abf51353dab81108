"""The History in files. A resumed run writes its part anew, so that each step is there once."""

import abc
import csv
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from lampjax.io.files import PathLike, as_path, replacing
from lampjax.metrics.metric import Value
from lampjax.train.loop.callback import Callback, Run

Row = tuple[int, dict[str, Value]]


class _Log(Callback, abc.ABC):
    @abc.abstractmethod
    def _begin(self, run: Run) -> None: ...

    @abc.abstractmethod
    def _write(self, rows: Sequence[Row], new: int | None) -> None:
        """Adds the rows from `new` on to the file, or with None replaces it."""

    def on_start(self, run: Run) -> None:
        if run.leads:
            self._begin(run)
            self._write(run.history.rows, None)
            self._written, self._last = len(run.history.rows), run.history.rows[-1:]

    def on_pause(self, run: Run) -> None:
        rows = run.history.rows
        if run.leads:
            # A step may gain measures after its row is written: it then has a new row.
            is_changed = any(rows[self._written - 1] is not row for row in self._last)
            if is_changed or len(rows) > self._written:
                # Until it is whole, the file counts as changed.
                self._last, new = [(0, {})] * bool(self._written), self._written
                self._write(rows, None if is_changed or not new else new)
                self._written, self._last = len(rows), rows[-1:]

    def on_end(self, run: Run, error: BaseException | None) -> None:
        self.on_pause(run)


class CSV(_Log):
    """Writes a column `step` and one for each measure, with a row for each step that has any.

    Rows that the file has up to the state's step stay, so one file can follow several calls.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)

    def _begin(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._names: list[str] = ["step"]
        self._earlier: list[dict[str, str]] = []
        if not self.path.exists():
            return
        with self.path.open(newline="", encoding="utf-8") as file:
            names, *rows = [*csv.reader(file)] or [["step"]]
        if names[:1] != ["step"]:
            raise FileExistsError(f"{self.path} is not a log: its first column is not 'step'.")
        first = run.step - run.history.steps.count
        # A kill may have left half a line.
        kept = [x for x in rows if len(x) == len(names) and x[0].isdigit() and int(x[0]) <= first]
        self._earlier = [dict(zip(names, row, strict=True)) for row in kept]
        self._names = names if kept else ["step"]

    def _write(self, rows: Sequence[Row], new: int | None) -> None:
        names = [*dict.fromkeys([*self._names, *(name for _, row in rows[new:] for name in row)])]
        if new is not None and names == self._names:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, names).writerows(map(_cells, rows[new:]))
            return
        with replacing(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows([*self._earlier, *map(_cells, rows)])
        self._names = names


def _cells(row: Row) -> dict[str, Any]:
    step, measures = row
    cells = {
        k: json.dumps(x.tolist()) if isinstance(x, np.ndarray) else x for k, x in measures.items()
    }
    return {"step": step, **cells}


class TensorBoard(_Log):
    """Writes each measure that is a number for `tensorboard --logdir folder`.

    It needs the `tensorboard` extra.
    """

    def __init__(self, folder: PathLike) -> None:
        try:
            import tensorboard  # noqa: F401
        except ImportError as error:
            raise ImportError("lj.callbacks.TensorBoard needs: pip install tensorboard") from error
        self.folder = as_path(folder)

    def _begin(self, run: Run) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = run.name or uuid.uuid4().hex[:16]
        # TensorBoard reads files in the order of their names, and so begins each with the time.
        fresh = self.folder / f"events.out.tfevents.{time.time_ns() // 1000}.lampjax-{name}"
        self._file = min(self.folder.glob(f"events.out.tfevents.*.lampjax-{name}"), default=fresh)

    def _write(self, rows: Sequence[Row], new: int | None) -> None:
        if new is not None:
            with self._file.open("ab") as file:
                _write_events(file, rows[new:], begins=False)
            return
        with replacing(self._file) as path, path.open("wb") as file:
            _write_events(file, rows, begins=True)


def _write_events(file: Any, rows: Sequence[Row], begins: bool) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = [Event(wall_time=time.time(), file_version="brain.Event:2")] * begins
    for step, measures in rows:
        events.append(Event(wall_time=time.time(), step=step))
        for name, value in measures.items():
            if not isinstance(value, np.ndarray):
                events[-1].summary.value.add(tag=name, simple_value=value)
    for event in events:
        RecordWriter(file).write(event.SerializeToString())
