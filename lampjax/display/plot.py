"""Line charts as inline SVG."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import numpy.typing as npt

from lampjax.display import markup
from lampjax.display.markup import ALARM, AMBER, BLUE, RULE

_WIDTH, _HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 316, 44, 156
_MOST_PANELS = 16
#: A long series is cut into this many segments, and only each segment's extremes are drawn.
_SEGMENTS = 140

_Series = npt.NDArray[np.float64]


def curves_html(curves: Mapping[str, npt.ArrayLike], x_label: str) -> str:
    """A chart for each series, with x from 1. The series `val_NAME` shares the chart of `NAME`."""
    panels: dict[str, dict[str, _Series]] = {}
    for name, values in curves.items():
        if len(series := np.asarray(values, np.float64)):
            panels.setdefault(str(name).removeprefix("val_"), {})[str(name)] = series
    shown = "".join(_panel(series, x_label) for series in list(panels.values())[:_MOST_PANELS])
    if len(panels) > _MOST_PANELS:
        shown += f"<div>{len(panels) - _MOST_PANELS} more not shown</div>"
    return f'<div style="font:11px system-ui,sans-serif">{shown or "No values yet."}</div>'


def line_svg(values: _Series) -> str:
    """A line chart of a vector against its indices."""
    return f'<div style="font:11px system-ui,sans-serif">{_panel({"": values}, "index", 0)}</div>'


def _panel(series: Mapping[str, _Series], x_label: str, first: int = 1) -> str:
    """One chart, whose x axis starts at `first`. A series with an empty name has no legend."""
    length = max(map(len, series.values()))
    finite = np.concatenate([values[np.isfinite(values)] for values in series.values()])
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    y_ticks, y_of = _y_axis(low, high)

    def x_of(i: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ((i - 1) / (length - 1) if length > 1 else i / 2)

    parts = []
    for tick, words in zip(y_ticks, markup.numbers(y_ticks, 17, 5), strict=True):
        y = y_of(tick)
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="{RULE}"/>')
        parts.append(_label(_LEFT - 6, y + 4, words, "end"))
    for tick in _round_numbers(first, length - 1 + first, least_step=1) or [first]:
        parts.append(_label(x_of(tick + 1 - first), _BOTTOM + 16, f"{tick:,.0f}", "middle"))
    parts.append(_label((_LEFT + _RIGHT) / 2, _BOTTOM + 30, x_label, "middle"))
    for i, (name, values) in enumerate(series.items()):
        colour = AMBER if name.startswith("val_") else BLUE
        parts.append(_line(values, x_of, y_of, colour))
        parts += bool(name) * [
            f'<text x="{_LEFT}" y="{16 + 14 * i}"><tspan fill="{colour}">●</tspan> '
            f'<tspan font-weight="600">{markup.text(name, 28)}</tspan> {values[-1]:.4g}</text>'
        ]
    # Widen the view to the left for long tick labels, and crop the top if there is no legend.
    left = min(0, 49 - 7 * max(map(len, markup.numbers(y_ticks, 17, 5)), default=0))
    top = 0 if any(series) else _TOP - 10
    width, height = _WIDTH - left, _HEIGHT - top
    return (
        f'<svg width="{width}" height="{height}" viewBox="{left} {top} {width} {height}" '
        f'role="img" fill="currentColor">{"".join(parts)}</svg>'
    )


def _label(x: float, y: float, words: str, anchor: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} opacity=".7">{markup.text(words, 40)}</text>'


def _y_axis(low: float, high: float) -> tuple[list[float], Callable[[float], float]]:
    """The ticks, and a function from a value to its y coordinate.

    Positive values that span orders of magnitude get a log scale.
    """
    if low > 0 and high > 300 * low:
        start, stop = math.log10(low), math.log10(high)
        powers = [10.0**power for power in _round_numbers(start, stop, least_step=1)]
        return powers, lambda y: _height((np.log10(y) - start) / (stop - start))
    span = high / 2 - low / 2  # Halve first, so that the difference cannot overflow.
    if span <= max(1e-13 * abs(high), 1e-300):
        return [high], lambda y: _height(0 * y + 0.5)
    return _round_numbers(low, high), lambda y: _height((y / 2 - low / 2) / span)


def _height(fraction: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * fraction


def _round_numbers(low: float, high: float, least_step: float = 0) -> list[float]:
    """Up to six multiples of 1, 2 or 5 times a power of ten, from `low` to `high`."""
    rough = max(high / 5 - low / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _thinned(values: _Series) -> npt.NDArray[np.int64]:
    """The indices of the points to draw. Spikes and non-finite values are kept."""
    if len(values) <= 2 * _SEGMENTS:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for segment in np.array_split(np.arange(len(values)), _SEGMENTS):
        finite = np.isfinite(values[segment])
        if (good := segment[finite]).size:
            kept += (good[values[good].argmin()], good[values[good].argmax()])
        kept += segment[~finite][:1].tolist()
    return np.unique(kept)


def _line(
    values: _Series, x_of: Callable[[float], float], y_of: Callable[[float], float], colour: str
) -> str:
    """SVG for a curve. A non-finite value leaves a gap, marked by a tick on the x axis."""
    line, dots, gaps = [], [], []
    move = "M"
    for i in _thinned(values):
        if not math.isfinite(values[i]):
            gaps.append(f"M{x_of(i + 1):.0f} {_BOTTOM - 4}v8")
            move = "M"
            continue
        point = f"{x_of(i + 1):.1f} {y_of(values[i]):.1f}"
        line.append(move + point)
        if move == "M" or len(values) <= 30:
            dots.append(f"M{point}h0")
        move = "L"
    strokes = ((line, colour, 1.5), (dots, colour, 4.5), (gaps, ALARM, 2))
    return "".join(
        f'<path d="{"".join(d)}" stroke="{stroke}" stroke-width="{width}" fill="none" '
        'stroke-linecap="round" stroke-linejoin="round"/>'
        for d, stroke, width in strokes
        if d
    )
