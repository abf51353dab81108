"""An LSTM that runs from the leaves of a tree to its root."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.folding import as_forest, fold
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike, wrap
from lampjax.data import Forest, Tree
from lampjax.nn.inputs import as_variable, in_dtype_of, positive, with_features
from lampjax.ops import concatenate, pad, tanh
from lampjax.ops.linear import linear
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

        def leaf(params: Params, value: Any) -> State:
            return self.leaf(params, x(params, value) if callable(x) else value)

        def node(params: Params, value: Any, children: State, mask: Array) -> State:
            return self.node(params, value if takes_input else None, children, mask)

        return fold(leaf, node, params, forest)

    def leaf(self, params: Params, x: TensorLike) -> State:
        """The state of leaves with the input x (nodes, in_features)."""
        weight, bias = (self._without_forget(params[p]) for p in (self.weight_ih, self.bias))
        x = in_dtype_of(weight, with_features(self, x, self.in_features))
        return _cell(_gates(linear(x, weight, bias), 3))

    def node(
        self, params: Params, x: TensorLike | None, children: Sequence[Any], mask: TensorLike
    ) -> State:
        """The state of nodes, from their children's (h, c), which are 0 where `mask` is false."""
        weight, own = params[self.weight_hh], params[self.bias][None]
        if x is not None:
            x = in_dtype_of(weight, with_features(self, x, self.in_features))
            own = linear(x, params[self.weight_ih], params[self.bias])
        h, c = (in_dtype_of(weight, with_features(self, part, self.hidden)) for part in children)
        forget = slice(self.hidden, 2 * self.hidden)
        if self.form == "child-sum":
            gates = linear(h.sum(1), self._without_forget(weight)) + self._without_forget(own)
            kept = (linear(h, weight[:, forget]) + own[:, None, forget]).sigmoid() * c
            return _cell(_gates(gates, 3), kept.sum(1))
        if h.shape[1] > 2:
            raise ShapeError(
                f"{describe(self)} is binary, but a node has {h.shape[1]} children. Use the form "
                '"child-sum".'
            )
        h, c = (pad(part, ((0, 0), (0, 2 - part.shape[1]), (0, 0))).flatten(1) for part in (h, c))
        gates = linear(h, weight) + concatenate([own, own[:, forget]], -1)
        (write, left, candidate, read, right), memories = _gates(gates, 5), _gates(c, 2)
        kept = left.sigmoid() * memories[0] + right.sigmoid() * memories[1]
        return _cell((write, candidate, read), kept)

    def _without_forget(self, gates: Variable) -> Variable:
        return concatenate([gates[..., : self.hidden], gates[..., 2 * self.hidden :]], -1)


def _gates(x: Variable, count: int) -> list[Variable]:
    """Unlike that of slices, the gradient of this split is one concatenation."""
    return [*map(wrap, jnp.split(x.value, count, -1))]


def _cell(gates: Sequence[Variable], kept: TensorLike = 0) -> State:
    write, candidate, read = gates
    memory = write.sigmoid() * tanh(candidate) + kept
    return read.sigmoid() * tanh(memory), memory
