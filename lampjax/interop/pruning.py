"""Running only the part of a traced program that some of its results depend on."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.visitor import Replay


def run_for(outputs: Iterable[int], program: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    """Computes the results of `program` with the indices `outputs`, and skips all other work."""
    outputs = list(outputs)
    needed, kept = {id(program.jaxpr.outvars[i]) for i in outputs}, set()
    for eqn in reversed(program.eqns):
        if needed.intersection(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.add(id(eqn))

    class Pruned(Replay):
        def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
            return super().visit(eqn, operands) if id(eqn) in kept else [None] * len(eqn.outvars)

    results = Pruned().run(program, args)
    return [results[i] for i in outputs]
