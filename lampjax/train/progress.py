"""The progress bar: redrawn in a terminal, occasional lines in a log, or curves in a notebook."""

import abc
import html
import shutil
import sys
import time
from typing import Any, NamedTuple

from lampjax.core.waiting import notebook_display
from lampjax.train.history import History


class Status(NamedTuple):
    #: How many steps, or other units, are done.
    done: int
    label: str
    #: During training, the History whose latest scores and curves are shown.
    history: History | None = None


class ProgressBar(abc.ABC):
    """For a call of `total` units, of which `initial` were done before the bar appeared."""

    #: The least number of seconds between two redraws.
    interval: float

    def __init__(self, total: int | None, initial: int, unit: str) -> None:
        self.total, self.initial, self.unit = total, initial, unit
        self._started = self._drawn = time.monotonic()

    def update(self, status: Status) -> None:
        if time.monotonic() - self._drawn >= self.interval:
            self.draw(status, final=False)
            self._drawn = time.monotonic()

    def close(self, status: Status) -> None:
        self.draw(status, final=True)

    @abc.abstractmethod
    def draw(self, status: Status, final: bool) -> None: ...

    def meter(self, status: Status, **options: Any) -> str:
        from tqdm import tqdm

        return tqdm.format_meter(
            status.done,
            self.total,
            time.monotonic() - self._started,
            prefix=status.label,
            unit=self.unit,
            postfix=_scores(status.history),
            initial=self.initial,
            **options,
        )


class _Terminal(ProgressBar):
    interval = 0.1

    def __init__(self, total: int | None, initial: int, unit: str) -> None:
        from tqdm import tqdm

        super().__init__(total, initial, unit)
        # Pass tqdm an explicit size, because tqdm draws nothing if the terminal reports no size.
        columns, lines = shutil.get_terminal_size()
        self._bar = tqdm(
            total=self.total, initial=self.initial, unit=unit, ncols=columns - 1, nrows=lines
        )

    def draw(self, status: Status, final: bool) -> None:
        self._bar.n = status.done
        self._bar.set_description_str(status.label, refresh=False)
        self._bar.set_postfix_str(_scores(status.history))
        if final:
            self._bar.close()


class _Log(ProgressBar):
    interval = 1.0

    def draw(self, status: Status, final: bool) -> None:
        print(self.meter(status, ascii=True), file=sys.stderr, flush=True)
        self.interval = min(2 * self.interval, 60)


class _Notebook(ProgressBar):
    """Plain HTML that is updated in place. Unlike a widget, it survives saving the notebook."""

    interval = 0.5

    def __init__(self, total: int | None, initial: int, unit: str) -> None:
        super().__init__(total, initial, unit)
        first = self._bundle(Status(0, "starting"))
        self._handle = notebook_display()(first, raw=True, display_id=True)

    def _bundle(self, status: Status) -> dict[str, str]:
        text = self.meter(status, ncols=0)
        count, history = status.done, status.history
        bar = f'<progress value="{count}" max="{self.total}"></progress> ' if self.total else ""
        curves = history._repr_html_() if count and history is not None else ""
        markup = f"<div>{bar}<code>{html.escape(text)}</code></div>{curves}"
        return {"text/plain": text, "text/html": markup}

    def draw(self, status: Status, final: bool) -> None:
        self._handle.update(self._bundle(status), raw=True)


def _scores(history: History | None) -> str:
    if history is None:
        return ""
    scores = history.latest()
    if not scores and history.steps.count:
        scores = {(first := next(iter(history.steps))): history.steps.since(first, -100).mean()}
    return ", ".join(f"{name}={value:.4g}" for name, value in scores.items())


def progress_bar(total: int | None, initial: int, unit: str = "step") -> ProgressBar | None:
    if sys.stderr is None:
        return None
    if notebook_display():
        return _Notebook(total, initial, unit)
    return _Terminal(total, initial, unit) if sys.stderr.isatty() else _Log(total, initial, unit)
