"""What the losses would compute on a shape of batch, found by tracing them, before compiling."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.outline import Outline, outline_of
from lampjax.core.tracing.visitor import Visitor
from lampjax.metrics import Metric
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.optim import sparse
from lampjax.train.phase import Phase
from lampjax.train.step.duration import gpu_seconds
from lampjax.train.step.measures import Batch, Returned, call_loss

_LIBRARIES = (str(Path(jax.__file__).parent), str(Path(__file__).parents[2]))


class Preview(NamedTuple):
    outline: Outline
    #: The phases' losses, and then the other scalars.
    scalars: tuple[str, ...]
    losses: int
    #: With shapes for their sums.
    metrics: dict[str, Metric]
    #: The entries that get a gradient in some phase.
    reached: frozenset[str]
    #: Roughly how long a step would take on a GPU.
    gpu_seconds: float

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.scalars, *self.metrics)


def preview(
    phases: Sequence[Phase], states: Callable[..., PassState], arguments: Any, batch: Batch
) -> Preview:
    """`states(phase, *arguments)` gives the state that a phase's pass begins with."""
    programs: list[Program] = []
    returned: list[Returned] = []
    reached: set[str] = set()
    for phase in phases:
        state = jax.eval_shape(functools.partial(states, phase), *arguments)
        trains = state.mode.training
        weights = phase.weights_of(state.registry.trainable) if trains else Registry({})
        run = functools.partial(_run, phase)
        program, (_, out) = jax.make_jaxpr(run, return_shape=True)(weights, state, batch)
        programs.append(program)
        returned.append(out)
        if trains:
            reached |= _with_gradients(phase, program, weights)
            if any(map(_has_users_derivative, jaxprs.equations(program))):
                gradient = jax.grad(run, has_aux=True)
                programs.append(jax.make_jaxpr(gradient)(weights, state, batch))
    names = [name for out in returned for name in (*out.scalars, *out.metrics)]
    for twice in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two phases give a measure named {twice!r}. Name them apart.")
    losses = [phase.name for phase in phases]
    others = sorted(name for out in returned for name in out.scalars if name not in losses)
    metrics = {name: x for out in returned for name, x in out.metrics.items()}
    # The names are no part of a program, yet compiled code returns them.
    outline = outline_of(*programs)
    outline.asides += tuple(names)
    seconds = sum(map(gpu_seconds, programs))
    return Preview(outline, (*losses, *others), len(losses), metrics, frozenset(reached), seconds)


def _run(phase: Phase, weights: Registry, state: PassState, batch: Batch) -> tuple[Any, Returned]:
    state = dataclasses.replace(state, registry=state.registry.with_arrays(weights.arrays()))
    out = call_loss(phase, sparse.noting(state, sparse.tables(weights)), batch)
    return out.scalars[phase.name], out


def _has_users_derivative(eqn: Equation) -> bool:
    """Whether its derivative is code that the forward pass does not show, and that may change."""
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        source = jaxprs.opened(eqn.params["call_jaxpr"])[0].debug_info.func_filename
        return not (source or "").startswith(_LIBRARIES)
    return eqn.primitive.name == "lampjax_zip_backward"


def _with_gradients(phase: Phase, program: Program, weights: Registry) -> set[str]:
    """The weights, which are the program's first inputs, that its first result depends on."""
    inputs = len(jaxprs.opened(program)[0].invars)
    bits = _Reach().run(program, [(i < len(weights)) << i for i in range(inputs)])[0]
    if not bits:
        what = "the loss" if phase.name == "loss" else f"the loss of the phase {phase.name!r}"
        raise ValueError(
            f"{what} has no gradient for any weight that it trains, so it would train nothing. It "
            "must read them from its first argument, not from an outer `params`, and not only "
            "through stop_gradient, argmax or a comparison."
        )
    return {name for i, name in enumerate(weights) if bits >> i & 1}


class _Reach(Visitor[int]):
    """Each value is a set of bits: the inputs that a gradient may flow back to from it."""

    def constant(self, value: object) -> int:
        return 0

    def call(self, eqn: Equation, program: Program, operands: list[int]) -> Sequence[int]:
        if eqn.primitive.name.startswith("custom"):  # It may have a gradient that its body lacks.
            return self.primitive(eqn, operands)
        return self.run(program, operands)

    def primitive(self, eqn: Equation, operands: list[int]) -> Sequence[int]:
        stops = eqn.primitive.name == "stop_gradient"
        bits = 0 if stops else functools.reduce(operator.or_, operands, 0)
        dtypes = (getattr(var.aval, "dtype", bool) for var in eqn.outvars)
        return [bits if jnp.issubdtype(dtype, jnp.inexact) else 0 for dtype in dtypes]
