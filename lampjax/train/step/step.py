"""One step as a pure function of the state and a batch: the gradients, and then the update."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.autodiff.arguments import conjugated
from lampjax.core import context
from lampjax.core.bounds import with_faults
from lampjax.core.types import KeyArray, PyTree
from lampjax.params import Registry
from lampjax.params.scope import Mode, PassState
from lampjax.train.optim import sparse
from lampjax.train.optim.optimizer import ValueFunction
from lampjax.train.optim.states import OptState
from lampjax.train.optim.traced import Hyperparam, HyperparamArrays, TracedUpdate
from lampjax.train.optim.unfreeze import with_late
from lampjax.train.phase import Phase
from lampjax.train.state import FrozenState, LossScale, TrainableState, params_of
from lampjax.train.step import guard
from lampjax.train.step.accumulate import Pending
from lampjax.train.step.guard import PhaseState, all_finite, select
from lampjax.train.step.measures import (
    Batch,
    Buffers,
    Measures,
    call_loss,
    measure,
    with_trace_cache,
)

#: Phase `i` folds this number plus `i` into the step's random key. Random draws inside a forward
#: pass fold in smaller numbers, so the keys never coincide.
_FIRST_PHASE_KEY = 2**31


class Gradients(NamedTuple):
    #: For a sparse table, these are the gradients of the rows `ids` only.
    grads: Registry
    ids: sparse.Ids
    measures: Measures
    written: Buffers
    value_fn: ValueFunction
    #: Whether training may go on: the indices were in range, and the loss and Buffers are finite.
    ok: Array
    #: Whether to apply the gradients. After a float16 overflow, `ok` is true but `usable` is false.
    usable: Array

    def only_if(self, condition: Array | bool) -> "Gradients":
        return self._replace(ok=self.ok & condition, usable=self.usable & condition)


class PhaseResult(NamedTuple):
    state: TrainableState
    measures: Measures
    ok: Array
    #: Whether an update was skipped because its gradients overflowed float16.
    overflowed: Array


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """A Trainer's settings, and the training step that they define.

    A step is *ok* if its indices are in range and all that it computes is finite.
    """

    phases: tuple[Phase, ...]
    #: Whether the state's `opt_state`, `pending` and `late` are dicts keyed by phase name. This is
    #: False for a Trainer with a single loss.
    by_phase: bool
    accumulate: int
    compute_dtype: str | None
    ema: float | None
    ema_warmup: bool
    #: If a guarded step fails, it returns the state that it was given. An unguarded step is faster,
    #: but its caller must check that the state is still finite, and must keep a backup.
    guarded: bool = True
    #: For each phase, by name, the arrays that replace its optimizer's constants.
    hyperparams: Mapping[str, Mapping[Hyperparam, Array]] = dataclasses.field(default_factory=dict)

    def with_fresh_traces(self) -> "TrainingStep":
        """A copy that will trace each loss and optimizer once more, with the current globals."""
        return dataclasses.replace(self, phases=tuple(map(with_trace_cache, self.phases)))

    def updates(self, state: TrainableState) -> list[TracedUpdate]:
        """Each phase's traced optimizer update, for a state of these shapes."""
        return [
            phase.optimizer.traced(
                phase.weights_of(state.weights), self.part_of(phase, state.opt_state)
            )
            for phase in self.phases
        ]

    def with_hyperparams(
        self, updates: Sequence[TracedUpdate], arrays: HyperparamArrays
    ) -> "TrainingStep":
        """A copy whose optimizers use `arrays` in place of the constants in `updates`."""
        given = zip(self.phases, updates, arrays, strict=True)
        hyperparams = {
            phase.name: dict(zip(u.hyperparams, x, strict=True)) for phase, u, x in given
        }
        return dataclasses.replace(self, hyperparams=hyperparams)

    @property
    def settings(self) -> Hashable:
        """Everything that the compiled step depends on, apart from its losses and optimizers."""
        phases = tuple((phase.name, phase.trains, phase.every) for phase in self.phases)
        ema = self.ema and float(self.ema), self.ema_warmup
        return phases, self.by_phase, self.accumulate, self.compute_dtype, ema, self.guarded

    def __call__(
        self, state: TrainableState, frozen: FrozenState, batch: Batch, enabled: Array | bool = True
    ) -> tuple[TrainableState, Measures, Array]:
        """Returns the new state, the batch's metrics, and whether the step was ok.

        If `enabled` is false, the step counts as failed, so a guarded step changes nothing.
        """
        new, results = state, []
        for phase in self.phases:
            run = self.run_phase if phase.every == 1 else self._run_phase_if_due
            results.append(run(phase, new, frozen, batch, enabled))
            new = results[-1].state
        ok = jnp.stack([result.ok for result in results]).all() & enabled
        if self.guarded and len(self.phases) > 1:  # If a later phase failed, undo the earlier ones.
            new = select(ok, new, state)
        if (scale := state.loss_scale) is not None:
            overflowed = jnp.stack([result.overflowed for result in results]).any()
            new = new._replace(loss_scale=select(ok, scale.after(overflowed), scale))
        new = new._replace(step=state.step + (ok if self.guarded else 1))
        return new, Measures.joined(result.measures for result in results), ok

    def run_phase(
        self,
        phase: Phase,
        state: TrainableState,
        frozen: FrozenState,
        batch: Batch,
        enabled: Array | bool = True,
    ) -> PhaseResult:
        """Takes the gradients of one phase's loss, and applies or accumulates them."""
        pass_state = self.pass_state(phase, state, frozen)
        pending = self.part_of(phase, state.pending)
        weights, opt_state, _ = self._phase_state(phase, state)
        if state.loss_scale is not None:
            found = _float16_gradients(phase, pass_state, weights, batch, state.loss_scale)
        else:
            found = _gradients(phase, pass_state, weights, batch)
            # Under most optimizers a non-finite gradient makes the weights non-finite, and the
            # weights are checked anyway. So check the gradients only for other optimizers, or when
            # accumulating.
            if pending or not phase.optimizer.traced(weights, opt_state).propagates_non_finite:
                found = found.only_if(all_finite(found.grads))
        found, loss = found.only_if(enabled), found.measures.scalars[phase.name]
        if pending is None:
            applies = found.usable if self.guarded or state.loss_scale else True
            new, finite = self._update(
                phase, state, lambda: found.grads, found.ids, loss.value, found.value_fn, applies
            )
        else:
            found = found.only_if(pending.agrees_with(loss))
            added = pending.plus(found.grads, found.ids, found.measures, loss)
            is_full = found.usable & (added.batches >= self.accumulate)
            new, added, finite = self._update_from(added, phase, state, is_full)
            kept = select(found.usable & finite, added, pending)
            new = new._replace(pending=self._with_part(phase, state.pending, kept))
        writes = found.usable & finite if self.guarded else True
        new = new._replace(buffers=select(writes, state.buffers | found.written, state.buffers))
        return PhaseResult(new, found.measures, found.ok & finite, ~found.usable)

    def _run_phase_if_due(
        self,
        phase: Phase,
        state: TrainableState,
        frozen: FrozenState,
        batch: Batch,
        enabled: Array | bool,
    ) -> PhaseResult:
        # `jit` caches the trace, so `eval_shape` and `cond` below trace the phase only once.
        run = jax.jit(lambda state: self.run_phase(phase, state, frozen, batch, enabled))
        blank = jax.eval_shape(run, state).measures.skipped()

        def skip(state: TrainableState) -> PhaseResult:
            return PhaseResult(state, blank, jnp.asarray(True), jnp.asarray(False))

        return lax.cond(state.step % phase.every == 0, run, skip, state)

    # The update

    def _update(
        self,
        phase: Phase,
        state: TrainableState,
        grads: Callable[[], Registry],
        ids: sparse.Ids,
        loss: Array,
        value_fn: ValueFunction,
        applies: Array | bool,
    ) -> tuple[TrainableState, Array]:
        """Returns the state after the update, if that `applies`, and whether it was finite.

        `grads` is a function so that, under `accumulate`, the mean of the gradients is computed
        only in the steps that update.
        """
        whole = self._phase_state(phase, state)
        old = sparse.gathered(whole, ids)

        def is_cheap() -> bool:
            return phase.optimizer.traced(old.weights, old.opt_state).is_cheap_to_repeat

        def attempt() -> tuple[PhaseState, Array]:
            propose = functools.partial(self._propose, phase, state, loss, value_fn)
            if self.guarded:
                return guard.update_if_finite(propose, old, grads(), ids, applies, is_cheap)
            return select(applies, propose(old, grads()), old), jnp.asarray(True)

        # A branch makes a GPU wait for the host, which costs more than computing a cheap update and
        # discarding it. So on a GPU, branch only around an expensive update.
        if self.accumulate > 1 and not (context.current().gpu and is_cheap()):
            new, finite = lax.cond(applies, attempt, lambda: (old, jnp.asarray(True)))
        else:
            new, finite = attempt()
        weights, opt_state, ema = sparse.scattered(whole, new, ids, applies & finite)
        state = state._replace(
            weights=state.weights.with_arrays(weights.arrays()),
            opt_state=self._with_part(phase, state.opt_state, opt_state),
            ema=state.ema and ema and state.ema.with_arrays(ema.arrays()),
        )
        return state, finite | jnp.logical_not(applies)

    def _propose(
        self,
        phase: Phase,
        state: TrainableState,
        loss: Array,
        value_fn: ValueFunction,
        old: PhaseState,
        grads: Registry,
    ) -> PhaseState:
        """The new weights, optimizer state and moving average, before any check."""

        def update(opt_state: OptState) -> tuple[Registry, OptState]:
            hyperparams = self.hyperparams.get(phase.name, {})
            return phase.optimizer.update(
                grads, opt_state, old.weights, loss, value_fn, hyperparams
            )

        late = self.part_of(phase, state.late)  # The entries that were unfrozen during training.
        updates, opt_state = with_late(update, old.opt_state, old.weights, late)
        weights = jax.tree.map(lambda x, u: x + u.astype(x.dtype), old.weights, updates)
        ema = old.ema
        if self.ema is not None:
            count = state.step // (self.accumulate * phase.every)
            warm_decay = jnp.minimum(self.ema, (1 + count) / (10 + count))
            decay = warm_decay if self.ema_warmup else self.ema
            ema = jax.tree.map(lambda mean, x: mean + (1 - decay) * (x - mean), ema, weights)
        return guard.in_dtypes_of(old, PhaseState(weights, opt_state, ema))

    def _update_from(
        self, pending: Pending, phase: Phase, state: TrainableState, applies: Array
    ) -> tuple[TrainableState, Pending, Array]:
        """`_update` with the accumulated gradients. It also returns `pending`, emptied if used."""
        weights = phase.weights_of(state.weights)
        _, ids, loss = pending.mean(weights)
        new, finite = self._update(
            phase, state, lambda: pending.mean(weights)[0], ids, loss, _refuse_line_search, applies
        )
        return new, select(applies & finite, pending.emptied(), pending), finite

    def apply_pending(self, state: TrainableState) -> tuple[TrainableState, Array]:
        """Updates with the gradients accumulated so far. Returns the state and whether it is ok."""
        ok = jnp.asarray(True)
        for phase in self.phases:
            pending = self.part_of(phase, state.pending)
            applies = ok & (pending.batches > 0)
            new, left, finite = self._update_from(pending, phase, state, applies)
            state = new._replace(pending=self._with_part(phase, state.pending, left))
            ok &= finite
        return state, ok

    # A phase's part of the state

    def pass_state(self, phase: Phase, state: TrainableState, frozen: FrozenState) -> PassState:
        """The state of the pass that the phase's loss gets as `params`. It also works on shapes."""
        key = self.key_of(phase, _folded(frozen.key, state.step))
        mode = Mode(training=True, compute_dtype=self.compute_dtype)
        return PassState(params_of(state, frozen), key, state.step, {}, mode)

    def key_of(self, phase: Phase, key: KeyArray) -> KeyArray:
        number = _FIRST_PHASE_KEY + self.phases.index(phase)
        return _folded(key, number) if self.by_phase else key

    def per_phase(self, make: Callable[[Phase], PyTree]) -> PyTree:
        """A dict of `make(phase)` by phase name, or for a single loss just that one value."""
        return {p.name: make(p) for p in self.phases} if self.by_phase else make(self.phases[0])

    def part_of(self, phase: Phase, field: PyTree) -> PyTree:
        """The phase's part of a field of the state that `per_phase` made."""
        return field[phase.name] if self.by_phase and field is not None else field

    def _with_part(self, phase: Phase, field: PyTree, part: PyTree) -> PyTree:
        return field | {phase.name: part} if self.by_phase else part

    def _phase_state(self, phase: Phase, state: TrainableState) -> PhaseState:
        ema = None if state.ema is None else phase.weights_of(state.ema)
        return PhaseState(
            phase.weights_of(state.weights), self.part_of(phase, state.opt_state), ema
        )


def _folded(key: Any, number: Array | int) -> Any:
    """`jax.random.fold_in`, which returns a `jax.ShapeDtypeStruct` of a key unchanged."""
    return key if isinstance(key, jax.ShapeDtypeStruct) else jax.random.fold_in(key, number)


def _gradients(
    phase: Phase, pass_state: PassState, weights: Registry, batch: Batch, scale: Array | None = None
) -> Gradients:
    """The gradients of the phase's loss, times `scale`, with respect to `weights`."""
    ids = sparse.looked_up(lambda s: call_loss(phase, s, batch), pass_state, sparse.tables(weights))

    def loss(weights: Registry) -> tuple[Array, tuple[Measures, Buffers]]:
        state = sparse.with_gathered_rows(pass_state, weights, ids)
        measures, written = measure(phase, state, batch)
        value = measures.scalars[phase.name].value
        return value if scale is None else value * scale, (measures, written)

    def value_fn(weights: Registry) -> Array:
        state = sparse.with_gathered_rows(pass_state, weights, ids)
        return call_loss(phase, state, batch).scalars[phase.name]

    differentiate = functools.partial(jax.grad(loss, has_aux=True), sparse.gathered(weights, ids))
    (grads, (measures, written)), bad_indices = with_faults(differentiate)
    bad_buffers = guard.newly_non_finite(pass_state.registry.arrays(), written)
    ok = measures.is_ok(phase.name) & ~bad_indices.any() & ~guard.any_of(bad_buffers)
    return Gradients(conjugated(grads), ids, measures, written, value_fn, ok, ok)


def _float16_gradients(
    phase: Phase, pass_state: PassState, weights: Registry, batch: Batch, loss_scale: LossScale
) -> Gradients:
    """`_gradients` with loss scaling.

    Gradients that overflow only because of the scale are `ok` but not `usable`, so the update is
    skipped and training goes on.
    """
    scale = loss_scale.scale
    found = _gradients(phase, pass_state, weights, batch, scale)
    usable = found.usable & all_finite(found.grads)

    def is_caused_by_scale() -> Array:
        # At a scale of 0 an overflow disappears, while the NaN of an undefined derivative remains.
        unscaled = _gradients(phase, pass_state, weights, batch, 0 * scale)
        return loss_scale.can_shrink & all_finite(unscaled.grads)

    if context.current().optimistic:
        ok = usable
    else:
        ok = found.ok & lax.cond(usable, lambda: True, is_caused_by_scale)
    grads = jax.tree.map(lambda g: g / scale, found.grads)
    return found._replace(grads=grads, ok=ok, usable=usable)


def _refuse_line_search(*args: object, **kwargs: object) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )


class EvaluationInputs(NamedTuple):
    params: Registry
    key: KeyArray | None
    #: What the loss reads as `params.step`.
    step: Array


@dataclasses.dataclass(frozen=True)
class EvaluationStep:
    """Runs the losses of `training` in inference mode. Its only state is the batch's index.

    It has the same methods as TrainingStep, so that one Runner serves both.
    """

    training: TrainingStep

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.training.phases

    @property
    def settings(self) -> Hashable:
        return "evaluation", self.training.settings

    def with_fresh_traces(self) -> "EvaluationStep":
        return EvaluationStep(self.training.with_fresh_traces())

    def updates(self, state: object) -> list[TracedUpdate]:
        return []

    def with_hyperparams(self, updates: object, arrays: object) -> "EvaluationStep":
        return self

    def __call__(
        self, index: Array, inputs: EvaluationInputs, batch: Batch, enabled: Array | bool = True
    ) -> tuple[Array, Measures, Array]:
        def run() -> Measures:
            return Measures.joined(
                measure(phase, self.pass_state(phase, index, inputs), batch)[0]
                for phase in self.phases
            )

        measures, bad_indices = with_faults(run)
        ok = jnp.stack([measures.is_ok(phase.name) for phase in self.phases]).all()
        ok &= ~bad_indices.any() & enabled
        return index + ok, measures, ok

    def pass_state(self, phase: Phase, index: Array | int, inputs: EvaluationInputs) -> PassState:
        key = inputs.key
        if key is not None:
            key = self.training.key_of(phase, _folded(key, index))
        mode = Mode(training=False, compute_dtype=self.training.compute_dtype)
        return PassState(inputs.params, key, inputs.step, {}, mode)
