"""A tree, and a graph that may have cycles, as inline SVG."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lampjax.core.types import NumpyArray, PyTree
from lampjax.display import markup

_CHAR_WIDTH, _ROW_HEIGHT, _BOX_HEIGHT, _GAP = 6.7, 44, 20, 6
_RADIUS, _EDGE_LENGTH = 12, 56


def _text(value: PyTree) -> str:
    """A short label for a node's value."""

    def short(x: Any) -> str:
        if not hasattr(x, "shape"):
            return markup.number(x) if isinstance(x, float) else str(x)
        if x.size > 4 or x.dtype.kind in "OUSc":
            return f"{x.dtype.name}{list(x.shape)}" if x.ndim else str(x)
        return " ".join(map(markup.number, np.ravel(x).tolist()))

    return ", ".join(map(short, jax.tree.leaves(value, lambda x: isinstance(x, list))))


def _svg(width: float, height: float, lines: str, rest: str) -> str:
    return (
        f'<svg width="{width:.0f}" height="{height:.0f}" role="img" fill="currentColor" '
        'text-anchor="middle" '
        'style="font:11px ui-monospace,Menlo,Consolas,monospace;max-width:none;margin:0">'
        f'<path d="{lines}" fill="none" stroke="#888" stroke-width="1.2"/>{rest}</svg>'
    )


def _box(x: float, y: float, size: tuple[float, float], text: str, tip: str, colour: str) -> str:
    width, height = size
    return (
        f'<g transform="translate({x:.0f} {y:.0f})"><title>{markup.text(tip, 200)}</title>'
        f'<rect x="{-width / 2:.0f}" y="{-height / 2:.0f}" width="{width:.0f}" height="{height}" '
        f'rx="{height / 2:.0f}" fill="{colour}22" stroke="{colour}"/>'
        f'<text y="4">{markup.text(text)}</text></g>'
    )


def tree_svg(values: Sequence[PyTree], parents: Sequence[int]) -> str:
    """Draws a tree, given each node's value and the index of its parent, with -1 for the root.

    Each node must come after its parent. Siblings are drawn in the order given.
    """
    labels = [markup.shorten(_text(value), 18) for value in values]
    widths = [max(_BOX_HEIGHT, len(label) * _CHAR_WIDTH + 12) for label in labels]
    spans, below = [0.0] * len(values), [0.0] * (len(values) + 1)
    for i in reversed(range(len(values))):
        spans[i] = max(widths[i] + _GAP, below[i])
        below[parents[i]] += spans[i]
    x, y, free = [0.0] * len(values), [_BOX_HEIGHT / 2 + 1] * len(values), [0.0] * (len(values) + 1)
    lines = []
    for i, parent in enumerate(parents):
        x[i] = free[parent] + spans[i] / 2
        free[i], free[parent] = x[i] - below[i] / 2, free[parent] + spans[i]
        if parent >= 0:
            y[i] = y[parent] + _ROW_HEIGHT
            top, bottom = y[parent] + _BOX_HEIGHT / 2, y[i] - _BOX_HEIGHT / 2
            lines.append(f"M{x[parent]:.0f} {top}L{x[i]:.0f} {bottom}")
    boxes = (
        _box(
            x[i],
            y[i],
            (widths[i], _BOX_HEIGHT),
            label,
            str(values[i]),
            markup.BLUE if below[i] else markup.AMBER,
        )
        for i, label in enumerate(labels)
    )
    return _svg(spans[0], max(y) + _BOX_HEIGHT / 2 + 1, "".join(lines), "".join(boxes))


def network_svg(values: Sequence[PyTree], senders: Sequence[int], receivers: Sequence[int]) -> str:
    """Draws a graph, with each node labelled by its index.

    An edge has an arrow, unless there is also an edge in the opposite direction.
    """
    if not values:
        return ""
    positions = _layout(len(values), senders, receivers) * _EDGE_LENGTH
    positions += complex(2 * _RADIUS - positions.real.min(), 2.5 * _RADIUS - positions.imag.min())
    edges, lines, arrows = dict.fromkeys(zip(senders, receivers, strict=True)), [], []
    for sender, receiver in edges:
        start, end = positions[sender], positions[receiver]
        along = np.exp(1j * np.angle(end - start))
        start, end = start + along * _RADIUS, end - along * _RADIUS
        if sender == receiver:
            lines.append(f"M{_at(positions[sender] - 6 - 10j)}a8 8 0 1 1 12 0")
        elif (receiver, sender) not in edges:
            lines.append(f"M{_at(start)}L{_at(end)}")
            arrows.append(
                f"M{_at(end)}L{_at(end - along * (7 + 3j))} {_at(end - along * (7 - 3j))}z"
            )
        elif sender < receiver:
            lines.append(f"M{_at(start)}L{_at(end)}")
    circles = (
        _box(at.real, at.imag, (2 * _RADIUS, 2 * _RADIUS), str(i), str(value), markup.BLUE)
        for i, (at, value) in enumerate(zip(positions, values, strict=True))
    )
    rest = f'<path d="{"".join(arrows)}" fill="#888"/>{"".join(circles)}'
    return _svg(
        positions.real.max() + 2 * _RADIUS, positions.imag.max() + 2 * _RADIUS, "".join(lines), rest
    )


def _at(point: complex) -> str:
    return f"{point.real:.1f} {point.imag:.1f}"


def _layout(count: int, senders: Sequence[int], receivers: Sequence[int]) -> NumpyArray:
    """The nodes' positions as complex numbers, found by stress majorisation.

    The distance between two positions is close to the number of edges between their nodes.
    """
    hops = np.full((count, count), np.inf)
    hops[senders, receivers] = hops[receivers, senders] = 1
    np.fill_diagonal(hops, 0)
    for via in range(count):
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    apart = np.isinf(hops)
    hops[apart] = max(hops[~apart].max() + 0.5, math.sqrt(count) / 2)
    # Classical multidimensional scaling gives an untangled start. A small spiral is added to
    # separate nodes that coincide.
    centring = np.eye(count) - 1 / count
    scales, axes = np.linalg.eigh(-centring @ hops**2 @ centring / 2)
    positions = (axes * np.sqrt(abs(scales)))[:, [-1, -2 % count]] @ np.array([1, 1j])
    positions += 0.05 * np.exp(2.4j * np.arange(count))
    hops *= max(1, math.sqrt(count) / 1.3 / max(hops.max(), 1))  # A dense graph needs more room.
    weights = np.where(apart | (hops == 0), 0.05, 1) / np.maximum(hops, 1) ** 2
    for _ in range(100):
        wanted = positions + hops * np.exp(1j * np.angle(positions[:, None] - positions))
        positions = (weights * wanted).sum(1) / weights.sum(1)
    return positions
