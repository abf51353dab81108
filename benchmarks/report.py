"""Results, `{workload: {side: figures}}`, as Markdown tables and as a chart."""

import math
import os
import platform
from pathlib import Path

from benchmarks import published
from benchmarks.race import SIDES

_COLORS = "#d55e00", "#0072b2", "#56b4e9", "#009e73", "#555555", "#aaaaaa", "#cc79a7"
COLORS = dict(zip(SIDES, _COLORS, strict=True))


def number(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value > 0 else 0}f}"


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _by_side(results, cell):
    sides = [side for side in SIDES if any(side in row for row in results.values())]
    rows = [
        [f"`{name}`", *(cell(name, row, side) if side in row else "" for side in sides)]
        for name, row in results.items()
    ]
    return table(["", *sides], rows)


def _time(name, row, side):
    text = number(row[side]["ms"])
    if side == "lampjax" or "lampjax" not in row:
        return text
    return f"{text} ({number(row[side]['ms'] / row['lampjax']['ms'])}×)"


def _compiling(name, row, side):
    count = row[side]["compilations"]
    return f"{row[side]['compile_s']:.1f}" + (f" ({count} programs in all)" if count else "")


def _memory(name, row, side):
    peak, working = row[side]["peak_mb"], row[side]["working_mb"]
    return f"{peak:,.0f}" + (f" ({working:,.0f})" if working else "")


def _rate(name, row, side):
    amount, unit = published.TASKS[name]().work
    return f"{number(1000 * amount / row[side]['ms'])} {unit} a second"


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores"


def tables(results):
    setups = {
        f"{side}: {figures['version']} on {figures['device']}": None
        for row in results.values()
        for side, figures in row.items()
    }
    parts = [
        "; ".join([machine(), *setups]),
        "Milliseconds a step (and how many times faster lampjax is):",
        _by_side(results, _time),
        "Seconds to compile:",
        _by_side(results, _compiling),
        "Peak memory in MB (and what the steps add once they are compiled):",
        _by_side(results, _memory),
    ]
    if rates := {name: row for name, row in results.items() if name in published.TASKS}:
        parts += ["Published models:", _by_side(rates, _rate)]
    return "\n\n".join(parts)


def chart(results, path):
    from matplotlib.figure import Figure

    columns = min(len(results), 3)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(3.6 * columns, 0.3 + 1.9 * rows), layout="constrained")
    figure.suptitle("Milliseconds a step (shorter is faster)")
    for i, (name, row) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, i, title=name, xticks=[])
        times = [figures["ms"] for figures in row.values()]
        bars = axes.barh(list(row), times, color=[COLORS[side] for side in row])
        axes.bar_label(bars, [number(ms) for ms in times], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
