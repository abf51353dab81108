"""Shows a tensor in a notebook: a line of statistics, and its numbers or a heat map."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.types import NumpyArray
from lampjax.display import markup
from lampjax.display.markup import ALARM, AMBER, BLUE, RULE
from lampjax.display.plot import line_svg
from lampjax.display.stats import Stats, real, stats_of, unreadable

#: `_NUMBERS` is the largest (rows, columns) shown as a table of numbers. `_CELLS` is the most cells
#: along each side of a heat map.
_NUMBERS, _CELLS = (10, 10), 64
_SHADES = 16


def tensor_html(type_name: str, array: Any) -> str:
    """Shape, dtype, device, exact range and NaN count, over a picture of the values."""
    if not hasattr(array, "dtype"):
        return markup.frame(type_name, [markup.text(repr(array))])
    facts = [str(tuple(array.shape)), markup.text(array.dtype)]
    if reason := unreadable(array):
        return markup.frame(type_name, [*facts, markup.note(reason)])
    if isinstance(array, jax.Array):
        devices = sorted(map(str, array.devices()))
        facts.append(markup.text(devices[0]) if len(devices) == 1 else f"{len(devices)} devices")
    values = np.asarray(array)
    stats = stats_of(values)
    if values.size > 1 and stats.low is not None and stats.high is not None:
        what = "magnitudes" if values.dtype.kind == "c" else "range"
        ends = markup.numbers([stats.low, stats.high], _most_digits(values))
        facts.append(f"{what} {ends[0]} to {ends[1]}")
    if stats.faults:
        facts.append(markup.alarm(stats.faults))
    elif jnp.issubdtype(values.dtype, np.inexact):
        facts.append(markup.note("0 NaN"))
    return markup.frame(type_name, facts, _picture(values, stats))


def _picture(values: NumpyArray, stats: Stats) -> str:
    grid = values.reshape(-1, _columns(values.shape))
    notes = [f"shown as {grid.shape}"] if values.ndim > 2 else []
    if grid.shape[0] <= _NUMBERS[0] and grid.shape[1] <= _NUMBERS[1]:
        picture = _numbers(grid, stats)
    elif 1 in grid.shape:
        picture = line_svg(real(grid).ravel().astype(np.float64))
    else:
        picture = _heat_map(grid, stats)
        if max(grid.shape) > _CELLS:
            notes.append("each cell shows the extreme of its block")
        if stats.low and _is_narrow(stats):
            notes.append("shaded over the range")
        keys = {
            "positive": (BLUE, (stats.high or 0) > 0),
            "negative": (AMBER, (stats.low or 0) < 0),
            "NaN or inf": (ALARM, bool(stats.faults)),
        }
        notes += [f'<span style="color:{c}">■</span> {k}' for k, (c, used) in keys.items() if used]
    return picture + (f"<div>{markup.note(' &ensp;'.join(notes))}</div>" if notes else "")


def _columns(shape: tuple[int, ...]) -> int:
    """The number of columns to draw a tensor with.

    That is the length of the last axis. If that axis is as short as an image's channels, the axis
    before it is merged in.
    """
    if len(shape) <= 2:
        return math.prod(shape[-1:])
    axes = [length for length in shape if length > 1]
    is_short = math.prod(shape) > math.prod(_NUMBERS) and len(axes) > 2 and axes[-1] <= 4
    return math.prod(axes[-2:] if is_short else axes[-1:])


def _colour(x: float, stats: Stats, strongest: int = 255) -> str:
    """The colour for `x`: blue if positive, amber if negative, and more opaque if larger."""
    if not math.isfinite(x):
        return f"{ALARM}{strongest:02x}"
    floor = min(abs(stats.low or 0), abs(stats.high or 0)) if _is_narrow(stats) else 0
    shade = round((abs(x) - floor) / (stats.peak - floor or 1) * _SHADES)
    return f"{AMBER if x < 0 else BLUE}{strongest * shade // _SHADES:02x}"


def _is_narrow(stats: Stats) -> bool:
    """Whether the values span so small a range that a colour scale from zero would look uniform."""
    return 0 < (stats.high or 0) / 2 - (stats.low or 0) / 2 < stats.peak / 16


def _most_digits(values: NumpyArray) -> int:
    """The number of digits that tells any two values of this dtype apart."""
    return 17 if values.real.dtype.itemsize > 4 else 9


def _numbers(grid: NumpyArray, stats: Stats) -> str:
    texts = markup.numbers(grid.ravel().tolist(), _most_digits(grid), 7 if grid.size == 1 else 4)
    cells = [
        f'<td style="background:{_colour(size, stats, 130)}">{text}</td>'
        for text, size in zip(texts, real(grid).ravel().tolist(), strict=True)
    ]
    rows = ("".join(cells[i : i + grid.shape[1]]) for i in range(0, grid.size, grid.shape[1]))
    return f'<table class="lj-grid">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _heat_map(grid: NumpyArray, stats: Stats) -> str:
    """Draws a heat map, in which each cell stands for a block of the grid.

    A cell shows its block's value that is furthest from the median, so thin lines stay visible.
    """
    rows, columns = (np.arange(min(n, _CELLS)) * n // min(n, _CELLS) for n in grid.shape)
    corners = np.sort(np.nan_to_num(real(grid[np.ix_(rows, columns)])), None)
    median = float(corners[corners.size // 2])
    cells = np.empty((len(rows), len(columns)))
    for i, band in enumerate(map(real, np.split(grid, rows[1:]))):
        least = np.minimum.reduceat(band.min(0), columns).astype(np.float64)
        most = np.maximum.reduceat(band.max(0), columns).astype(np.float64)
        with np.errstate(invalid="ignore"):
            extreme = np.where(median / 2 - least / 2 > most / 2 - median / 2, least, most)
        cells[i] = np.where(np.isfinite(least) & np.isfinite(most), extreme, np.nan)
    paths = collections.defaultdict(list)
    for (y, x), value in np.ndenumerate(cells):
        paths[_colour(float(value), stats)].append(f"M{x} {y}h1v1h-1z")
    shapes = "".join(f'<path fill="{colour}" d="{"".join(d)}"/>' for colour, d in paths.items())
    high, wide = cells.shape
    side = min(14, 256 / grid.shape[0], 480 / grid.shape[1])
    height, width = (max(round(n * side), min(4 * n, 64), 16) for n in grid.shape)
    return (
        f'<svg width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {wide} {high}" preserveAspectRatio="none" shape-rendering="crispEdges" '
        f'style="display:block;border:1px solid {RULE};margin:0">{shapes}</svg>'
    )
