"""Checks that an optimizer can update some rows of a sparse table without seeing the others.

The check is conservative. Any state that is kept for each row must be of a known kind. The traced
update may use a table's rows only elementwise, or in a sum to which rows with no gradient would add
nothing, such as the global norm.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.visitor import Visitor
from lampjax.core.types import PyTree
from lampjax.params import Registry
from lampjax.train.optim import sparse, states
from lampjax.train.optim.optimizer import Optimizer
from lampjax.train.optim.states import OptState

_KEEP_ZERO = {
    "abs",
    "conj",
    "convert_element_type",
    "copy",
    "neg",
    "real",
    "sign",
    "sqrt",
    "square",
}
_ELEMENTWISE = _KEEP_ZERO | {
    *("add", "sub", "mul", "div", "pow", "integer_pow", "rsqrt", "exp", "log", "tanh"),
    *("max", "min", "clamp", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}


class _Rows(enum.Enum):
    """How a value in the traced update relates to the rows of a sparse table."""

    NOTHING = enum.auto()
    #: The value has one row for each table row, and is zero wherever the gradient is zero.
    GRADIENT = enum.auto()
    #: The value has one row for each table row, and may be nonzero where the gradient is zero.
    OTHER = enum.auto()


def check_rowwise(optimizer: Optimizer, weights: Registry) -> None:
    """Raises unless `optimizer` is known to treat the sparse tables of `weights` row by row."""
    shapes = {name: weights.entry(name).shape for name in sparse.tables(weights)}
    if not shapes:
        return
    state = jax.eval_shape(optimizer.init, weights)
    try:
        for _, owner, held in states.per_weight(state):
            for name in held.keys() & shapes.keys():
                if not (states.is_elementwise(owner) and held[name].shape == shapes[name]):
                    raise _NotRowwise(f"it keeps a {states.kind(owner)}")
        few, more = (_trace(optimizer, weights, state, dict.fromkeys(shapes, n)) for n in (3, 5))
        if _literals(few) != _literals(more):
            raise _NotRowwise("it takes a mean over the rows")
    except _NotRowwise as reason:
        raise ValueError(
            f"the optimizer is not known to update the sparse table {', '.join(shapes)} row by "
            f"row: {reason}. Use one that does (sgd, adam, adamw, adagrad, rmsprop, lion, with "
            "clipping and schedules), Trainer(accumulate=) in place of MultiSteps, or a dense "
            "table: nn.Embedding(..., sparse=False)."
        ) from None


class _NotRowwise(Exception):
    pass


def _trace(
    optimizer: Optimizer, weights: Registry, state: OptState, rows: dict[str, int]
) -> Program:
    """Traces the update with each table cut to `rows` rows, and raises if it mixes the rows."""

    def cut(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows[name], *x.shape[1:]), x.dtype)

    def labelled(tree: PyTree, label: _Rows) -> list[_Rows]:
        marked = sparse.map_entries(lambda name, x: label, rows, tree)
        return [x if x is label else _Rows.NOTHING for x in jax.tree.leaves(marked)]

    view, state = sparse.map_entries(cut, rows, (weights, state))
    traced = optimizer.traced(view, state)
    if traced.evaluates_loss:
        raise _NotRowwise("it evaluates the loss again")
    labels = labelled(view, _Rows.GRADIENT) + labelled((state, view), _Rows.OTHER)
    _RowLabeller().run(traced.program, [*labels, _Rows.NOTHING])  # The last input is the loss.
    return traced.program


def _literals(program: Program) -> list[str]:
    atoms = (atom for eqn in jaxprs.equations(program) for atom in eqn.invars)
    return [str(atom.val) for atom in atoms if isinstance(atom, core.Literal)]


class _RowLabeller(Visitor[Any]):
    """Gives each value a `_Rows` label. A constant keeps its value instead."""

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        zero = [x is _Rows.GRADIENT or not (isinstance(x, _Rows) or np.any(x)) for x in operands]
        if not any(x is _Rows.GRADIENT or x is _Rows.OTHER for x in operands):
            same = name in ("convert_element_type", "broadcast_in_dim")
            same |= name in _KEEP_ZERO and all(zero)
            return operands if same else [_Rows.NOTHING] * len(eqn.outvars)
        if name == "reduce_sum" and all(zero) and 0 in eqn.params["axes"]:
            return [_Rows.NOTHING]
        if name not in _ELEMENTWISE:
            raise _NotRowwise(f"it applies {name} across the rows")
        stays_zero = {
            "mul": any(zero),
            "div": zero[0],
            "select_n": all(zero[1:]),
            "integer_pow": zero[0] and eqn.params.get("y", 0) > 0,
            "max": any(zero) and _is_bound(operands, -1),
            "min": any(zero) and _is_bound(operands, 1),
        }.get(name, all(zero) and name in _KEEP_ZERO | {"add", "sub"})
        return [_Rows.GRADIENT if stays_zero else _Rows.OTHER]


def _is_bound(operands: list[Any], sign: int) -> bool:
    """Whether an operand is a constant that is 0 or has the given `sign`.

    Clipping to such a bound leaves a zero gradient at zero.
    """
    return any(
        not isinstance(x, _Rows) and bool(np.all(sign * np.asarray(x) >= 0)) for x in operands
    )
