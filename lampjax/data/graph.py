"""A graph: one example, or a padded batch of them."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from lampjax.core.convert import to_numpy
from lampjax.core.errors import ShapeError
from lampjax.core.padded import with_padding_marked
from lampjax.core.storage import TensorLike, is_variable
from lampjax.core.types import PyTree
from lampjax.data.fields import with_dicts
from lampjax.data.nodes import Layout, Nodes
from lampjax.data.values import is_single
from lampjax.display import markup
from lampjax.display.structures import network_svg

_FIELDS = ("_nodes", "_senders", "_receivers", "_edges", "_batch", "_edge_mask")
_MOST_DRAWN = 100, 1000


@jax.tree_util.register_pytree_with_keys_class
class Graph(Nodes):
    """A graph whose edge `i` runs from node `senders[i]` to node `receivers[i]`.

    It is an immutable pytree. A Graph that you build is one example. A batch from
    [`Graphs`][lj.data.Graphs] is also a Graph, which holds all of its examples and then some
    padding.

    Args:
        nodes: The features of the nodes, of shape `(nodes, ...)`, or a dict or tuple of such
            arrays.
        senders: The index of the node at which each edge starts, of shape `(edges,)`. An undirected
            graph lists each edge both ways.
        receivers: The index of the node at which each edge ends, of shape `(edges,)`.
        edges: The features of the edges, of shape `(edges, ...)`, or a dict or tuple of such
            arrays. By default the edges have no features.

    Examples:
        >>> lj.data.Graph(np.ones((3, 8)), [0, 1], [1, 2])
        Graph(3 nodes, 2 edges)
    """

    batched_by = "Graphs"
    _nodes: PyTree
    _edges: PyTree
    _senders: Any
    _receivers: Any
    #: `_batch` and `_edge_mask` are None for a single graph that is not batched.
    _batch: Layout | None
    _edge_mask: Any

    def __init__(
        self, nodes: PyTree, senders: TensorLike, receivers: TensorLike, edges: PyTree = None
    ) -> None:
        nodes, edges = jax.tree.map(_as_array, with_dicts((nodes, edges)), is_leaf=is_single)
        ends = [x if x.size else x.astype(np.int32) for x in map(_as_array, (senders, receivers))]
        vars(self).update(zip(_FIELDS, (nodes, *ends, edges, None, None), strict=True))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Graph is immutable.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        """Splits the object into its arrays, as a pytree must. Only JAX calls this.

        Returns:
            The arrays with their keys, and the static data.
        """
        return [(jax.tree_util.GetAttrKey(n.lstrip("_")), vars(self)[n]) for n in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Iterable[Any]) -> Self:
        """Rebuilds a graph from its arrays, as a pytree must. Only JAX and lampjax call this.

        Args:
            _: The static data, which is always None.
            fields: The arrays, in the order of `tree_flatten_with_keys`.

        Returns:
            The graph.
        """
        graph = object.__new__(cls)
        vars(graph).update(zip(_FIELDS, fields, strict=True))
        return graph

    @property
    def nodes(self) -> PyTree:
        """The features of the nodes, of shape `(nodes, ...)`. Padding repeats a real row."""
        return self._nodes if self._batch is None else with_padding_marked(self._nodes)

    @property
    def edges(self) -> PyTree:
        """The features of the edges, of shape `(edges, ...)`, or None if there are none."""
        return self._edges if self._batch is None else with_padding_marked(self._edges)

    @property
    def senders(self) -> Any:
        """The row of `nodes` at which each edge starts, of shape `(edges,)`."""
        return self._ends(self._senders)

    @property
    def receivers(self) -> Any:
        """The row of `nodes` at which each edge ends, of shape `(edges,)`."""
        return self._ends(self._receivers)

    def _ends(self, numbers: Any) -> Any:
        if self._batch is None:
            return numbers
        return with_padding_marked(self._batch.nodes(numbers), are_values=False)

    @property
    def edge_mask(self) -> Any:
        """Booleans of shape `(edges,)`, false for padding. Such edges touch no real node."""
        return np.ones(len(self._senders), bool) if self._batch is None else self._edge_mask

    def _layout(self) -> Layout:
        if self._batch is not None:
            return self._batch
        nodes = jax.tree.leaves(self.nodes)[0].shape[0]
        return Layout.of(np.array([nodes]), nodes)

    def row_masks(self) -> list[Any]:
        """Tells a pass which rows are padding. Only lampjax calls this.

        Returns:
            `[node_mask, edge_mask]` for a batch, and an empty list for a single example.
        """
        return [] if self._batch is None else [self.node_mask, self.edge_mask]

    def owners(self, rows: int) -> Any:
        """Finds the example that each node, or each edge, belongs to. Only lampjax calls this.

        Args:
            rows: The number of rows of nodes or of edges, which says which of the two is meant.

        Returns:
            The index of each row's example, or -1 for padding, in the shape `(rows,)`.
        """
        of_nodes = super().owners(rows)
        return of_nodes if rows == len(of_nodes) else of_nodes[self.senders]

    def checked_sizes(self) -> tuple[int, int]:
        """Checks that the arrays of a single example fit together. `Graphs` calls this on each.

        Returns:
            The number of nodes and the number of edges.

        Raises:
            ShapeError: If the arrays disagree about either number.
            IndexError: If an edge names a node that does not exist.
            TypeError: If `senders` or `receivers` are not integers, or if this Graph is a batch.
        """
        if self._batch is not None:
            raise TypeError("it is a padded batch already.")
        nodes = _rows("nodes", self.nodes)
        if np.ndim(self._senders) != 1 or np.shape(self._senders) != np.shape(self._receivers):
            raise ShapeError(
                f"senders and receivers are vectors of one length, but have shapes "
                f"{np.shape(self._senders)} and {np.shape(self._receivers)}."
            )
        edges = len(self._senders)
        if self.edges is not None and (rows := _rows("edges", self.edges)) != edges:
            raise ShapeError(
                f"it has {markup.counted(edges, 'edge')}, but `edges` has {rows} rows."
            )
        ends = np.array([self._senders, self._receivers])
        if ends.dtype.kind not in "iu" or bool in (self._senders.dtype, self._receivers.dtype):
            raise TypeError("senders and receivers are the numbers of nodes, and must be integers.")
        for i in np.flatnonzero(((ends < 0) | (ends >= nodes)).any(0))[:1]:
            raise IndexError(
                f"edge {i} runs from node {ends[0, i]} to node {ends[1, i]}, but the graph has "
                f"{markup.counted(nodes, 'node')}, numbered from 0."
            )
        return nodes, edges

    def __repr__(self) -> str:
        return f"Graph({', '.join(self._facts())})"

    def _facts(self) -> list[str]:
        sizes = [_counted(self.nodes, "node"), _counted(self._senders, "edge")]
        if self._batch is None:
            return sizes
        return [markup.counted(self.examples, "graph"), f"padded to {' and '.join(sizes)}"]

    def _repr_html_(self) -> str:
        if self._batch is None:
            try:
                self.checked_sizes()
            except (IndexError, TypeError, ValueError) as error:
                return markup.frame(
                    "Graph", [*self._facts(), markup.alarm(markup.text(error, 200))]
                )
        (nodes,), edges = np.nonzero(np.asarray(self.node_mask)), np.asarray(self.edge_mask)
        if len(nodes) > _MOST_DRAWN[0] or edges.sum() > _MOST_DRAWN[1]:
            return markup.frame("Graph", [*self._facts(), markup.note("too large to draw")])
        values = jax.tree.map(np.asarray, self.nodes)
        ends = np.searchsorted(nodes, np.array([self.senders, self.receivers])[:, edges])
        drawing = network_svg([jax.tree.map(lambda x, i=i: x[i], values) for i in nodes], *ends)
        return markup.frame("Graph", self._facts(), drawing)


def _counted(values: PyTree, noun: str) -> str:
    """The number of rows in `values` in words, such as "3 nodes".

    It must not raise, even for an invalid graph or for leaves that are not arrays.
    """
    lengths = (n for x in jax.tree.leaves(values) for n in np.shape(x)[:1])
    return markup.counted(next(lengths, 0), noun)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Array) or is_variable(x) else to_numpy(x)


def _rows(name: str, values: PyTree) -> int:
    shapes = [np.shape(x) for x in jax.tree.leaves(values)]
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ShapeError(
            f"`{name}` holds arrays with one row for each of the {name}, but has shapes {shapes}."
        )
    return shapes[0][0]
