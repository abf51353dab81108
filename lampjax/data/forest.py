"""A batch of trees, with the order in which `lj.fold` computes their nodes."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from lampjax.core.errors import ShapeError
from lampjax.core.padded import with_padding_marked
from lampjax.data.nodes import Layout, Nodes
from lampjax.display import markup

_ARRAYS = ("_values", "_nodes", "_roots", "_leaves", "_parents", "_children")


class Group(NamedTuple):
    """Nodes that are computed together. A row of padding repeats a real one."""

    #: (..., rows): the number of the node, and whether the row is real.
    nodes: Any
    real: Any


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forest(Nodes):
    """What `lj.data.Trees` yields. Each tree's nodes are in the order of `Tree.walk`."""

    _values: Any
    _nodes: Layout
    _roots: Any
    _leaves: Group
    #: (width, steps), and the children's numbers (width, steps, most children), or -1.
    _parents: Group
    _children: Any
    #: False if the nodes with children have the value None.
    parents_have_values: bool

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], bool]:
        keyed = [(jax.tree_util.GetAttrKey(n.lstrip("_")), vars(self)[n]) for n in _ARRAYS]
        return keyed, self.parents_have_values

    @classmethod
    def tree_unflatten(cls, parents_have_values: bool, arrays: Iterable[Any]) -> Self:
        forest = object.__new__(cls)
        vars(forest).update(
            zip(_ARRAYS, arrays, strict=True), parents_have_values=parents_have_values
        )
        return forest

    @property
    def values(self) -> Any:
        """Each node's value, with a first axis of nodes.

        Padding repeats real values, and a node whose value is None has that of a leaf.
        """
        return with_padding_marked(self._values)

    def _layout(self) -> Layout:
        return self._nodes

    def row_masks(self) -> list[Any]:
        return [self.node_mask]

    @property
    def most_children(self) -> int:
        return self._children.shape[-1]

    def with_values(self, values: Any) -> Self:
        """The same trees with other values, such as the states of an earlier fold."""
        for x in jax.tree.leaves(values):
            if jnp.shape(x)[:1] != self.node_mask.shape:
                raise ShapeError(
                    f"this forest has {len(self.node_mask)} rows of nodes, but got values of shape "
                    f"{jnp.shape(x)}."
                )
        return dataclasses.replace(self, _values=values, parents_have_values=True)

    def schedule(self) -> tuple[Group, Group, Any, Any]:
        """The leaves; the other nodes (steps, width), and their children; the roots."""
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
