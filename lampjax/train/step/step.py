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
from lampjax.params import Registry
from lampjax.params.scope import Mode, PassState
from lampjax.train.optim import sparse
from lampjax.train.optim.optimizer import ValueFunction
from lampjax.train.optim.states import OptState
from lampjax.train.optim.traced import Number, TracedUpdate
from lampjax.train.optim.unfreeze import with_late
from lampjax.train.phase import Phase
from lampjax.train.state import FrozenState, LossScale, TrainableState, params_of
from lampjax.train.step import guard
from lampjax.train.step.accumulate import Pending
from lampjax.train.step.guard import Learned, all_finite, select
from lampjax.train.step.measures import Batch, Buffers, Measures, call_loss, measure, traced_once

#: Phases fold numbers from here on into the step's key, beyond any that a pass's own draws use.
_FIRST_PHASE_KEY = 2**31


class Gradients(NamedTuple):
    #: For a sparse table, these are the gradients of the rows `ids` only.
    grads: Registry
    ids: sparse.Ids
    measures: Measures
    written: Buffers
    value_fn: ValueFunction
    #: Whether training may go on: the indices were in range, and the loss and Buffers are finite.
    sound: Array
    #: Whether to apply them. Gradients that overflowed float16 are sound, but are skipped.
    usable: Array

    def only_if(self, condition: Array | bool) -> "Gradients":
        return self._replace(sound=self.sound & condition, usable=self.usable & condition)


class PhaseResult(NamedTuple):
    state: TrainableState
    measures: Measures
    sound: Array
    #: Whether an update was skipped because its gradients overflowed float16.
    overflowed: Array


@dataclasses.dataclass(frozen=True)
class Step:
    """A Trainer's settings, and the training step that they define.

    A step is *sound* if its indices were in range and all that it computed is finite.
    """

    phases: tuple[Phase, ...]
    #: Whether the optimizer state and its like are dicts by phase. With a lone loss they are not.
    by_phase: bool
    accumulate: int
    compute_dtype: str | None
    ema: float | None
    ema_warmup: bool
    #: A guarded step that is not sound returns the state that it was given. An unguarded step is
    #: faster, but its caller must check that the state is still finite, and be able to go back.
    guarded: bool = True
    #: For each phase, by name, the arrays that stand for the numbers in its optimizer.
    numbers: Mapping[str, Mapping[Number, Array]] = dataclasses.field(default_factory=dict)

    def as_it_is_now(self) -> "Step":
        """A Step that traces each loss and optimizer once, with the globals as they are then."""
        return dataclasses.replace(self, phases=tuple(map(traced_once, self.phases)))

    def updates(self, state: TrainableState) -> list[TracedUpdate]:
        """What each phase's optimizer does to such a state."""
        return [
            phase.optimizer.traced(
                phase.weights_of(state.weights), self.own(phase, state.opt_state)
            )
            for phase in self.phases
        ]

    def with_numbers(self, updates: Sequence[TracedUpdate], arrays: list[list[Array]]) -> "Step":
        """With these arrays in place of the `numbers` of its `updates`."""
        given = zip(self.phases, updates, arrays, strict=True)
        numbers = {phase.name: dict(zip(u.numbers, x, strict=True)) for phase, u, x in given}
        return dataclasses.replace(self, numbers=numbers)

    @property
    def settings(self) -> Hashable:
        """All that it depends on besides its losses and optimizers."""
        phases = tuple((phase.name, phase.trains, phase.every) for phase in self.phases)
        ema = self.ema and float(self.ema), self.ema_warmup
        return phases, self.by_phase, self.accumulate, self.compute_dtype, ema, self.guarded

    def __call__(
        self, state: TrainableState, frozen: FrozenState, batch: Batch, runs: Array | bool = True
    ) -> tuple[TrainableState, Measures, Array]:
        """The new state, the batch's measures, and whether the step was sound.

        If `runs` is false, a guarded step counts as not sound, and so changes nothing.
        """
        new, results = state, []
        for phase in self.phases:
            run = self.run_phase if phase.every == 1 else self._run_phase_if_due
            results.append(run(phase, new, frozen, batch, runs))
            new = results[-1].state
        sound = jnp.stack([result.sound for result in results]).all() & runs
        if self.guarded and len(self.phases) > 1:  # A later phase may have failed.
            new = select(sound, new, state)
        if (scale := state.loss_scale) is not None:
            overflowed = jnp.stack([result.overflowed for result in results]).any()
            new = new._replace(loss_scale=select(sound, scale.after(overflowed), scale))
        new = new._replace(step=state.step + (sound if self.guarded else 1))
        return new, Measures.joined(result.measures for result in results), sound

    def run_phase(
        self,
        phase: Phase,
        state: TrainableState,
        frozen: FrozenState,
        batch: Batch,
        runs: Array | bool = True,
    ) -> PhaseResult:
        """Takes the gradients of one phase's loss, and applies or accumulates them."""
        pass_state, pending = self.pass_state(phase, state, frozen), self.own(phase, state.pending)
        weights, opt_state, _ = self._learned(phase, state)
        if state.loss_scale is not None:
            found = _float16_gradients(phase, pass_state, weights, batch, state.loss_scale)
        else:
            found = _gradients(phase, pass_state, weights, batch)
            # Under most optimizers a bad gradient spoils the weights, which are checked anyway.
            if pending or not phase.optimizer.traced(weights, opt_state).shows_bad_gradients:
                found = found.only_if(all_finite(found.grads))
        found, loss = found.only_if(runs), found.measures.scalars[phase.name]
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
            new = new._replace(pending=self._with_own(phase, state.pending, kept))
        writes = found.usable & finite if self.guarded else True
        new = new._replace(buffers=select(writes, state.buffers | found.written, state.buffers))
        return PhaseResult(new, found.measures, found.sound & finite, ~found.usable)

    def _run_phase_if_due(
        self,
        phase: Phase,
        state: TrainableState,
        frozen: FrozenState,
        batch: Batch,
        runs: Array | bool,
    ) -> PhaseResult:
        # Under jit the phase is traced once, though it is used twice.
        run = jax.jit(lambda state: self.run_phase(phase, state, frozen, batch, runs))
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
        """The state after the optimizer's update if that `applies`, and whether it was finite.

        `grads` is a function so that under `accumulate` their mean is computed only for an update.
        """
        whole = self._learned(phase, state)
        old = sparse.gathered(whole, ids)

        def is_cheap() -> bool:
            return phase.optimizer.traced(old.weights, old.opt_state).is_cheap_to_repeat

        def attempt() -> tuple[Learned, Array]:
            propose = functools.partial(self._propose, phase, state, loss, value_fn)
            if self.guarded:
                return guard.update_if_finite(propose, old, grads(), ids, applies, is_cheap)
            return select(applies, propose(old, grads()), old), jnp.asarray(True)

        # A branch makes a GPU wait for the host, which costs more than a cheap update in vain.
        if self.accumulate > 1 and not (context.current().gpu and is_cheap()):
            new, finite = lax.cond(applies, attempt, lambda: (old, jnp.asarray(True)))
        else:
            new, finite = attempt()
        weights, opt_state, ema = sparse.scattered(whole, new, ids, applies & finite)
        state = state._replace(
            weights=state.weights.with_arrays(weights.arrays()),
            opt_state=self._with_own(phase, state.opt_state, opt_state),
            ema=state.ema and ema and state.ema.with_arrays(ema.arrays()),
        )
        return state, finite | jnp.logical_not(applies)

    def _propose(
        self,
        phase: Phase,
        state: TrainableState,
        loss: Array,
        value_fn: ValueFunction,
        old: Learned,
        grads: Registry,
    ) -> Learned:
        """What the optimizer and the moving average make of the gradients, finite or not."""

        def update(opt_state: OptState) -> tuple[Registry, OptState]:
            numbers = self.numbers.get(phase.name, {})
            return phase.optimizer.update(grads, opt_state, old.weights, loss, value_fn, numbers)

        late = self.own(phase, state.late)  # The entries that were unfrozen during training.
        updates, opt_state = with_late(update, old.opt_state, old.weights, late)
        weights = jax.tree.map(lambda x, u: x + u.astype(x.dtype), old.weights, updates)
        ema = old.ema
        if self.ema is not None:
            count = state.step // (self.accumulate * phase.every)
            warm_decay = jnp.minimum(self.ema, (1 + count) / (10 + count))
            decay = warm_decay if self.ema_warmup else self.ema
            ema = jax.tree.map(lambda mean, x: mean + (1 - decay) * (x - mean), ema, weights)
        return guard.in_dtypes_of(old, Learned(weights, opt_state, ema))

    def _update_from(
        self, pending: Pending, phase: Phase, state: TrainableState, applies: Array
    ) -> tuple[TrainableState, Pending, Array]:
        """`_update` from accumulated gradients. It also returns what is then still pending."""
        weights = phase.weights_of(state.weights)
        _, ids, loss = pending.mean(weights)
        new, finite = self._update(
            phase, state, lambda: pending.mean(weights)[0], ids, loss, _refuse_line_search, applies
        )
        return new, select(applies & finite, pending.emptied(), pending), finite

    def apply_pending(self, state: TrainableState) -> tuple[TrainableState, Array]:
        """An update from the gradients accumulated so far, and whether it stayed finite."""
        sound = jnp.asarray(True)
        for phase in self.phases:
            pending = self.own(phase, state.pending)
            applies = sound & (pending.batches > 0)
            new, left, finite = self._update_from(pending, phase, state, applies)
            state = new._replace(pending=self._with_own(phase, state.pending, left))
            sound &= finite
        return state, sound

    # A phase's part of the state

    def pass_state(self, phase: Phase, state: TrainableState, frozen: FrozenState) -> PassState:
        """What the phase's loss gets as its `params`. From shapes, it gives shapes."""
        key = self.key_of(phase, _folded(frozen.key, state.step))
        mode = Mode(training=True, compute_dtype=self.compute_dtype)
        return PassState(params_of(state, frozen), key, state.step, {}, mode)

    def key_of(self, phase: Phase, key: Array) -> Array:
        number = _FIRST_PHASE_KEY + self.phases.index(phase)
        return _folded(key, number) if self.by_phase else key

    def for_each(self, make: Callable[[Phase], Any]) -> Any:
        """Makes a field of the state in which each phase has a part of its own."""
        return {p.name: make(p) for p in self.phases} if self.by_phase else make(self.phases[0])

    def own(self, phase: Phase, field: Any) -> Any:
        """The phase's part of such a field."""
        return field[phase.name] if self.by_phase and field is not None else field

    def _with_own(self, phase: Phase, field: Any, part: Any) -> Any:
        return field | {phase.name: part} if self.by_phase else part

    def _learned(self, phase: Phase, state: TrainableState) -> Learned:
        ema = None if state.ema is None else phase.weights_of(state.ema)
        return Learned(phase.weights_of(state.weights), self.own(phase, state.opt_state), ema)


def _folded(key: Any, number: Array | int) -> Any:
    """`fold_in`, which also takes the shape of a key, and gives that back."""
    return key if isinstance(key, jax.ShapeDtypeStruct) else jax.random.fold_in(key, number)


def _gradients(
    phase: Phase, pass_state: PassState, weights: Registry, batch: Batch, scale: Array | None = None
) -> Gradients:
    """The gradients of the phase's loss, times `scale`, with respect to `weights`."""
    ids = sparse.looked_up(lambda s: call_loss(phase, s, batch), pass_state, sparse.tables(weights))

    def loss(weights: Registry) -> tuple[Array, tuple[Measures, Buffers]]:
        measures, written = measure(phase, sparse.reading(pass_state, weights, ids), batch)
        value = measures.scalars[phase.name].value
        return value if scale is None else value * scale, (measures, written)

    def value_fn(weights: Registry) -> Array:
        return call_loss(phase, sparse.reading(pass_state, weights, ids), batch).scalars[phase.name]

    differentiate = functools.partial(jax.grad(loss, has_aux=True), sparse.gathered(weights, ids))
    (grads, (measures, written)), bad_indices = with_faults(differentiate)
    bad_buffers = guard.spoiled_buffers(pass_state.registry.arrays(), written)
    sound = measures.is_sound(phase.name) & ~bad_indices.any() & ~guard.any_of(bad_buffers)
    return Gradients(conjugated(grads), ids, measures, written, value_fn, sound, sound)


def _float16_gradients(
    phase: Phase, pass_state: PassState, weights: Registry, batch: Batch, loss_scale: LossScale
) -> Gradients:
    """`_gradients` under the loss scale. They are skipped if that scale made them overflow."""
    scale = loss_scale.scale
    found = _gradients(phase, pass_state, weights, batch, scale)
    usable = found.usable & all_finite(found.grads)

    def scale_is_to_blame() -> Array:
        # An overflow vanishes at a scale of 0, and the NaN of a missing derivative does not.
        unscaled = _gradients(phase, pass_state, weights, batch, 0 * scale)
        return loss_scale.can_shrink & all_finite(unscaled.grads)

    if context.current().optimistic:
        sound = usable
    else:
        sound = found.sound & lax.cond(usable, lambda: True, scale_is_to_blame)
    grads = jax.tree.map(lambda g: g / scale, found.grads)
    return found._replace(grads=grads, sound=sound, usable=usable)


def _refuse_line_search(*args: object, **kwargs: object) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )


class EvaluationInputs(NamedTuple):
    params: Registry
    key: Array | None
    #: What the loss reads as `params.step`.
    step: Array


@dataclasses.dataclass(frozen=True)
class EvaluationStep:
    """The losses of `training` in inference mode. Its only state is the number of the batch."""

    training: Step

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.training.phases

    @property
    def settings(self) -> Hashable:
        return "evaluation", self.training.settings

    def as_it_is_now(self) -> "EvaluationStep":
        return EvaluationStep(self.training.as_it_is_now())

    def updates(self, state: object) -> list[TracedUpdate]:
        return []

    def with_numbers(self, updates: object, arrays: object) -> "EvaluationStep":
        return self

    def __call__(
        self, index: Array, inputs: EvaluationInputs, batch: Batch, runs: Array | bool = True
    ) -> tuple[Array, Measures, Array]:
        def run() -> Measures:
            return Measures.joined(
                measure(phase, self.pass_state(phase, index, inputs), batch)[0]
                for phase in self.phases
            )

        measures, bad_indices = with_faults(run)
        sound = jnp.stack([measures.is_sound(phase.name) for phase in self.phases]).all()
        sound &= ~bad_indices.any() & runs
        return index + sound, measures, sound

    def pass_state(self, phase: Phase, index: Array | int, inputs: EvaluationInputs) -> PassState:
        key = inputs.key
        if key is not None:
            key = self.training.key_of(phase, _folded(key, index))
        mode = Mode(training=False, compute_dtype=self.training.compute_dtype)
        return PassState(inputs.params, key, inputs.step, {}, mode)
