"""The Runner of training steps, and how it keeps a bad step or a failed device from the state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from lampjax.core.tracing.outline import Outline
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.compiled import Loop, Report
from lampjax.train.loop.failures import bad_flush, bad_step
from lampjax.train.loop.feed import Feed
from lampjax.train.loop.record import Record
from lampjax.train.loop.runner import Runner
from lampjax.train.loop.signals import Signals
from lampjax.train.memory import bytes_in, is_large
from lampjax.train.optim import sparse
from lampjax.train.placement import Placement
from lampjax.train.processes import shared
from lampjax.train.programs import Programs, Signature
from lampjax.train.state import Fixed, Moving, TrainState, joined
from lampjax.train.step.finite import all_finite, learned
from lampjax.train.step.gradients import looked_up
from lampjax.train.step.preview import Preview, preview
from lampjax.train.step.step import Step

#: A copy of the state is worth making for each call that has a step for so many of its bytes.
_SPARE_BYTES_A_STEP = 2**16
_LEAST_SPARE_BYTES = 2**22


def optimizer_outlines(step: Step, moving: Moving) -> list[Outline]:
    return [
        phase.optimizer.outline(phase.weights_of(moving.weights), step.own(phase, moving.opt_state))
        for phase in step.phases
    ]


def preview_step(
    step: Step, moving: Moving, fixed: Fixed, signature: Signature, placement: Placement
) -> Preview:
    moving = moving._replace(opt_state=None, ema=None, pending=None)
    with step.tracing():
        batch = signature.whole_batch(placement)
        return preview(step.phases, step.pass_state, (moving, fixed), batch)


def room_maker(
    step: Step, moving: Moving, fixed: Fixed, signature: Signature, placement: Placement
) -> Callable[[Moving], Moving]:
    """A function that gives a state space to accumulate the sparse gradients of such a batch."""
    if moving.pending is None or not sparse.tables(moving.weights):
        return lambda moving: moving

    def ids(moving: Moving, fixed: Fixed, batch: Any) -> dict[str, sparse.Ids]:
        return {
            p.name: looked_up(
                p, step.pass_state(p, moving, fixed), p.weights_of(moving.weights), batch
            )
            for p in step.phases
        }

    counts = jax.tree.map(len, jax.eval_shape(ids, moving, fixed, signature.whole_batch(placement)))

    def with_room(moving: Moving) -> Moving:
        pending = step.for_each(lambda p: step.own(p, moving.pending).with_room(counts[p.name]))
        return moving._replace(pending=placement.put(pending))

    return with_room


def _stayed_finite(moving: Moving) -> Array:
    return all_finite(learned(moving.weights, moving.opt_state))


class Training(Runner[Moving, Fixed]):
    def __init__(
        self,
        step: Step,
        moving: Moving,
        fixed: Fixed,
        feed: Feed,
        placement: Placement,
        programs: Programs,
        signals: Signals,
        record: Record,
    ) -> None:
        # Checking each update can cost a third of a small model's step. Keeping a copy of the state
        # for the length of a call costs next to nothing, if it is small and a call has many steps.
        self.rewinds = not (
            placement.gpu is not None
            or moving.pending is not None
            or moving.loss_scale is not None
            or is_large(moving)
            or sparse.tables(moving.weights)
            or feed.source.is_padded
        )
        self.step, self._record, self._programs = step.on(placement), record, programs
        self.optimizers = optimizer_outlines(step, moving)
        self._setting = (self.rewinds, *(x.key for x in self.optimizers))
        super().__init__(moving, fixed, feed, placement, programs, self._setting, signals)
        self._room: dict[Signature, Callable[[Moving], Moving]] = {}

    def preview(self, signature: Signature) -> Preview:
        step = self.step.on(self.placement, optimistic=True)
        return preview_step(step, self.state, self.fixed, signature, self.placement)

    def compile(self, preview: Preview, optimistic: bool) -> Loop:
        step = dataclasses.replace(
            self.step.on(self.placement, optimistic), checked=not self.rewinds
        )
        check = _stayed_finite if self.rewinds else None
        return Loop(functools.partial(step), preview, self.placement, check)

    def with_room(self, signature: Signature) -> Moving:
        if signature not in self._room:
            self._room[signature] = room_maker(
                self.step, self.state, self.fixed, signature, self.placement
            )
        return self._room[signature](self.state)

    def before_call(self, chunk: Chunk, loop: Loop) -> Moving | None:
        self.state = self.with_room(chunk.signature)
        if self.rewinds:
            return self.placement.copy(self.state)
        is_cheap = bytes_in(self.state) <= _LEAST_SPARE_BYTES + _SPARE_BYTES_A_STEP * chunk.count
        # Memory runs out in a program's first call, if it ever does.
        is_new = not (loop.has_run or is_large(self.state))
        return self.placement.copy(self.state) if is_cheap or is_new else None

    def account(self, report: Report, steps: int, preview: Preview) -> None:
        self._record.add_steps(report, steps, preview)

    def explain(self, chunk: Chunk) -> Exception:
        record = self._record
        record.met_bad_batch = True
        place = f"step {record.step} (epoch {record.epoch}, batch {record.position})"
        batch, rows = chunk.first_batch(), chunk.first_rows()
        return bad_step(place, self.step, self.state, self.fixed, batch, self.placement, rows)

    def train_state(self, copy: bool = False) -> TrainState:
        """The state so far. Unless it is a `copy`, the next step invalidates it."""
        record, length = self._record, self.feed.source.length or 0
        position = (record.position, length) if record.position else (0, 0)
        moving = self.placement.copy(self.state) if copy else self.state
        return joined(moving, self.fixed, record.epoch, position)

    def end_epoch(self) -> None:
        if self.state.pending is not None:
            self._flush()
        self._record.epoch, self._record.position = self._record.epoch + 1, 0

    def _flush(self) -> None:
        """Makes an update from the gradients that an epoch has left over."""
        step, placement = self.step, self.placement

        def flush(moving: Moving) -> tuple[Moving, Array]:
            moving, finite = step.flush(moving)
            return placement.constrain(moving), placement.share(finite)

        key = ("flush", self._setting, placement)
        self.state, finite = self._programs.get(key, lambda: jax.jit(flush, donate_argnums=0))(
            self.state
        )
        if not finite:
            raise shared(bad_flush(f"the end of epoch {self._record.epoch}", step, self.state))
