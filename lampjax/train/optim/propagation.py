"""Whether a non-finite gradient is sure to leave a non-finite weight behind.

Such a weight stays non-finite, so one look at the weights, even many steps on, stands for a check
of every gradient. That holds for SGD and the Adam family, but not after clipping or taking signs.
"""

from collections.abc import Sequence

from lampjax.core.convert import is_float
from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.visitor import Visitor
from lampjax.params import Registry
from lampjax.train.optim.optimizer import TracedUpdate

_FROM_ANY_OPERAND = {"add", "sub", "mul", "neg", "copy"}
#: The gradients whose non-finite elements make the same elements of a value non-finite.
_Sources = frozenset[str]
_NONE: _Sources = frozenset()


def shows_bad_gradients(update: TracedUpdate, weights: Registry) -> bool:
    if update.evaluates_loss:
        return False
    grads = [frozenset([name]) for name in weights]
    others = [_NONE] * (len(update.program.in_avals) - len(grads))
    updates = _Propagation().run(update.program, grads + others)
    return all(name in sources for name, sources in zip(weights, updates, strict=False))


class _Propagation(Visitor[_Sources]):
    def constant(self, value: object) -> _Sources:
        return _NONE

    def primitive(self, eqn: Equation, operands: list[_Sources]) -> Sequence[_Sources]:
        name = eqn.primitive.name
        if name in _FROM_ANY_OPERAND or (name == "integer_pow" and eqn.params["y"] > 0):
            return [_NONE.union(*operands)]
        if name == "select_n":
            return [frozenset.intersection(*operands[1:])]
        to_float = name == "convert_element_type" and is_float(eqn.params["new_dtype"])
        return [operands[0]] if name == "div" or to_float else [_NONE] * len(eqn.outvars)
