"""An LSTM that runs from the leaves of a tree to its root."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.folding import Leaf, as_forest, fold, on_leaves
from lampjax.core.bottom_up import rows_of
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
    """The Tree-LSTM of Tai, Socher and Manning, which runs from the leaves of trees to their roots.

    The columns of each entry are the input gate, the forget gate, the candidate and the output
    gate, as in [`LSTM`][lj.nn.LSTM]. The methods `leaf` and `node` also serve in an
    [`lj.fold`][lj.fold] of your own.

    Args:
        in_features: The length of a node's input.
        hidden: The length of each part of a node's state `(h, c)`.
        form: `"child-sum"` takes any number of children, in no order. `"binary"` takes up to two,
            with weights for each side.

    Attributes:
        weight_ih: The weight for a node's input, of shape `(in_features, 4 * hidden)`.
        weight_hh: The weight for the children's states, of shape `(hidden, 4 * hidden)`. In the
            binary form its shape is `(2 * hidden, 5 * hidden)`: the left child's rows come first,
            and the fifth block of columns is the gate that forgets the right child.
        bias: A Parameter of shape `(4 * hidden,)`.

    Examples:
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
        start, sides = init.uniform(-(hidden**-0.5), hidden**-0.5), 1 + (form == "binary")
        self.weight_ih = Parameter((in_features, 4 * hidden), init=start)
        self.weight_hh = Parameter((sides * hidden, (3 + sides) * hidden), init=start)
        self.bias = Parameter((4 * hidden,), init=start)

    def __call__(
        self, params: Params, forest: Forest | Tree | Sequence[Tree], x: Inputs | None = None
    ) -> tuple[State, State]:
        """Computes the state of every node of the trees.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            forest: A batch from `lj.data.Trees`, one Tree, or a list of Trees.
            x: The inputs of the nodes, of shape `(nodes, in_features)`. It may also be a layer,
                such as an Embedding, that makes the inputs from `forest.values`. By default those
                values are the inputs. A node whose value is None takes no input.

        Returns:
            `(roots, states)`, each a pair `(h, c)`. The arrays of `roots` have the shape
            `(trees, hidden)`, and those of `states` the shape `(nodes, hidden)`.

        Raises:
            ShapeError: If the inputs have the wrong shape, or if the form is binary and a node has
                more than two children.
        """
        forest = as_forest(forest)
        takes_input = forest.parents_have_values
        # Compute the inputs once for all nodes, and not in each step of the fold.
        if callable(x) and takes_input:
            x = x(params, forest.values)
        if x is not None and not callable(x):
            forest = forest.with_values(as_variable(x))
        inputs = x if callable(x) else lambda _, value: value
        is_own_cell = (type(self).leaf, type(self).node) == (TreeLSTM.leaf, TreeLSTM.node)
        if self.form == "binary" and is_own_cell:
            return self._binary_by_kernel(params, forest, inputs, takes_input)

        def leaf(params: Params, value: Any) -> State:
            return self.leaf(params, inputs(params, value))

        def node(params: Params, value: Any, children: State, mask: Array) -> State:
            return self.node(params, value if takes_input else None, children, mask)

        return fold(leaf, node, params, forest)

    def _binary_by_kernel(
        self, params: Params, forest: Forest, inputs: Leaf, takes_input: bool
    ) -> tuple[State, State]:
        """Computes the binary form with its own kernel, which is faster than `fold`."""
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
        """Computes the states of leaves.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The inputs of the leaves, of shape `(nodes, in_features)`.

        Returns:
            The pair `(h, c)`, each of shape `(nodes, hidden)`.
        """
        return _pair(tree_cell(self._leaf_gates(params, x), 0))

    def node(
        self, params: Params, x: TensorLike | None, children: Sequence[Any], mask: TensorLike
    ) -> State:
        """Computes the states of nodes from the states of their children.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The inputs of the nodes, of shape `(nodes, in_features)`, or None if they have none.
            children: The children's pair `(h, c)`, each of shape `(nodes, most_children, hidden)`,
                with zeros where a node has no such child.
            mask: Booleans of shape `(nodes, most_children)`, true for a child. `lj.fold` passes it,
                but the zeros in `children` make it unnecessary here.

        Returns:
            The pair `(h, c)`, each of shape `(nodes, hidden)`.

        Raises:
            ShapeError: If the form is binary and there are more than two children.
        """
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
        """The terms of the gates that come from a node's own input and the bias.

        If `x` is None, the result has a single row, which broadcasts over the nodes.
        """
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
    """Splits stacked states into (h, c).

    The gradient of `unstack` is one concatenation, which is cheaper than that of two subscripts.
    """
    h, c = jnp.unstack(states.value)
    return wrap(h), wrap(c)
