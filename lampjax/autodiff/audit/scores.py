"""Finds probabilities that go straight into an op that takes logits.

A loss on logits applies a softmax itself. Applying another before it gives no error of shape, and
the model still trains, but badly:

>>> loss = lambda logits, labels: lj.softmax_cross_entropy(jax.nn.softmax(logits), labels)
>>> lj.jit(loss)(np.ones((2, 3)), np.array([0, 1]))
Traceback (most recent call last):
ValueError: softmax_cross_entropy takes logits, but got the probabilities from a softmax. ...

Such ops put a `Scores` mark on their input. A sigmoid is the primitive `logistic`. A softmax has no
primitive, so the check looks for the pattern `e / e.sum()`, where `e` is the result of an `exp`. It
follows the probabilities through reshapes, slices and casts, but not through arithmetic. It also
refuses a softmax over a single output, which is always 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lampjax.autodiff.audit.plain import PlainVisitor
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While
from lampjax.core.tracing.marks import is_mark, mark_p, tags_in
from lampjax.core.tracing.visitor import Analysis
from lampjax.ops.checks import Scores

#: The primitives that only move, select or cast the values of their first operand, so that
#: probabilities stay probabilities.
_MOVES = {
    *("broadcast_in_dim", "reshape", "transpose"),
    *("squeeze", "slice", "dynamic_slice", "gather", "rev", "split", "unstack", "copy"),
    *("convert_element_type", "stop_gradient", "sharding_constraint", mark_p.name),
}


class _Activation(NamedTuple):
    """Says that an array is a sigmoid, a softmax, or one of the steps towards a softmax."""

    #: "exp", "total" (the sum of an exp), "softmax" or "sigmoid".
    stage: str
    #: Identifies the `exp` equation, so that a total can be matched with its numerator.
    exp: object = None
    #: The number of classes that the sum or the softmax runs over.
    classes: int = 0


#: An array's stage is None if the array is not a sigmoid, a softmax or a step towards a softmax.
_Stage = _Activation | None


def check_scores(program: Program) -> None:
    """Raises ValueError if a softmax or a sigmoid goes straight into an op that takes logits."""
    if tags_in(program, Scores):
        _ScoresChecker().run(program, [None] * len(jaxprs.opened(program)[0].invars))


class _ScoresChecker(PlainVisitor[_Stage], Analysis[_Stage]):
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
            _check_input(eqn.params["tag"], operands[0])
        return [_stage_of(eqn, operands)] * len(eqn.outvars)


def _stage_of(eqn: Equation, operands: list[_Stage]) -> _Stage:
    """The stage of an equation's result, given the stages of its operands."""
    match eqn.primitive.name, operands:
        case "logistic", _:
            return _Activation("sigmoid")
        case "exp", _:
            return _Activation("exp", object())
        case "reduce_sum", [_Activation("exp", exp)]:
            shape = jaxprs.shape_of(eqn.invars[0])
            return _Activation("total", exp, math.prod(shape[i] for i in eqn.params["axes"]))
        case "select_n", _:  # lj.softmax uses a `where` to replace a total of 0.
            return next((x for x in operands if x and x.stage == "total"), None)
        case "div", [_Activation("exp", exp), _Activation("total", summed, classes)] if (
            exp is summed
        ):
            return _Activation("softmax", None, classes)
        case name, _ if name in _MOVES:
            return operands[0]
    return None


def _check_input(scores: Scores, source: _Activation | None) -> None:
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
