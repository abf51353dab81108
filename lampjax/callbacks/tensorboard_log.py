"""The History as TensorBoard events.

A running server keeps its place in each event file, so files are only ever appended to. Each call
of `fit` begins a new file, because a server cannot read past a record that a kill cut short.

TensorBoard has two servers, which drop superseded points in different ways. The default one drops
a tag's points from a step on when it reads that step again. The one of `--load_fast=false` drops
all points from a step on when it reads a restart event.
"""

import itertools
import re
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lampjax.callbacks.log import Log, Row
from lampjax.io.files import PathLike, as_path
from lampjax.train.callback import Run

#: For each step, in order, the `repr` of each tag's value. Comparing text makes NaN equal NaN.
Points = dict[int, dict[str, str]]


class TensorBoard(Log):
    """A callback that writes the History for `tensorboard --logdir folder`.

    It writes each metric that is a number, and skips arrays. Each call of `fit` adds an event
    file, and files only grow, so the server can stay open. With several processes, only process 0
    writes.

    TensorBoard shows a folder as one run, with each step once: a call of `fit` hides older points
    after the step from which it starts. To compare runs, give each a subfolder, such as
    `logs/adam`.

    Args:
        folder: The folder for the event files. It is created if necessary.

    Raises:
        ImportError: If TensorBoard is not installed. The `tensorboard` extra installs it.
    """

    def __init__(self, folder: PathLike) -> None:
        try:
            import tensorboard  # noqa: F401
        except ImportError as error:
            raise ImportError("lj.callbacks.TensorBoard needs: pip install tensorboard") from error
        self.folder = as_path(folder)

    def on_start(self, run: Run) -> None:
        """Begins an event file, and writes the points that the folder lacks. Only `fit` calls this.

        Args:
            run: The current call of `fit`.
        """
        self._suffix = f".lampjax-{run.name or uuid.uuid4().hex[:16]}"
        super().on_start(run)

    def _open(self, run: Run, is_unchanged: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        files = sorted(self.folder.glob("events.out.tfevents.*"))
        self._shown = _points_shown(files, self._suffix)
        self._found = {(step, tag) for step, tags in self._shown.items() for tag in tags}
        self._has_restarted = False
        self.path = self.folder / f"events.out.tfevents.{_time_after(files)}{self._suffix}"
        self._append([_event(file_version="brain.Event:2")])
        self._add(run.history.rows)

    def _add(self, rows: Sequence[Row]) -> None:
        events = []
        for step, measures in rows:
            values = _summary_values(measures)
            shown = self._shown.get(step, {})
            missing = [x for x in values if shown.get(x.tag) != repr(x.simple_value)]
            if not missing:
                continue
            last_step = next(reversed(self._shown), self._first_step)
            if step < last_step or any(x.tag in shown for x in missing):
                events += self._restart(step)
                missing = values
            elif not self._has_restarted:  # Another run may have left points at later steps.
                events += self._restart(last_step + 1)
            events.append(_event(step=step, summary={"value": missing}))
            _note_points(self._shown, events[-1])
        self._append(events)

    def _finish(self, run: Run) -> None:
        if self._found - {(step, tag) for step, measures in run.history.rows for tag in measures}:
            self._append(self._restart(self._first_step + 1))
            self._add(run.history.rows)

    def _restart(self, step: int) -> list[Any]:
        """Returns the events that make TensorBoard drop all points from `step` on."""
        _drop_points(self._shown, step)
        self._has_restarted = True
        # Write the START event twice. TensorBoard treats the first START in a folder as the
        # beginning of the run, and drops points only at a later START.
        return [_event(step=step, session_log={"status": "START"})] * 2

    def _append(self, events: Sequence[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=time.time(), **fields)


def _summary_values(measures: dict[str, Any]) -> list[Any]:
    from tensorboard.compat.proto.summary_pb2 import Summary

    numbers = {name: x for name, x in measures.items() if not isinstance(x, np.ndarray)}
    return [Summary.Value(tag=name, simple_value=x) for name, x in numbers.items()]


def _time_after(files: Sequence[Path]) -> int:
    """The microseconds for a new file's name, which must sort last even if clocks disagree."""
    # Other programs name their files in seconds.
    times = (re.match(r"events\.out\.tfevents\.(\d{10,16})\.", path.name) for path in files)
    return max([time.time_ns() // 1000, *(int(t[1].ljust(16, "0")) + 1 for t in times if t)])


def _points_shown(files: Sequence[Path], suffix: str) -> Points:
    """The points in the files with that suffix, except those that a later restart withdrew."""
    points: Points = {}
    for path in itertools.dropwhile(lambda path: path.suffix != suffix, files):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        for event in LegacyEventFileLoader(str(path)).Load():
            if event.session_log.status == event.session_log.START:
                _drop_points(points, event.step)
            elif path.suffix == suffix:
                _note_points(points, event)
    return points


def _note_points(points: Points, event: Any) -> None:
    for value in event.summary.value:
        points.setdefault(event.step, {})[value.tag] = repr(value.simple_value)


def _drop_points(points: Points, from_step: int) -> None:
    while points and next(reversed(points)) >= from_step:
        points.popitem()
