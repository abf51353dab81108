"""Graphs of any size, batched as one padded graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from lampjax.data.epochs import Rows
from lampjax.data.graph import Graph
from lampjax.data.nodes import Layout
from lampjax.data.shapes import Sizes
from lampjax.data.structures import Store, Structures
from lampjax.data.values import filled, firsts, joined, spans


class _Store(Store):
    """A shape is the nodes and the edges."""

    kind = Graph

    def __init__(self, examples: Sequence[Graph]) -> None:
        sizes = []
        for i, graph in enumerate(examples):
            try:
                sizes.append(graph.checked_sizes())
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"example {i}: {error}") from None
        self._counts = np.array(sizes).T
        self._starts = np.array([*map(firsts, self._counts)])
        self._nodes, self._edges, ends = (
            joined([part(g) for g in examples], f"{name} of example {{}}".format, have_rows=True)
            for name, part in (
                ("`nodes`", lambda g: g.nodes),
                ("`edges`", lambda g: g.edges),
                ("the edges", lambda g: (g.senders, g.receivers)),
            )
        )
        self._ends = np.array(ends, np.int32)

    def contents(self) -> list[npt.NDArray[Any]]:
        return [*self._counts, *self._ends, *jax.tree.leaves((self._nodes, self._edges))]

    def needs(self, rows: Rows) -> Sizes:
        return self._counts[:, rows].sum(1) + (1, 0)  # The edges of padding need a node of it.

    def work(self, shapes: Sizes) -> npt.NDArray[Any]:
        return shapes[:, 0] + shapes[:, 1] / 2

    def take(self, rows: Rows, shape: Sizes, length: Callable[[int], int]) -> Graph:
        counts = self._counts[:, rows]
        nodes, edges = map(spans, self._starts[:, rows], counts)
        most_nodes, most_edges = map(length, shape)
        # Each edge of padding is a loop on a node of padding, and they are spread over those.
        loops = len(nodes) + np.arange(most_edges - len(edges)) % (most_nodes - len(nodes))
        ends = self._ends[:, edges] + np.repeat(firsts(counts[0]), counts[1]).astype(np.int32)
        fields = (
            _padded(self._nodes, nodes, most_nodes),
            filled(ends[0], most_edges, loops),
            filled(ends[1], most_edges, loops),
            _padded(self._edges, edges, most_edges),
            Layout.of(counts[0], most_nodes),
            np.arange(most_edges) < len(edges),
        )
        return Graph.tree_unflatten(None, fields)


def _padded(values: Any, rows: Rows, length: int) -> Any:
    """Padding repeats a real row, so it brings no NaN, and no new row of a sparse table."""
    rows = filled(rows, length, rows[0] if len(rows) else 0)
    return jax.tree.map(
        lambda x: x[rows] if len(x) else np.zeros_like(x, shape=(length, *x.shape[1:])), values
    )


class Graphs(Structures):
    """Batches `(graph, ...)` in a few shapes. The arguments are those of `Batches`.

    One field or more is a list of `Graph`, and the others have one row for each graph.

    >>> pair, lone = lj.data.Graph([1.0, 3.0], [0], [1]), lj.data.Graph([5.0], [], [])
    >>> g, labels = next(iter(lj.data.Graphs(([pair, lone], [0, 1]), size=2)))
    >>> g.pool(g.nodes, "mean").tolist()
    [2.0, 5.0]
    """

    _store = _Store
