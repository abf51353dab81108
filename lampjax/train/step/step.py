"""One training step as a pure function: each phase in turn, on one batch."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core import context
from lampjax.params import Registry
from lampjax.params.scope import Mode, PassState
from lampjax.train.optim.propagation import shows_bad_gradients
from lampjax.train.optim.states import OptState
from lampjax.train.phase import Phase
from lampjax.train.placement import Placement
from lampjax.train.state import Fixed, Moving, params_of
from lampjax.train.step.accumulate import Pending
from lampjax.train.step.finite import all_finite, select
from lampjax.train.step.gradients import Gradients, gradients, scaled_gradients
from lampjax.train.step.measures import Batch, Measures
from lampjax.train.step.precision import LossScale
from lampjax.train.step.update import Learned, Update

#: Beyond the number of keys that a pass draws.
_FIRST_PHASE_KEY = 2**31


class Outcome(NamedTuple):
    moving: Moving
    measures: Measures
    sound: Array
    #: Whether an update was skipped because its gradients overflowed float16.
    overflowed: Array


@dataclasses.dataclass(frozen=True)
class Step:
    phases: tuple[Phase, ...]
    #: Whether the state holds a dict by phase of what each has its own. A lone loss has no dict.
    by_phase: bool
    accumulate: int
    compute_dtype: str | None
    ema: float | None
    ema_warmup: bool
    #: A checked step that is not sound returns the state that it was given. An unchecked one is
    #: faster; its caller must be able to go back, and must check that the state is still finite.
    checked: bool = True
    placement: Placement = Placement()
    #: An optimistic step has no branch for rare cases, since a branch makes a GPU wait for the
    #: host. It reports such a case as not sound, and its caller then runs the exact step.
    optimistic: bool = False

    def on(self, placement: Placement, optimistic: bool = False) -> "Step":
        """This step for those devices. Only on a GPU is it worth being optimistic."""
        # With these settings, JAX would raise for a check that was only to be repeated.
        debugs = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
        optimistic = optimistic and placement.gpu is not None and not debugs
        return dataclasses.replace(self, placement=placement, optimistic=optimistic)

    def tracing(self) -> AbstractContextManager[None]:
        """A `with` block in which ops take their forms for this step."""
        gpu, axes = self.placement.gpu, self.placement.model_axes
        return context.changed(gpu=gpu, optimistic=self.optimistic, model_axes=axes)

    def __call__(
        self, moving: Moving, fixed: Fixed, batch: Batch, runs: Array | bool = True
    ) -> tuple[Moving, Measures, Array]:
        """The new state, the batch's measures, and whether the step was sound.

        Unless it `runs`, a checked step counts as not sound, and so changes nothing.
        """
        new, outcomes = moving, []
        with self.tracing():
            for phase in self.phases:
                outcomes.append(self.run_if_due(phase, new, fixed, batch, runs))
                new = outcomes[-1].moving
        sound = jnp.stack([each.sound for each in outcomes]).all() & runs
        if self.checked and len(self.phases) > 1:  # A later phase may have failed.
            new = select(sound, new, moving)
        if (scale := moving.loss_scale) is not None:
            overflowed = jnp.stack([each.overflowed for each in outcomes]).any()
            new = new._replace(loss_scale=select(sound, scale.after(overflowed), scale))
        new = new._replace(step=moving.step + (sound if self.checked else 1))
        return new, Measures.joined(each.measures for each in outcomes), sound

    def run_if_due(
        self, phase: Phase, moving: Moving, fixed: Fixed, batch: Batch, runs: Array | bool = True
    ) -> Outcome:
        if phase.every == 1:
            return self._run(phase, moving, fixed, batch, runs)
        # Under jit it is traced once.
        run = jax.jit(lambda moving: self._run(phase, moving, fixed, batch, runs))
        blank = jax.eval_shape(run, moving).measures.skipped()

        def skip(moving: Moving) -> Outcome:
            return Outcome(moving, blank, jnp.asarray(True), jnp.asarray(False))

        return lax.cond(moving.step % phase.every == 0, run, skip, moving)

    def _run(
        self, phase: Phase, moving: Moving, fixed: Fixed, batch: Batch, runs: Array | bool
    ) -> Outcome:
        found = self._gradients(phase, moving, fixed, batch).only_if(runs)
        new, finite = self._updated(phase, moving, found)
        kept = found.usable & finite if self.checked else True
        new = new._replace(buffers=select(kept, moving.buffers | found.written, moving.buffers))
        return Outcome(new, found.measures, found.sound & finite, ~found.usable)

    def _gradients(self, phase: Phase, moving: Moving, fixed: Fixed, batch: Batch) -> Gradients:
        state, old = self.pass_state(phase, moving, fixed), self._learned(phase, moving)
        pending = self.own(phase, moving.pending)
        if moving.loss_scale is not None:
            found = scaled_gradients(phase, state, old.weights, batch, moving.loss_scale)
        else:
            found = gradients(phase, state, old.weights, batch)
            if pending or not shows_bad_gradients(phase.optimizer.traced(*old[:2]), old.weights):
                found = found.only_if(all_finite(found.grads))
        if pending is None:
            return found
        return found.only_if(pending.agrees_with(found.measures.scalars[phase.name]))

    def _updated(self, phase: Phase, moving: Moving, found: Gradients) -> tuple[Moving, Array]:
        """The state after the gradients are applied or accumulated, and whether it is finite."""
        loss, pending = found.measures.scalars[phase.name], self.own(phase, moving.pending)
        if pending is None:
            applies = found.usable if self.checked or moving.loss_scale else True
            update, old = self._update(phase, moving), self._learned(phase, moving)
            new, finite = update(
                old, lambda: found.grads, found.ids, loss.value, found.value_fn, applies
            )
            return self._with_learned(phase, moving, new), finite
        added = pending.plus(found.grads, found.ids, found.measures, loss)
        due = found.usable & (added.batches >= self.accumulate)
        after, added, finite = self._flushed(phase, moving, added, due)
        kept = select(found.usable & finite, added, pending)
        return after._replace(pending=self.with_own(phase, moving.pending, kept)), finite

    def flush(self, moving: Moving) -> tuple[Moving, Array]:
        """An update from the gradients accumulated so far, and whether it stayed finite."""
        sound = jnp.asarray(True)
        for phase in self.phases:
            pending = self.own(phase, moving.pending)
            new, left, finite = self._flushed(phase, moving, pending, sound & (pending.batches > 0))
            moving = new._replace(pending=self.with_own(phase, moving.pending, left))
            sound &= finite
        return moving, sound

    def _flushed(
        self, phase: Phase, moving: Moving, pending: Pending, due: Array
    ) -> tuple[Moving, Pending, Array]:
        update, old = self._update(phase, moving), self._learned(phase, moving)
        _, ids, loss = pending.mean(old.weights)
        new, finite = update(
            old, lambda: pending.mean(old.weights)[0], ids, loss, _no_value_fn, due, seldom=True
        )
        left = select(due & finite, pending.emptied(), pending)
        return self._with_learned(phase, moving, new), left, finite

    def _update(self, phase: Phase, moving: Moving) -> Update:
        decay: Array | float | None = self.ema
        if self.ema is not None and self.ema_warmup:
            updates = moving.step // (self.accumulate * phase.every)
            decay = jnp.minimum(self.ema, (1 + updates) / (10 + updates))
        late, on_gpu = self.own(phase, moving.late), self.placement.gpu is not None
        return Update(phase.optimizer, late, decay, self.checked, on_gpu, self.optimistic)

    # A phase's part of the state

    def pass_state(self, phase: Phase, moving: Moving, fixed: Fixed) -> PassState:
        key = jax.random.fold_in(fixed.key, moving.step)
        mode = Mode(training=True, compute_dtype=self.compute_dtype)
        return PassState(params_of(moving, fixed), self.key_of(phase, key), moving.step, {}, mode)

    def key_of(self, phase: Phase, key: Array) -> Array:
        number = _FIRST_PHASE_KEY + self.phases.index(phase)
        return jax.random.fold_in(key, number) if self.by_phase else key

    def for_each(self, make: Callable[[Phase], Any]) -> Any:
        """A field of the state, of which each phase has its own."""
        return {p.name: make(p) for p in self.phases} if self.by_phase else make(self.phases[0])

    def own(self, phase: Phase, field: Any) -> Any:
        return field[phase.name] if self.by_phase and field is not None else field

    def with_own(self, phase: Phase, field: Any, new: Any) -> Any:
        return field | {phase.name: new} if self.by_phase else new

    def _learned(self, phase: Phase, moving: Moving) -> Learned:
        ema = None if moving.ema is None else phase.weights_of(moving.ema)
        return Learned(phase.weights_of(moving.weights), self.own(phase, moving.opt_state), ema)

    def _with_learned(self, phase: Phase, moving: Moving, new: Learned) -> Moving:
        return moving._replace(
            weights=moving.weights.with_arrays(new.weights.arrays()),
            opt_state=self.with_own(phase, moving.opt_state, new.opt_state),
            ema=moving.ema and new.ema and moving.ema.with_arrays(new.ema.arrays()),
        )

    def new_opt_state(self, weights: Registry) -> OptState:
        return self.for_each(lambda phase: phase.optimizer.init(phase.weights_of(weights)))

    def started(self, moving: Moving) -> Moving:
        """The state before the first step, from the weights and Buffers of `moving`."""

        def pending(phase: Phase) -> Pending:
            return Pending.start(phase.weights_of(moving.weights), self.accumulate)

        return moving._replace(
            opt_state=self.new_opt_state(moving.weights),
            ema=None if self.ema is None else moving.weights,
            pending=self.for_each(pending) if self.accumulate > 1 else None,
            loss_scale=LossScale.start() if self.compute_dtype == "float16" else None,
            late=self.for_each(lambda _: {}),
        )


def _no_value_fn(*args: object, **kwargs: object) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )
