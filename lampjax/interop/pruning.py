"""Running only the part of a traced program that some of its results depend on."""

from collections.abc import Iterable, Sequence
from typing import Any

from lampjax.core import jaxprs


def run_for(outputs: Iterable[int], program: Any, args: Sequence[Any]) -> list[Any]:
    """The results of `program` at those positions."""
    outputs = list(outputs)
    needed, kept = {id(program.jaxpr.outvars[i]) for i in outputs}, set()
    for eqn in reversed(program.eqns):
        if needed.intersection(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.add(id(eqn))

    def rule(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        return jaxprs.bind(eqn, operands) if id(eqn) in kept else [None] * len(eqn.outvars)

    results = jaxprs.run(program, args, rule)
    return [results[i] for i in outputs]
