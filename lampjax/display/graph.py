"""A directed acyclic graph as inline SVG, drawn in rows from the top down."""

import collections
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lampjax.display import markup

_ROW_HEIGHT, _BOX_HEIGHT, _GAP, _LANE_WIDTH, _CHAR_WIDTH = 54, 34, 12, 4, 6.7


class Node(NamedTuple):
    title: str
    detail: str
    tooltip: str
    colour: str
    #: The indices of the node's parents, which come earlier in the list.
    parents: Sequence[int]


#: A place in the layout, as (node index, row). In the node's own row, the slot holds the node's
#: box. In a lower row, the slot is a narrow lane for the node's edges to pass through.
_Slot = tuple[int, int]


def graph_svg(nodes: Sequence[Node]) -> str:
    if not nodes:
        return ""
    rows = _rows(nodes)
    above: dict[_Slot, list[_Slot]] = {}
    for i, node in enumerate(nodes):
        above[i, rows[i]] = [(parent, rows[i] - 1) for parent in dict.fromkeys(node.parents)]
        for parent in node.parents:
            for row in range(rows[parent] + 1, rows[i]):
                above[parent, row] = [(parent, row - 1)]
    widths = {(i, row): _width(nodes[i]) if row == rows[i] else _LANE_WIDTH for i, row in above}
    x = _columns(above, widths)

    edges, arrows = [], []
    for (i, row), sources in above.items():
        top, sources = row * _ROW_HEIGHT + 1, sorted(sources, key=x.__getitem__)
        for k, source in enumerate(sources):
            start, end = x[source], x[i, row] + round((k - (len(sources) - 1) / 2) * 12)
            gap, shift = _ROW_HEIGHT - _BOX_HEIGHT, end - start
            bend = f"c0 {gap - 6} {shift} 0 {shift} {gap}" if shift else f"v{gap}"
            edges.append(
                f"M{start} {top - gap}{bend}" + ("" if row == rows[i] else f"v{_BOX_HEIGHT}")
            )
            if row == rows[i]:
                arrows.append(f"M{end} {top}l-3-5h6z")
    boxes = (_box(node, x[i, rows[i]], rows[i] * _ROW_HEIGHT + 1) for i, node in enumerate(nodes))
    width = max(x[slot] + widths[slot] // 2 for slot in x) + 2
    return (
        f'<svg width="{width}" height="{max(rows) * _ROW_HEIGHT + _BOX_HEIGHT + 2}" role="img" '
        'fill="currentColor" text-anchor="middle" '
        'style="font:11px ui-monospace,Menlo,Consolas,monospace;max-width:none;margin:0">'
        f'<path d="{"".join(edges)}" fill="none" stroke="#888" stroke-width="1.2"/>'
        f'<path d="{"".join(arrows)}" fill="#888"/>{"".join(boxes)}</svg>'
    )


def _rows(nodes: Sequence[Node]) -> list[int]:
    """The row of each node, which is below all of its parents.

    A node with no parents goes just above its highest child.
    """
    rows: list[int] = []
    children = collections.defaultdict(list)
    for i, node in enumerate(nodes):
        rows.append(1 + max((rows[parent] for parent in node.parents), default=-1))
        for parent in node.parents:
            children[parent].append(rows[i])
    return [row or min(children[i], default=1) - 1 for i, row in enumerate(rows)]


def _columns(above: dict[_Slot, list[_Slot]], widths: dict[_Slot, int]) -> dict[_Slot, int]:
    """The x coordinate of each slot's centre.

    A slot goes near its parent slots in the row above. A slot with no parents goes at the right end
    of its row.
    """
    x: dict[_Slot, float] = {}
    by_row = itertools.groupby(sorted(above, key=lambda slot: slot[1]), key=lambda slot: slot[1])
    for _, group in by_row:
        slots = list(group)
        wanted = {}
        for slot in slots:
            # Ignore parents that are inputs or parameters, so that a chain of layers stays in one
            # column.
            parents = [parent for parent in above[slot] if above[parent]] or above[slot][:1]
            if parents:
                wanted[slot] = statistics.fmean(x[parent] for parent in parents)
        slots.sort(key=lambda slot: (wanted.get(slot, float("inf")), widths[slot]))
        edge = None
        for slot in slots:
            free = wanted.get(slot, 0) if edge is None else edge + _GAP + widths[slot] / 2
            x[slot] = max(free, wanted.get(slot, free))
            edge = x[slot] + widths[slot] / 2
        if wanted:
            drift = statistics.fmean(x[slot] - wanted[slot] for slot in wanted)
            x.update({slot: x[slot] - drift for slot in slots})
    left = min(x[slot] - widths[slot] / 2 for slot in x)
    return {slot: round(x[slot] - left) + 1 for slot in x}


def _width(node: Node) -> int:
    return round(min(max(len(node.title), len(node.detail)), 36) * _CHAR_WIDTH) + 16


def _box(node: Node, x: int, y: int) -> str:
    width = _width(node)
    return (
        f'<g transform="translate({x} {y})"><title>{markup.text(node.tooltip, 200)}</title>'
        f'<rect x="{-width // 2}" width="{width}" height="{_BOX_HEIGHT}" rx="6" '
        f'fill="{node.colour}22" stroke="{node.colour}"/>'
        f'<text y="14" font-weight="700">{markup.text(node.title, 36)}</text>'
        f'<text y="27" opacity=".75">{markup.text(node.detail, 36)}</text></g>'
    )
