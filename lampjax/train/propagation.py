"""Whether a non-finite gradient is sure to leave a non-finite weight behind.

Such a weight stays non-finite, so one look at the weights, even many steps on, stands for a check
of every gradient. That holds for SGD and the Adam family, but not after clipping or taking signs.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from lampjax.core import jaxprs
from lampjax.core.convert import is_float
from lampjax.params import Registry
from lampjax.train.optimizers import traced_update

_FROM_ANY_OPERAND = {"add", "sub", "mul", "neg", "copy"}


def shows_bad_gradients(optimizer: Any, weights: Registry, opt_state: Any) -> bool:
    program = traced_update(optimizer, weights, opt_state)
    if program is None:
        return False
    others = [None] * len(jax.tree.leaves((opt_state, weights)))
    updates = jaxprs.run(program, [*({name} for name in weights), *others], _follow)
    return all(name in _sources(x) for name, x in zip(weights, updates, strict=False))


def _sources(x: Any) -> set[str]:
    """The gradients whose non-finite elements make the same elements of `x` non-finite."""
    return x if isinstance(x, set) else set()


def _follow(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if (program := jaxprs.called(eqn)) is not None:
        return jaxprs.run(program, operands, _follow)
    name, sources = eqn.primitive.name, [_sources(x) for x in operands]
    if name in _FROM_ANY_OPERAND or (name == "integer_pow" and eqn.params["y"] > 0):
        return [set.union(*sources)]
    if name == "select_n":
        return [set.intersection(*sources[1:])]
    to_float = name == "convert_element_type" and is_float(eqn.params["new_dtype"])
    return [sources[0]] if name == "div" or to_float else [set() for _ in eqn.outvars]
