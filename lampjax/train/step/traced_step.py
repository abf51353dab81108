"""Traces a step's losses and optimizers for one shape of batch, before anything is compiled.

The result is the key of the compiled program, and tells the Trainer which metrics to expect and
which weights get a gradient.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from lampjax.core import context
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.outline import Outline, outline_of
from lampjax.core.tracing.visitor import Visitor
from lampjax.core.types import PyTree
from lampjax.metrics import Metric
from lampjax.metrics.metric import Mode
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.optim import sparse
from lampjax.train.optim.traced import TracedUpdate
from lampjax.train.phase import Phase
from lampjax.train.state import FrozenState, TrainableState
from lampjax.train.step.measures import Batch, LossOutput, call_loss
from lampjax.train.step.step import EvaluationStep, TrainingStep

_LIBRARIES = (str(Path(jax.__file__).parent), str(Path(__file__).parents[2]))
#: A rough model of a step's time on a GPU: the cost of kernel launches for each operation of the
#: forward pass, and of memory traffic for each element that the operation touches.
_SECONDS_PER_OPERATION, _SECONDS_PER_ELEMENT = 1e-6, 2e-12


class TracedStep(NamedTuple):
    """What tracing a step for one shape of batch has shown."""

    #: The step with these traces cached, so that compiling it does not run the user's code again.
    step: TrainingStep | EvaluationStep
    #: The outline of the losses and their metrics.
    outline: Outline
    #: Each phase's traced optimizer update. An evaluation has none.
    updates: list[TracedUpdate]
    #: The names of the phases' losses, and then of the other scalars.
    scalars: tuple[str, ...]
    #: For each metric, whether lower ("min") or higher ("max") is better, or None if unknown.
    modes: dict[str, Mode | None]
    #: The Metrics, with shapes in place of their sums.
    metrics: dict[str, Metric]
    #: For each phase, the names of its results. They are part of `key`, because an outline does not
    #: record names.
    names: Hashable
    #: The entries that get a gradient in some phase.
    with_gradients: frozenset[str]
    #: Under `accumulate`, how many rows each phase looks up in each sparse table.
    sparse_rows: dict[str, dict[str, int]]
    #: An estimate of a step's time on a GPU. It is infinite on other devices.
    gpu_seconds: float

    @property
    def exact(self) -> Hashable:
        updates = ((x.outline.exact, *x.hyperparams) for x in self.updates)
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
        """Steps with equal keys may share compiled code."""
        return self.step.settings, *(x.key for x in self.outlines), self.names


class _TracedLoss(NamedTuple):
    #: The program's first inputs are `params`. Its first results are the scalars, sorted by name.
    program: Program
    returned: LossOutput
    params: Registry
    #: The entries of `params` that the phase trains.
    weights: Registry
    gradient: list[Program]


def trace_step(
    step: TrainingStep | EvaluationStep, state: PyTree, frozen: PyTree, batch: Batch
) -> TracedStep:
    """Traces the step. `state`, `frozen` and `batch` are the shapes of its arguments."""
    step = step.with_fresh_traces()
    losses = {phase: _trace(step, phase, state, frozen, batch) for phase in step.phases}
    returned = [loss.returned for loss in losses.values()]
    names = [name for out in returned for name in (*out.scalars, *out.metrics)]
    for twice in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two phases give a metric named {twice!r}. Rename one of them.")
    own = [phase.name for phase in step.phases]
    scalars = (*own, *sorted(name for out in returned for name in out.scalars if name not in own))
    metrics = {name: x for out in returned for name, x in out.metrics.items()}
    programs = [x for loss in losses.values() for x in (loss.program, *loss.gradient)]
    seconds = sum(map(_gpu_seconds, programs)) if context.current().gpu else math.inf
    modes: dict[str, Mode | None] = {name: "min" if name in own else None for name in scalars}
    modes |= {name: metric.mode for name, metric in metrics.items()}
    outline, updates = outline_of(*programs), step.updates(state)
    given = tuple(map(_names_in, returned))
    found = TracedStep(
        step, outline, updates, scalars, modes, metrics, given, frozenset(), {}, seconds
    )
    if isinstance(step, EvaluationStep):
        return found
    return found._replace(
        with_gradients=frozenset().union(*(_with_gradients(*each) for each in losses.items())),
        sparse_rows=_sparse_rows(step, state, frozen, batch),
    )


def _names_in(returned: LossOutput) -> Hashable:
    named = returned.scalars, returned.metrics, returned.written
    return *(frozenset(each) for each in named), returned.weight is None


def outline_without_metrics(
    step: TrainingStep, state: TrainableState, frozen: FrozenState, batch: Batch
) -> Outline:
    """An outline of the part of the losses that affects the next state, for checkpoints.

    It is traced with each op's portable implementation, so it is the same on every device.
    """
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
    step: TrainingStep | EvaluationStep, phase: Phase, state: PyTree, frozen: PyTree, batch: Batch
) -> _TracedLoss:
    weights, pass_state = _weights_and_pass(step, phase, state, frozen)
    assert phase.traced_loss is not None
    program, returned = phase.traced_loss.trace(pass_state, batch)
    gradient = _users_gradient(phase, program, weights, pass_state, batch)
    return _TracedLoss(program, returned, pass_state.registry, weights, gradient)


def _weights_and_pass(
    step: TrainingStep | EvaluationStep, phase: Phase, state: PyTree, frozen: PyTree
) -> tuple[Registry, PassState]:
    """The weights that the phase trains, and what its loss gets as its `params`."""
    pass_state = step.pass_state(phase, state, frozen)
    trains = pass_state.mode.training
    weights = phase.weights_of(pass_state.registry.trainable) if trains else Registry({})
    return weights, sparse.recording_ids(pass_state, sparse.tables(weights))


def _loss_at(
    phase: Phase, weights: Registry, pass_state: PassState, batch: Batch
) -> tuple[jax.Array, LossOutput]:
    registry = pass_state.registry.with_arrays(weights.arrays())
    returned = call_loss(phase, dataclasses.replace(pass_state, registry=registry), batch)
    return returned.scalars[phase.name], returned


def _users_gradient(
    phase: Phase, forward: Program, weights: Registry, pass_state: PassState, batch: Batch
) -> list[Program]:
    """`[gradient program]` if the loss uses a user-defined derivative rule, otherwise `[]`.

    The forward program does not include the rule's code, so a change to the rule would otherwise go
    unnoticed.
    """
    equations = jaxprs.distinct_equations(forward)
    if not (pass_state.mode.training and any(map(_has_users_derivative, equations))):
        return []
    differentiate = jax.grad(lambda *args: _loss_at(phase, *args)[0])
    return [jax.make_jaxpr(differentiate)(weights, pass_state, batch)]


def _has_users_derivative(eqn: Equation) -> bool:
    """Whether the equation has a custom derivative rule that the user may have written."""
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        source = jaxprs.opened(eqn.params["call_jaxpr"])[0].debug_info.func_filename
        return not (source or "").startswith(_LIBRARIES)
    return eqn.primitive.name == "lampjax_zip_backward"


def _sparse_rows(
    step: TrainingStep, state: TrainableState, frozen: FrozenState, batch: Batch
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
    """Estimates a step's time on a GPU, which decides how many steps share a compiled call.

    The time is estimated and never measured, so that every run compiles the same program. It is
    infinite for a program with side effects, such as printing or a host callback. Each compiled
    call then has a single step, so no disabled step can repeat the side effects.
    """

    @functools.cache
    def in_all(program: Program) -> float:
        return sum(map(seconds_of, program.eqns), _SECONDS_PER_OPERATION)

    def seconds_of(eqn: Equation) -> float:
        if inner := [*core.jaxprs_in_params(eqn.params)]:
            return sum(map(in_all, inner)) * eqn.params.get("length", 1)
        shapes = (getattr(x.aval, "shape", ()) for x in (*eqn.invars, *eqn.outvars))
        return _SECONDS_PER_OPERATION + _SECONDS_PER_ELEMENT * sum(map(math.prod, shapes))

    return math.inf if forward.effects else in_all(forward)


def _with_gradients(phase: Phase, loss: _TracedLoss) -> set[str]:
    """The names of the weights that get a gradient from the loss. It raises if there are none."""
    inputs = [(name in loss.weights) << i for i, name in enumerate(loss.params)]
    inputs += [0] * (len(jaxprs.opened(loss.program)[0].invars) - len(inputs))
    index_of_loss = sorted(loss.returned.scalars).index(phase.name)
    bits = _GradientFlow().run(loss.program, inputs)[index_of_loss]
    if not bits:
        what = "the loss" if phase.name == "loss" else f"the loss of the phase {phase.name!r}"
        raise ValueError(
            f"{what} has no gradient for any weight that it trains, so it would train nothing. It "
            "must read them from its first argument, not from an outer `params`, and not only "
            "through stop_gradient, argmax or a comparison."
        )
    return {name for i, name in enumerate(loss.params) if bits >> i & 1}


class _GradientFlow(Visitor[int]):
    """Maps each value to a bit set of the inputs that its gradient can flow back to."""

    def __init__(self) -> None:
        #: A cache: for each called program and each of its results, the inputs that the result's
        #: gradient reaches.
        self._inputs_reached: dict[int, list[list[int]]] = {}

    def constant(self, value: object) -> int:
        return 0

    def call(self, eqn: Equation, program: Program, operands: list[int]) -> Sequence[int]:
        if eqn.primitive.name.startswith("custom"):
            # A custom derivative may give a gradient where the body gives none.
            return self.primitive(eqn, operands)
        if id(program) not in self._inputs_reached:
            positions = range(len(operands))
            results = self.run(program, [1 << i for i in positions])
            self._inputs_reached[id(program)] = [
                [i for i in positions if x >> i & 1] for x in results
            ]
        reached = self._inputs_reached[id(program)]
        return [functools.reduce(operator.or_, (operands[i] for i in x), 0) for x in reached]

    def primitive(self, eqn: Equation, operands: list[int]) -> Sequence[int]:
        stops = eqn.primitive.name == "stop_gradient"
        bits = 0 if stops else functools.reduce(operator.or_, operands, 0)
        dtypes = (getattr(var.aval, "dtype", bool) for var in eqn.outvars)
        return [bits if jnp.issubdtype(dtype, jnp.inexact) else 0 for dtype in dtypes]
