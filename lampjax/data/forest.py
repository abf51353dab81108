"""A batch of trees, with the order in which `lj.fold` computes their nodes."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from lampjax.core.errors import ShapeError
from lampjax.core.padded import with_padding_marked
from lampjax.core.types import PyTree
from lampjax.data.nodes import Layout, Nodes
from lampjax.display import markup

_ARRAYS = ("_values", "_nodes", "_roots", "_leaves", "_parents", "_children")


class Group(NamedTuple):
    """Nodes that are computed together. A row of padding repeats a real node."""

    #: The index of the node in each row, and whether the row is real. Both are (..., rows).
    nodes: Any
    real: Any


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forest(Nodes):
    """A padded batch of trees, for [`lj.fold`][lj.fold] and [`nn.TreeLSTM`][lj.nn.TreeLSTM].

    Do not build one yourself: [`Trees`][lj.data.Trees] yields it. It is an immutable pytree. The
    nodes of each tree follow one another, in the order of [`Tree.walk`][lj.data.Tree.walk], and
    rows of padding come after the trees.

    Attributes:
        parents_have_values: False if the nodes with children were given the value None.
    """

    _values: PyTree
    #: Which tree each node belongs to.
    _nodes: Layout
    #: The index of each tree's root, and the indices of the leaves.
    _roots: Any
    _leaves: Group
    #: The indices of the nodes that have children, in the shape (width, steps), and the indices of
    #: their children, padded with -1, in the shape (width, steps, maximum number of children).
    _parents: Group
    _children: Any
    parents_have_values: bool

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], bool]:
        """Splits the object into its arrays, as a pytree must. Only JAX calls this.

        Returns:
            The arrays with their keys, and the static data.
        """
        keyed = [(jax.tree_util.GetAttrKey(n.lstrip("_")), vars(self)[n]) for n in _ARRAYS]
        return keyed, self.parents_have_values

    @classmethod
    def tree_unflatten(cls, parents_have_values: bool, arrays: Iterable[Any]) -> Self:
        """Rebuilds a forest from its arrays, as a pytree must. Only JAX calls this.

        Args:
            parents_have_values: The static data from `tree_flatten_with_keys`.
            arrays: The arrays, in the order of that method.

        Returns:
            The forest.
        """
        forest = object.__new__(cls)
        vars(forest).update(
            zip(_ARRAYS, arrays, strict=True), parents_have_values=parents_have_values
        )
        return forest

    @property
    def values(self) -> PyTree:
        """The values of all the nodes, stacked so that each array has the shape `(nodes, ...)`.

        Rows of padding repeat real values. A node whose value was None has the value of a leaf.
        """
        return with_padding_marked(self._values)

    def _layout(self) -> Layout:
        return self._nodes

    def row_masks(self) -> list[Any]:
        """Tells a pass which rows are padding. Only lampjax calls this.

        Returns:
            A list that holds `node_mask`.
        """
        return [self.node_mask]

    @property
    def most_children(self) -> int:
        """The number of children for which each node of this batch has room."""
        return self._children.shape[-1]

    def with_values(self, values: PyTree) -> Self:
        """Replaces the values of the nodes, for instance with the states of an earlier fold.

        Args:
            values: An array, or a pytree of arrays, of shape `(nodes, ...)`. That includes the rows
                of padding.

        Returns:
            A forest of the same trees, in which every node has a value.

        Raises:
            ShapeError: If an array does not have `len(node_mask)` rows.
        """
        for x in jax.tree.leaves(values):
            if jnp.shape(x)[:1] != self.node_mask.shape:
                raise ShapeError(
                    f"this forest has {len(self.node_mask)} rows of nodes, but got values of shape "
                    f"{jnp.shape(x)}."
                )
        return dataclasses.replace(self, _values=values, parents_have_values=True)

    def schedule(self) -> tuple[Group, Group, Any, Any]:
        """Gives the order in which `lj.fold` computes the nodes. Only lampjax calls this.

        Returns:
            `(leaves, parents, children, roots)`, all as indices of nodes. The leaves are computed
            first. The parents are the other nodes, in the shape `(steps, width)`. Their children
            have the shape `(steps, width, most_children)`, with -1 for none.
        """
        whole = self._nodes.nodes
        return (
            Group(whole(self._leaves.nodes), self._leaves.real),
            Group(whole(self._parents.nodes).T, self._parents.real.T),
            whole(self._children).swapaxes(0, 1),
            whole(self._roots),
        )

    def __repr__(self) -> str:
        rows, (width, steps) = self._nodes.owners.shape[0], self._parents.nodes.shape[-2:]
        trees = markup.counted(self.examples, "tree")
        return f"Forest({trees} in {rows} rows, {markup.counted(steps, 'step')} of {width})"
