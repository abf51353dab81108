"""Finds probabilities that go straight into an op that takes logits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lampjax.autodiff.audit.plain import PlainVisitor
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While
from lampjax.core.tracing.marks import is_mark, mark_p, tags_in
from lampjax.core.tracing.visitor import Analysis
from lampjax.ops.checks import Scores

#: Their result holds numbers of their first operand.
_MOVES = {
    *("broadcast_in_dim", "reshape", "transpose"),
    *("squeeze", "slice", "dynamic_slice", "gather", "rev", "split", "unstack", "copy"),
    *("convert_element_type", "stop_gradient", "sharding_constraint", mark_p.name),
}


class _Squashed(NamedTuple):
    """How far a value is on the way to a probability."""

    stage: str  # "exp", "total", "softmax" or "sigmoid"
    exp: object = None
    classes: int = 0


_Stage = _Squashed | None


def check_scores(program: Program) -> None:
    if tags_in(program, Scores):
        _Checker().run(program, [None] * len(jaxprs.opened(program)[0].invars))


class _Checker(PlainVisitor[_Stage], Analysis[_Stage]):
    def constant(self, value: Any) -> _Stage:
        return None

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[_Stage]:
        return self.run(loop.body, loop.operands)

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[_Stage]:
        self.run(loop.body, [*loop.body_consts, *loop.carry])
        return [None] * len(eqn.outvars)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Stage, args: list[_Stage]
    ) -> Sequence[_Stage]:
        for branch in branches:
            self.run(branch, args)
        return [None] * len(eqn.outvars)

    def primitive(self, eqn: Equation, operands: list[_Stage]) -> Sequence[_Stage]:
        if is_mark(eqn, Scores):
            _check_scores(eqn.params["tag"], operands[0])
        return [_squashed(eqn, operands)] * len(eqn.outvars)


def _squashed(eqn: Equation, found: list[_Stage]) -> _Stage:
    match eqn.primitive.name, found:
        case "logistic", _:
            return _Squashed("sigmoid")
        case "exp", _:
            return _Squashed("exp", object())
        case "reduce_sum", [_Squashed("exp", exp)]:
            shape = jaxprs.shape_of(eqn.invars[0])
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
