"""Graphs of any size, batched as one padded graph."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from lampjax.core.types import NumpyArray, PyTree
from lampjax.data.epochs import Rows
from lampjax.data.graph import Graph
from lampjax.data.nodes import Layout
from lampjax.data.shapes import Sizes
from lampjax.data.structures import Store, Structures
from lampjax.data.values import joined, joined_ranges, offsets, padded_to


class _GraphStore(Store):
    """The graphs of one field, in flat arrays. The shape of a batch is (nodes, edges)."""

    kind = Graph

    def __init__(self, examples: Sequence[Graph]) -> None:
        sizes = []
        for i, graph in enumerate(examples):
            try:
                sizes.append(graph.checked_sizes())
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"example {i}: {error}") from None
        self._counts = np.array(sizes).T
        self._starts = np.array([*map(offsets, self._counts)])
        self._nodes, self._edges, ends = (
            joined([part(g) for g in examples], f"{name} of example {{}}".format, have_rows=True)
            for name, part in (
                ("`nodes`", lambda g: g.nodes),
                ("`edges`", lambda g: g.edges),
                ("the edges", lambda g: (g.senders, g.receivers)),
            )
        )
        self._ends = np.array(ends, np.int32)

    def contents(self) -> list[NumpyArray]:
        return [*self._counts, *self._ends, *jax.tree.leaves((self._nodes, self._edges))]

    def needs(self, rows: Rows) -> Sizes:
        # Reserve one extra node, for the padding edges to attach to.
        return self._counts[:, rows].sum(1) + (1, 0)

    def work(self, shapes: Sizes) -> NumpyArray:
        return shapes[:, 0] + shapes[:, 1] / 2

    def take(self, rows: Rows, shape: Sizes, length: Callable[[int], int]) -> Graph:
        counts = self._counts[:, rows]
        nodes, edges = map(joined_ranges, self._starts[:, rows], counts)
        most_nodes, most_edges = map(length, shape)
        # Each padding edge is a self-loop on a padding node. The loops are spread evenly over the
        # padding nodes.
        loops = len(nodes) + np.arange(most_edges - len(edges)) % (most_nodes - len(nodes))
        ends = self._ends[:, edges] + np.repeat(offsets(counts[0]), counts[1]).astype(np.int32)
        fields = (
            _padded(self._nodes, nodes, most_nodes),
            padded_to(ends[0], most_edges, loops),
            padded_to(ends[1], most_edges, loops),
            _padded(self._edges, edges, most_edges),
            Layout.of(counts[0], most_nodes),
            np.arange(most_edges) < len(edges),
        )
        return Graph.tree_unflatten(None, fields)


def _padded(values: PyTree, rows: Rows, length: int) -> PyTree:
    """Takes `rows` of each array, and pads them to `length` by repeating the first.

    A real row, unlike zeros, can cause no NaN and looks up no further row of a sparse table.
    """
    rows = padded_to(rows, length, rows[0] if len(rows) else 0)
    return jax.tree.map(
        lambda x: x[rows] if len(x) else np.zeros_like(x, shape=(length, *x.shape[1:])), values
    )


class Graphs(Structures):
    """Batches graphs of any size, as one padded graph for each batch.

    Each batch is a tuple in which every field of graphs has become one [`Graph`][lj.data.Graph]
    that holds all its examples. Pass its `edge_mask` to the graph layers, and use its `node_mask`
    in a loss on the nodes. The examples come in the order that [`Batches`][lj.data.Batches] would
    give them. They are padded to a few shapes, so a model is compiled only a few times.

    Args:
        fields: A tuple of fields, or a single field. At least one is a list of `Graph`, and the
            others have one row for each graph.
        size: The number of examples in a batch.
        shuffle: Whether each epoch has a new order, which depends only on `seed` and the number of
            the epoch.
        seed: The seed of the shuffles.
        drop_last: Whether to leave out a last batch of fewer than `size` examples. If it is kept
            and would have only one example, that example joins the batch before it.

    Raises:
        TypeError: If no field is a list of Graphs.
        IndexError: If an edge names a node that does not exist. The error names the example.
        ShapeError: If the arrays of a graph do not fit together, or if the graphs differ in the
            shapes of their features.

    Examples:
        >>> pair, lone = lj.data.Graph([1.0, 3.0], [0], [1]), lj.data.Graph([5.0], [], [])
        >>> g, labels = next(iter(lj.data.Graphs(([pair, lone], [0, 1]), size=2)))
        >>> g.pool(g.nodes, "mean").tolist()
        [2.0, 5.0]
    """

    _store = _GraphStore
