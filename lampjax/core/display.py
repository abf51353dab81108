"""A tensor in a notebook: its facts, and its numbers or a heat map of them."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax.core import markup
from lampjax.core.markup import ALARM, AMBER, BLUE, RULE
from lampjax.core.stats import Stats, real, stats_of, unreadable

#: The most rows and columns that are shown as numbers, and as cells of a heat map.
_NUMBERS, _CELLS = (10, 10), (40, 80)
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
        facts.append(f"{what} {markup.number(stats.low)} to {markup.number(stats.high)}")
    if stats.faults:
        facts.append(markup.alarm(stats.faults))
    elif jnp.issubdtype(values.dtype, np.inexact):
        facts.append(markup.note("0 NaN"))
    return markup.frame(type_name, facts, _picture(values, stats))


def _picture(values: npt.NDArray[Any], stats: Stats) -> str:
    grid = values.reshape(-1, _columns(values.shape))
    notes = [f"shown as {grid.shape}"] if values.ndim > 2 else []
    if grid.shape[0] <= _NUMBERS[0] and grid.shape[1] <= _NUMBERS[1]:
        picture = _numbers(grid, stats)
    else:
        picture = _heat_map(grid, stats)
        if grid.shape[0] > _CELLS[0] or grid.shape[1] > _CELLS[1]:
            notes.append("sampled")
        keys = {
            "positive": (BLUE, (stats.high or 0) > 0),
            "negative": (AMBER, (stats.low or 0) < 0),
            "NaN or inf": (ALARM, bool(stats.faults)),
        }
        notes += [f'<span style="color:{c}">■</span> {k}' for k, (c, used) in keys.items() if used]
    return picture + (f"<div>{markup.note(' &ensp;'.join(notes))}</div>" if notes else "")


def _columns(shape: tuple[int, ...]) -> int:
    """The last axis, with those before it where it is as short as an image's channels."""
    if len(shape) <= 2:
        return math.prod(shape[-1:])
    axes = [length for length in shape if length > 1]
    is_short = math.prod(shape) > math.prod(_NUMBERS) and len(axes) > 2 and axes[-1] <= 4
    return math.prod(axes[-2:] if is_short else axes[-1:])


def _colour(x: float, stats: Stats, strongest: int = 255) -> str:
    """Blue above zero and amber below, more opaque with size."""
    if not math.isfinite(x):
        return f"{ALARM}{strongest:02x}"
    shade = round(abs(x) / (stats.peak or 1) * _SHADES)
    return f"{AMBER if x < 0 else BLUE}{strongest * shade // _SHADES:02x}"


def _numbers(grid: npt.NDArray[Any], stats: Stats) -> str:
    def cell(x: Any, size: float) -> str:
        shown = x if isinstance(x, int) else format(x, ".7g" if grid.size == 1 else ".4g")
        return f'<td style="background:{_colour(size, stats, 130)}">{shown}</td>'

    rows = (
        "".join(map(cell, *pair)) for pair in zip(grid.tolist(), real(grid).tolist(), strict=True)
    )
    return f'<table class="lj-grid">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _heat_map(grid: npt.NDArray[Any], stats: Stats) -> str:
    """A cell shows the first value of its block, or that the block has a NaN or an infinity."""
    rows, columns = (
        np.arange(min(length, most)) * length // min(length, most)
        for length, most in zip(grid.shape, _CELLS, strict=True)
    )
    cells = real(grid[np.ix_(rows, columns)]).astype(np.float64)
    if stats.faults:
        for i, band in enumerate(np.split(grid, rows[1:])):
            finite = np.logical_and.reduceat(np.isfinite(band).all(axis=0), columns)
            cells[i, ~finite] = np.nan
    paths = collections.defaultdict(list)
    for (y, x), value in np.ndenumerate(cells):
        paths[_colour(float(value), stats)].append(f"M{x} {y}h1v1h-1z")
    shapes = "".join(f'<path fill="{colour}" d="{"".join(d)}"/>' for colour, d in paths.items())
    high, wide = cells.shape
    side = max(4, min(14, 160 // high, 480 // wide))
    return (
        f'<svg width="{max(wide * side, 16)}" height="{max(high * side, 16)}" role="img" '
        f'viewBox="0 0 {wide} {high}" preserveAspectRatio="none" shape-rendering="crispEdges" '
        f'style="display:block;border:1px solid {RULE};margin:0">{shapes}</svg>'
    )
