"""An LSTM that runs from the leaves of a tree to its root."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.folding import Leaf, as_forest, fold, on_leaves
from lampjax.core.climbing import rows_of
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike, wrap
from lampjax.data import Forest, Tree
from lampjax.nn.inputs import as_variable, in_dtype_of, positive, with_features
from lampjax.ops import concatenate, pad
from lampjax.ops.linear import linear
from lampjax.ops.recurrence import binary_tree_cell, binary_tree_states, tree_cell
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable

State: TypeAlias = tuple[Variable, Variable]
Inputs: TypeAlias = TensorLike | Callable[[Any, Any], TensorLike]


class TreeLSTM(Module):
    """The Tree-LSTM of Tai, Socher and Manning. It gives `(roots, states)`, each a pair `(h, c)`.

    The "child-sum" form takes any number of children, in no order. The "binary" form takes up to
    two, with weights for each side. The input x is (nodes, in_features), or a layer that makes
    that of the forest's values, or by default those. A node whose value is None takes no input.
    `leaf` and `node` also serve in `lj.fold`.

    >>> layer, leaf = nn.TreeLSTM(3, 8, "binary"), lj.data.Tree(np.ones(3))
    >>> (h, c), _ = layer(layer.init(jax.random.key(0)), [lj.data.Tree(None, leaf, leaf), leaf])
    >>> h.shape
    (2, 8)
    """

    def __init__(
        self, in_features: int, hidden: int, form: Literal["child-sum", "binary"] = "child-sum"
    ) -> None:
        self.in_features = positive(self, "in_features", in_features)
        self.hidden, self.form = positive(self, "hidden", hidden), form
        if form not in ("child-sum", "binary"):
            raise ValueError(f'{describe(self)}: form is "child-sum" or "binary", not {form!r}.')
        # The gates are those of LSTM: input, forget, candidate, output. The binary form's children
        # have a further one at the end, with which the right child is forgotten.
        start, sides = init.uniform(-(hidden**-0.5), hidden**-0.5), 1 + (form == "binary")
        self.weight_ih = Parameter((in_features, 4 * hidden), init=start)
        self.weight_hh = Parameter((sides * hidden, (3 + sides) * hidden), init=start)
        self.bias = Parameter((4 * hidden,), init=start)

    def __call__(
        self, params: Params, forest: Forest | Tree | Sequence[Tree], x: Inputs | None = None
    ) -> tuple[State, State]:
        forest = as_forest(forest)
        takes_input = forest.parents_have_values
        if callable(x) and takes_input:  # Once for all the nodes, and not in each step.
            x = x(params, forest.values)
        if x is not None and not callable(x):
            forest = forest.with_values(as_variable(x))
        inputs = x if callable(x) else lambda _, value: value
        is_own_cell = (type(self).leaf, type(self).node) == (TreeLSTM.leaf, TreeLSTM.node)
        if self.form == "binary" and is_own_cell:
            return self._in_one_op(params, forest, inputs, takes_input)

        def leaf(params: Params, value: Any) -> State:
            return self.leaf(params, inputs(params, value))

        def node(params: Params, value: Any, children: State, mask: Array) -> State:
            return self.node(params, value if takes_input else None, children, mask)

        return fold(leaf, node, params, forest)

    def _in_one_op(
        self, params: Params, forest: Forest, inputs: Leaf, takes_input: bool
    ) -> tuple[State, State]:
        """What folding the binary form gives, by a kernel that knows the cell."""
        self._check_binary(forest.most_children)
        leaves, parents, children, roots = forest.schedule()
        values = jax.tree.map(jnp.asarray, forest.values)
        gates = on_leaves(lambda p, x: self._leaf_gates(p, inputs(p, x)), params, leaves, values)
        x = rows_of(as_variable(values), parents.nodes.ravel()) if takes_input else None
        first, later = (jnp.where(group.real, group.nodes, -1) for group in (leaves, parents))
        weight, rows = params[self.weight_hh], len(forest.node_mask)
        own = self._own_gates(params, x)
        table = binary_tree_states(gates, own, weight, roots, first, later, children, rows)
        tops = table[:, roots]
        return (tops[0], tops[1]), (table[0], table[1])

    def leaf(self, params: Params, x: TensorLike) -> State:
        """The state of leaves with the input x (nodes, in_features)."""
        return _pair(tree_cell(self._leaf_gates(params, x), 0))

    def node(
        self, params: Params, x: TensorLike | None, children: Sequence[Any], mask: TensorLike
    ) -> State:
        """The state of nodes, from their children's (h, c), which are 0 where `mask` is false."""
        weight, own = params[self.weight_hh], self._own_gates(params, x)
        h, c = (in_dtype_of(weight, with_features(self, part, self.hidden)) for part in children)
        if self.form == "child-sum":
            forget = slice(self.hidden, 2 * self.hidden)
            gates = linear(h.sum(1), self._without_forget(weight)) + self._without_forget(own)
            kept = (linear(h, weight[:, forget]) + own[:, None, forget]).sigmoid() * c
            return _pair(tree_cell(gates, kept.sum(1)))
        self._check_binary(h.shape[1])
        h, c = (pad(part, ((0, 0), (0, 2 - part.shape[1]), (0, 0))).flatten(1) for part in (h, c))
        return _pair(binary_tree_cell(linear(h, weight) + own, c))

    def _leaf_gates(self, params: Params, x: TensorLike) -> Variable:
        weight, bias = (self._without_forget(params[p]) for p in (self.weight_ih, self.bias))
        return linear(in_dtype_of(weight, with_features(self, x, self.in_features)), weight, bias)

    def _own_gates(self, params: Params, x: TensorLike | None) -> Variable:
        """The share of the gates that is not the children's. Without x, one row serves all."""
        own, weight = params[self.bias][None], params[self.weight_ih]
        if x is not None:
            x = in_dtype_of(weight, with_features(self, x, self.in_features))
            own = linear(x, weight, params[self.bias])
        if self.form == "binary":
            return concatenate([own, own[:, self.hidden : 2 * self.hidden]], -1)
        return own

    def _check_binary(self, children: int) -> None:
        if children > 2:
            raise ShapeError(
                f"{describe(self)} is binary, but a node has {children} children. Use the form "
                '"child-sum".'
            )

    def _without_forget(self, gates: Variable) -> Variable:
        return concatenate([gates[..., : self.hidden], gates[..., 2 * self.hidden :]], -1)


def _pair(states: Variable) -> State:
    """Unlike that of two subscripts, the gradient of this is one concatenation."""
    h, c = jnp.unstack(states.value)
    return wrap(h), wrap(c)
