"""Mistakes in a program's form: a column against a vector, and probabilities as logits."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, makes_all_pairs
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While
from lampjax.core.tracing.lines import users_call
from lampjax.core.tracing.marks import is_mark, mark_p
from lampjax.core.tracing.visitor import Visitor
from lampjax.ops.checks import Scores

_DIFFERENCES = {"sub", "eq", "ne"}
_BINARY = {*_DIFFERENCES, "add", "mul", "div", "pow", "max", "min", "lt", "le", "gt", "ge"}
_RESHAPES = {"broadcast_in_dim", "reshape", "transpose"}
#: Their result holds numbers of their first operand.
_MOVES = {
    *_RESHAPES,
    *("squeeze", "slice", "dynamic_slice", "gather", "rev", "split", "unstack", "copy"),
    *("convert_element_type", "stop_gradient", "sharding_constraint", mark_p.name),
}


class _Squashed(NamedTuple):
    """How far a value is on the way to a probability."""

    stage: str  # "exp", "total", "softmax" or "sigmoid"
    exp: object = None
    classes: int = 0


class _Facts(NamedTuple):
    #: A bit for each input that it depends on.
    inputs: int = 0
    #: Whether its last axis, of length 1, was put there, as by `a[:, None]` or `keepdims`.
    is_made_column: bool = False
    #: If it is a broadcast, its source position and the shape before.
    broadcast: tuple[object, Shape] | None = None
    squashed: _Squashed | None = None


def check_structure(program: Program, data: Collection[int]) -> None:
    checker = _Checker(data)
    checker.run(program, [checker.new_input(True) for _ in jaxprs.opened(program)[0].invars])


def _shape(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def _inputs(operands: Sequence[_Facts]) -> int:
    return functools.reduce(operator.or_, (x.inputs for x in operands), 0)


class _Checker(Visitor[_Facts]):
    def __init__(self, data: Collection[int]) -> None:
        self._data_ids, self._count, self._data = data, 0, 0

    def new_input(self, is_data: bool) -> _Facts:
        bit, self._count = 1 << self._count, self._count + 1
        self._data |= bit * is_data
        return _Facts(bit)

    def constant(self, value: Any) -> _Facts:
        is_input = isinstance(value, jax.core.Tracer)
        return self.new_input(id(value) in self._data_ids) if is_input else _Facts()

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[_Facts]:
        inputs = _inputs(loop.operands)
        return [x._replace(inputs=inputs) for x in self.run(loop.body, loop.operands)]

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[_Facts]:
        self.run(loop.body, [*loop.body_consts, *loop.carry])
        return [x._replace(inputs=_inputs(loop.operands), squashed=None) for x in loop.carry]

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Facts, args: list[_Facts]
    ) -> Sequence[_Facts]:
        each = zip(*(self.run(branch, args) for branch in branches), strict=True)
        return [_Facts(_inputs(xs), all(x.is_made_column for x in xs)) for xs in each]

    def primitive(self, eqn: Equation, operands: list[_Facts]) -> Sequence[_Facts]:
        name = eqn.primitive.name
        if name in _BINARY:
            self._check_pairs(eqn, operands)
        if is_mark(eqn, Scores):
            _check_scores(eqn.params["tag"], operands[0].squashed)
        broadcast = None
        if name == "broadcast_in_dim":
            broadcast = eqn.source_info.traceback, _shape(eqn.invars[0])
        facts = _inputs(operands), _makes_column(eqn, operands), broadcast, _squashed(eqn, operands)
        return [_Facts(*facts)] * len(eqn.outvars)

    def _check_pairs(self, eqn: Equation, operands: list[_Facts]) -> None:
        for i, (column, vector) in enumerate((operands, operands[::-1])):
            # JAX's own broadcast has the source position of the operation that it is for.
            if vector.broadcast is None or vector.broadcast[0] is not eqn.source_info.traceback:
                continue
            shapes = _shape(eqn.invars[i]), vector.broadcast[1]
            if column.is_made_column or column.inputs == vector.inputs:
                continue
            # A vector of weights or constants has features, which may be as many as the examples.
            is_target = not vector.inputs and column.inputs & ~self._data
            is_wrong = vector.inputs & self._data or (
                is_target and eqn.primitive.name in _DIFFERENCES
            )
            if is_wrong and makes_all_pairs(*shapes) and (call := users_call(eqn)):
                raise ShapeError(
                    f"{call[0]}: shapes {shapes[0]} and {shapes[1]} would broadcast to all pairs "
                    f"in `{call[0].text}`. To pair them one to one, squeeze the last axis of the "
                    "first: a.squeeze(-1). For all pairs, give the second the same rank: b[None]."
                )


def _makes_column(eqn: Equation, operands: list[_Facts]) -> bool:
    name, shapes = eqn.primitive.name, [*map(_shape, eqn.invars)]
    if name in _RESHAPES and shapes[0][-1:] != (1,):
        return True
    pairs = zip(operands[: 1 if name in _MOVES else None], shapes, strict=False)
    columns = [x for x, shape in pairs if shape[-1:] == (1,) and shape[-2:-1] not in ((), (1,))]
    return bool(columns) and all(x.is_made_column for x in columns)


def _squashed(eqn: Equation, operands: list[_Facts]) -> _Squashed | None:
    found = [x.squashed for x in operands]
    match eqn.primitive.name, found:
        case "logistic", _:
            return _Squashed("sigmoid")
        case "exp", _:
            return _Squashed("exp", object())
        case "reduce_sum", [_Squashed("exp", exp)]:
            shape = _shape(eqn.invars[0])
            return _Squashed("total", exp, math.prod(shape[i] for i in eqn.params["axes"]))
        case "select_n", _:  # lj.softmax replaces a total of 0.
            return next((x for x in found if x and x.stage == "total"), None)
        case "div", [_Squashed("exp", exp), _Squashed("total", summed, classes)] if exp is summed:
            return _Squashed("softmax", None, classes)
        case name, _ if name in _MOVES:
            return found[0]
    return None


def _check_scores(scores: Scores, source: _Squashed | None) -> None:
    if source is not None and source.stage == "softmax" and source.classes == 1:
        raise ValueError(
            f"{scores.op} got a softmax over one output, which is always 1. For one output, pass "
            "the logit itself to binary_cross_entropy_with_logits_loss."
        )
    if source is not None and source.stage in ("softmax", "sigmoid") and scores.are_logits:
        raise ValueError(
            f"{scores.op} takes logits, but got the probabilities from a {source.stage}. Leave "
            f"the {source.stage} out, and apply it only where you need probabilities."
        )
