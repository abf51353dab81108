"""A rough time for a step on a GPU, which decides how many steps share a compiled call.

It is read from the program and never measured, so that every run makes the same choice.
"""

import math

from jax.extend import core

from lampjax.core.tracing.jaxprs import Equation, Program

#: For each operation of the forward pass: its share of the step's launches, and of its traffic.
_SECONDS_AN_OPERATION, _SECONDS_AN_ELEMENT = 1e-6, 2e-12


def gpu_seconds(forward: Program) -> float:
    """Infinite for a program that prints or calls back, since no step of it may run in vain."""
    if forward.effects:
        return math.inf
    return sum(map(_seconds_of, forward.eqns), _SECONDS_AN_OPERATION)


def _seconds_of(eqn: Equation) -> float:
    if inner := [*core.jaxprs_in_params(eqn.params)]:
        return sum(map(gpu_seconds, inner)) * eqn.params.get("length", 1)
    shapes = (getattr(x.aval, "shape", ()) for x in (*eqn.invars, *eqn.outvars))
    return _SECONDS_AN_OPERATION + _SECONDS_AN_ELEMENT * sum(map(math.prod, shapes))
