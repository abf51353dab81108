"""What a step would compute on one shape of batch, found by tracing its losses before compiling."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from lampjax.core import context
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.outline import Outline, outline_of
from lampjax.core.tracing.visitor import Visitor
from lampjax.metrics import Metric
from lampjax.metrics.metric import Mode
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.optim import sparse
from lampjax.train.optim.traced import TracedUpdate
from lampjax.train.phase import Phase
from lampjax.train.state import FrozenState, TrainableState
from lampjax.train.step.measures import Batch, Returned, call_loss
from lampjax.train.step.step import EvaluationStep, Step

_LIBRARIES = (str(Path(jax.__file__).parent), str(Path(__file__).parents[2]))
#: On a GPU, each operation of the forward pass stands for this share of the step's launches, and
#: each element that it touches for this share of the step's memory traffic.
_SECONDS_AN_OPERATION, _SECONDS_AN_ELEMENT = 1e-6, 2e-12


class Preview(NamedTuple):
    #: The step, which keeps the traces that were made for this.
    step: Step | EvaluationStep
    #: Of the losses and their metrics.
    outline: Outline
    #: That of each phase's optimizer. An evaluation has none.
    updates: list[TracedUpdate]
    #: The names of the phases' losses, and then of the other scalars.
    scalars: tuple[str, ...]
    #: For each measure, which way is better, if that is known.
    modes: dict[str, Mode | None]
    #: With shapes in place of their sums.
    metrics: dict[str, Metric]
    #: For each phase, the names of its results, which an outline knows only by their order.
    names: Hashable
    #: The entries that get a gradient in some phase.
    reached: frozenset[str]
    #: Under `accumulate`, how many rows each phase looks up in each sparse table.
    sparse_rows: dict[str, dict[str, int]]
    #: Roughly how long a step would take on the GPU, if it is for one.
    gpu_seconds: float

    @property
    def exact(self) -> Hashable:
        updates = ((x.outline.exact, *x.numbers) for x in self.updates)
        return self.outline.exact, self.names, *updates

    @property
    def outlines(self) -> list[Outline]:
        return [self.outline, *(x.outline for x in self.updates)]

    @property
    def functions(self) -> list[object]:
        phases = self.step.phases
        return [*(x.loss for x in phases), *(x.optimizer.optax for x in phases if self.updates)]

    @property
    def key(self) -> Hashable:
        """Steps with one key may share compiled code."""
        return self.step.settings, *(x.key for x in self.outlines), self.names


class _TracedLoss(NamedTuple):
    #: Its first inputs are the `params`, and its first results the scalars, sorted by name.
    program: Program
    returned: Returned
    params: Registry
    #: Those of the params that the phase trains.
    weights: Registry
    gradient: list[Program]


def preview(step: Step | EvaluationStep, state: Any, frozen: Any, batch: Batch) -> Preview:
    """The arguments are the shapes of those of the step."""
    step = step.as_it_is_now()
    losses = {phase: _trace(step, phase, state, frozen, batch) for phase in step.phases}
    returned = [loss.returned for loss in losses.values()]
    names = [name for out in returned for name in (*out.scalars, *out.metrics)]
    for twice in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two phases give a measure named {twice!r}. Name them apart.")
    own = [phase.name for phase in step.phases]
    scalars = (*own, *sorted(name for out in returned for name in out.scalars if name not in own))
    metrics = {name: x for out in returned for name, x in out.metrics.items()}
    programs = [x for loss in losses.values() for x in (loss.program, *loss.gradient)]
    seconds = sum(map(_gpu_seconds, programs)) if context.current().gpu else math.inf
    modes: dict[str, Mode | None] = {name: "min" if name in own else None for name in scalars}
    modes |= {name: metric.mode for name, metric in metrics.items()}
    outline, updates = outline_of(*programs), step.updates(state)
    given = tuple(map(_names_in, returned))
    found = Preview(
        step, outline, updates, scalars, modes, metrics, given, frozenset(), {}, seconds
    )
    if isinstance(step, EvaluationStep):
        return found
    return found._replace(
        reached=frozenset().union(*(_with_gradients(*each) for each in losses.items())),
        sparse_rows=_sparse_rows(step, state, frozen, batch),
    )


def _names_in(returned: Returned) -> Hashable:
    named = returned.scalars, returned.metrics, returned.written
    return *(frozenset(each) for each in named), returned.weight is None


def outline_without_metrics(
    step: Step, state: TrainableState, frozen: FrozenState, batch: Batch
) -> Outline:
    """The part of the losses that decides the next state, in forms that suit every device."""
    programs = []
    with context.changed(portable=True):
        for phase in step.phases:
            args = *_weights_and_pass(step, phase, state, frozen), batch
            trace = jax.make_jaxpr(functools.partial(_loss_at, phase), return_shape=True)
            program, (_, returned) = trace(*args)
            unused = jax.tree.map(lambda _: False, returned)
            used = unused._replace(
                weight=None if unused.weight is None else step.accumulate > 1,
                written=dict.fromkeys(unused.written, True),
            )
            programs += [jaxprs.pruned(program, [True, *jax.tree.leaves(used)])]
            gradient = _users_gradient(phase, program, *args)
            programs += [jaxprs.pruned(x, [True] * len(x.out_avals)) for x in gradient]
    return outline_of(*programs)


def _trace(
    step: Step | EvaluationStep, phase: Phase, state: Any, frozen: Any, batch: Batch
) -> _TracedLoss:
    weights, pass_state = _weights_and_pass(step, phase, state, frozen)
    assert phase.traced_loss is not None
    program, returned = phase.traced_loss.trace(pass_state, batch)
    gradient = _users_gradient(phase, program, weights, pass_state, batch)
    return _TracedLoss(program, returned, pass_state.registry, weights, gradient)


def _weights_and_pass(
    step: Step | EvaluationStep, phase: Phase, state: Any, frozen: Any
) -> tuple[Registry, PassState]:
    """The weights that the phase trains, and what its loss gets as its `params`."""
    pass_state = step.pass_state(phase, state, frozen)
    trains = pass_state.mode.training
    weights = phase.weights_of(pass_state.registry.trainable) if trains else Registry({})
    return weights, sparse.noting(pass_state, sparse.tables(weights))


def _loss_at(
    phase: Phase, weights: Registry, pass_state: PassState, batch: Batch
) -> tuple[jax.Array, Returned]:
    registry = pass_state.registry.with_arrays(weights.arrays())
    returned = call_loss(phase, dataclasses.replace(pass_state, registry=registry), batch)
    return returned.scalars[phase.name], returned


def _users_gradient(
    phase: Phase, forward: Program, weights: Registry, pass_state: PassState, batch: Batch
) -> list[Program]:
    """The program of the loss's gradient, if part of that is code of the user's."""
    equations = jaxprs.distinct_equations(forward)
    if not (pass_state.mode.training and any(map(_has_users_derivative, equations))):
        return []
    differentiate = jax.grad(lambda *args: _loss_at(phase, *args)[0])
    return [jax.make_jaxpr(differentiate)(weights, pass_state, batch)]


def _has_users_derivative(eqn: Equation) -> bool:
    """Whether its derivative is code that the forward pass does not show, and that may change."""
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        source = jaxprs.opened(eqn.params["call_jaxpr"])[0].debug_info.func_filename
        return not (source or "").startswith(_LIBRARIES)
    return eqn.primitive.name == "lampjax_zip_backward"


def _sparse_rows(
    step: Step, state: TrainableState, frozen: FrozenState, batch: Batch
) -> dict[str, dict[str, int]]:
    def ids(phase: Phase, pass_state: PassState, batch: Batch) -> sparse.Ids:
        tables = sparse.tables(phase.weights_of(state.weights))
        return sparse.looked_up(lambda s: call_loss(phase, s, batch), pass_state, tables)

    def rows(phase: Phase) -> dict[str, int]:
        pass_state = step.pass_state(phase, state, frozen)
        return jax.tree.map(len, jax.eval_shape(functools.partial(ids, phase), pass_state, batch))

    accumulates_rows = state.pending is not None and sparse.tables(state.weights)
    return {phase.name: rows(phase) for phase in step.phases if accumulates_rows}


def _gpu_seconds(forward: Program) -> float:
    """It is read from the program and never measured, so that every run makes the same choice.

    It is infinite for a program that prints or calls back, since no step of that may run in vain.
    """

    @functools.cache
    def in_all(program: Program) -> float:
        return sum(map(seconds_of, program.eqns), _SECONDS_AN_OPERATION)

    def seconds_of(eqn: Equation) -> float:
        if inner := [*core.jaxprs_in_params(eqn.params)]:
            return sum(map(in_all, inner)) * eqn.params.get("length", 1)
        shapes = (getattr(x.aval, "shape", ()) for x in (*eqn.invars, *eqn.outvars))
        return _SECONDS_AN_OPERATION + _SECONDS_AN_ELEMENT * sum(map(math.prod, shapes))

    return math.inf if forward.effects else in_all(forward)


def _with_gradients(phase: Phase, loss: _TracedLoss) -> set[str]:
    """The weights that the loss has a gradient for."""
    inputs = [(name in loss.weights) << i for i, name in enumerate(loss.params)]
    inputs += [0] * (len(jaxprs.opened(loss.program)[0].invars) - len(inputs))
    bits = _Reach().run(loss.program, inputs)[sorted(loss.returned.scalars).index(phase.name)]
    if not bits:
        what = "the loss" if phase.name == "loss" else f"the loss of the phase {phase.name!r}"
        raise ValueError(
            f"{what} has no gradient for any weight that it trains, so it would train nothing. It "
            "must read them from its first argument, not from an outer `params`, and not only "
            "through stop_gradient, argmax or a comparison."
        )
    return {name for i, name in enumerate(loss.params) if bits >> i & 1}


class _Reach(Visitor[int]):
    """Each value is a set of bits: the inputs that a gradient may flow back to from it."""

    def __init__(self) -> None:
        #: For each program that was called, the inputs that each of its results reaches.
        self._inputs_reached: dict[int, list[list[int]]] = {}

    def constant(self, value: object) -> int:
        return 0

    def call(self, eqn: Equation, program: Program, operands: list[int]) -> Sequence[int]:
        if eqn.primitive.name.startswith("custom"):  # It may have a gradient that its body lacks.
            return self.primitive(eqn, operands)
        if id(program) not in self._inputs_reached:
            places = range(len(operands))
            results = self.run(program, [1 << i for i in places])
            self._inputs_reached[id(program)] = [[i for i in places if x >> i & 1] for x in results]
        reached = self._inputs_reached[id(program)]
        return [functools.reduce(operator.or_, (operands[i] for i in x), 0) for x in reached]

    def primitive(self, eqn: Equation, operands: list[int]) -> Sequence[int]:
        stops = eqn.primitive.name == "stop_gradient"
        bits = 0 if stops else functools.reduce(operator.or_, operands, 0)
        dtypes = (getattr(var.aval, "dtype", bool) for var in eqn.outvars)
        return [bits if jnp.issubdtype(dtype, jnp.inexact) else 0 for dtype in dtypes]
