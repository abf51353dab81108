"""Trees of any shape, batched as forests.

All the leaves of a batch are computed at once. The other nodes are computed in steps, each of which
has room for the same number of nodes: the width. A step takes the deepest of the nodes whose
children are done. By Hu's theorem no order needs fewer steps, and the number of steps follows from
how many nodes lie at each depth.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Rows
from lampjax.data.forest import Forest, Group
from lampjax.data.nodes import Layout
from lampjax.data.shapes import Sizes
from lampjax.data.structures import Store, Structures
from lampjax.data.tree import Tree
from lampjax.data.values import joined, joined_ranges, offsets, padded_to

_WIDTHS = np.array([1, *sorted(n << k for n in (2, 3) for k in range(12))])
#: The fixed cost of a step, measured in rows: reading the weights and adding up their gradient.
_STEP_COST = 24
#: Every batch has room for the data set's largest number of children per node, up to this limit.
_FEW_CHILDREN = 8


class _TreeStore(Store):
    """The trees of one field, in flat arrays.

    The shape of a batch is a vector: the number of nodes, the number of leaves, the most children
    of a node, and then the number of steps that each of `_WIDTHS` would need.
    """

    kind = Tree

    def __init__(self, examples: Sequence[Tree]) -> None:
        values: list[Any] = []
        facts, counts = [], []
        for tree in examples:
            waiting, first = [(tree, -1, 0, 0)], len(values)
            while waiting:
                node, parent, place, depth = waiting.pop()
                children, number = node.children, len(values) - first
                values.append(node.value)
                facts.append((parent, place, depth, len(children)))
                waiting += [(children[i], number, i, depth + 1) for i in range(len(children))[::-1]]
            counts.append(len(values) - first)
        self._counts = np.array(counts)
        self._starts = offsets(self._counts)
        self._facts = np.array(facts, np.int32).T.copy()
        #: For each node: its parent's index within the tree, its index among its siblings, its
        #: depth, and its number of children.
        self._parent, self._place, self._depth, self._degree = self._facts
        self._most = int(self._degree.max())
        self._parents_have_values = (
            not self._most or values[np.argmax(self._degree > 0)] is not None
        )
        self._values = self._joined(values)

    def _joined(self, values: list[Any]) -> Any:
        def place(i: int) -> str:
            example = int(np.searchsorted(self._starts, i, "right")) - 1
            return f"node {i - self._starts[example]} of example {example}"

        is_kept = np.logical_or(self._degree == 0, self._parents_have_values)
        for i in np.flatnonzero(is_kept == np.array([value is None for value in values]))[:1]:
            raise ValueError(
                f"{place(i)} has {'no' if is_kept[i] else 'a'} value. Every leaf needs one, and "
                "among the nodes with children, either all or none must have one."
            )
        kept = np.flatnonzero(is_kept)
        stacked = joined([values[i] for i in kept], lambda i: place(kept[i]), have_rows=False)
        # A node without a value borrows the value of the next leaf, which is one of its
        # descendants.
        return jax.tree.map(lambda x: x[np.searchsorted(kept, np.arange(len(values)))], stacked)

    def contents(self) -> list[NumpyArray]:
        return [self._counts, self._degree, *jax.tree.leaves(self._values)]

    def needs(self, rows: Rows) -> Sizes:
        nodes = joined_ranges(self._starts[rows], self._counts[rows])
        degrees = self._degree[nodes]
        as_deep = np.bincount(self._depth[nodes][degrees > 0])[::-1].cumsum()[::-1, None]
        steps = -(-as_deep // _WIDTHS) + np.arange(len(as_deep))[:, None]
        most = max(degrees.max(), min(self._most, _FEW_CHILDREN))
        sizes = [len(nodes) + 1, (degrees == 0).sum(), most]
        return np.append(sizes, steps.max(0, initial=min(self._most, 1)))

    def limits(self) -> Sizes:
        limits = super().limits()
        limits[2] = self._most
        return limits

    def work(self, shapes: Sizes) -> NumpyArray:
        return shapes[:, 1] + _costs(shapes).min(1)

    def take(self, rows: Rows, shape: Sizes, length: Callable[[int], int]) -> Forest:
        counts, choice = self._counts[rows], _costs(shape[None]).argmin()
        nodes, roots = joined_ranges(self._starts[rows], counts), offsets(counts)
        parent, place, depth, degree = self._facts[:, nodes]
        parent = np.where(parent < 0, -1, parent + np.repeat(roots, counts))
        children = np.full((len(nodes) + 1, shape[2]), -1, np.int32)
        (below,) = np.nonzero(parent >= 0)
        children[parent[below], place[below]] = below
        # If this batch has only leaves, the steps still need a node to compute. They use a row of
        # padding, which has node 0 as its children and the value of a parent from another batch.
        children[-1] = 0
        order = _order(parent, depth, degree, int(shape[3 + choice]), int(_WIDTHS[choice]))
        parents = _group(order, len(nodes))
        leaves = padded_to(np.flatnonzero(degree == 0).astype(np.int32), shape[1], -1)
        filler = nodes[0] if below.size else np.argmax(self._degree > 0)
        padded = padded_to(nodes, length(shape[0]), filler)
        return Forest(
            jax.tree.map(lambda x: x[padded], self._values),
            Layout.of(counts, len(padded)),
            roots.astype(np.int32),
            _group(leaves, 0),
            Group(parents.nodes.T, parents.real.T),
            children[parents.nodes.T],
            self._parents_have_values,
        )


def _costs(shapes: Sizes) -> NumpyArray:
    """For each of the shapes, the cost of all its steps at each of `_WIDTHS`."""
    return shapes[:, 3:] * (_WIDTHS * np.maximum(shapes[:, 2:3] / 2, 1) + _STEP_COST)


def _order(
    parent: Rows, depth: Rows, degree: Rows, steps: int, width: int
) -> npt.NDArray[np.int32]:
    """Schedules the nodes that have children, each in a later step than its children.

    Returns their indices in the shape (steps, width), with -1 in the unused places.
    """
    (nodes,) = np.nonzero(degree)
    nodes = nodes[np.argsort(-depth[nodes], kind="stable")]
    earliest = [0] * (len(parent) + 1)  # Roots have parent -1, which indexes the extra element.
    places, counts, full = [], [0] * steps, 0
    for node, above in zip(nodes.tolist(), parent[nodes].tolist(), strict=True):
        # No step has more nodes than the step before it, so the first `full` steps are the full
        # ones.
        step = earliest[node] if earliest[node] > full else full
        places.append(step * width + counts[step])
        counts[step] += 1
        full += counts[step] == width
        if earliest[above] <= step:
            earliest[above] = step + 1
    order = np.full(steps * width, -1, np.int32)
    order[places] = nodes
    return order.reshape(steps, width)


def _group(nodes: npt.NDArray[np.int32], otherwise: int) -> Group:
    """Makes a Group in which each -1 of `nodes` is replaced by the first node.

    The first node is safe to compute in any step, because its children are leaves. If there is no
    node at all, `otherwise` is used.
    """
    first = nodes.flat[0] if nodes.size and nodes.flat[0] >= 0 else otherwise
    return Group(np.where(nodes < 0, np.int32(first), nodes), nodes >= 0)


class Trees(Structures):
    """Batches trees of any shape as padded forests, for [`lj.fold`][lj.fold].

    Each batch is a tuple in which every field of trees has become a [`Forest`][lj.data.Forest]. The
    examples come in the order that [`Batches`][lj.data.Batches] would give them. The forests are
    padded to a few shapes, so a model is compiled only a few times however the trees vary.

    Args:
        fields: A tuple of fields, or a single field. At least one is a list of
            [`Tree`][lj.data.Tree], and the others have one row for each tree.
        size: The number of examples in a batch.
        shuffle: Whether each epoch has a new order, which depends only on `seed` and the number of
            the epoch.
        seed: The seed of the shuffles.
        drop_last: Whether to leave out a last batch of fewer than `size` examples. If it is kept
            and would have only one example, that example joins the batch before it.

    Raises:
        TypeError: If no field is a list of Trees.
        ValueError: If a leaf has no value, if only some of the other nodes have one, or if the
            values differ in structure or shape. The error names the example.

    Examples:
        >>> leaf = lj.data.Tree(1)
        >>> trees = [lj.data.Tree(0, leaf, leaf), leaf]
        >>> forest, labels = next(iter(lj.data.Trees((trees, [3, 4]), size=2)))
        >>> forest.values[forest.node_mask].tolist(), labels.tolist()
        ([0, 1, 1, 1], [3, 4])
    """

    _store = _TreeStore
