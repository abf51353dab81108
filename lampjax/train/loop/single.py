"""`Trainer.step`: one step a call, for a loop of the user's own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.sharding import shapes_of
from lampjax.core.storage import wrap
from lampjax.core.tuning import TunedJit, is_outside_transforms
from lampjax.train.loop.chunks import as_batch
from lampjax.train.loop.failures import bad_step
from lampjax.train.loop.stalls import report_unused
from lampjax.train.loop.training import optimizer_outlines, preview_step, room_maker
from lampjax.train.placement import Placement
from lampjax.train.programs import ByShape, Programs, Signature
from lampjax.train.state import Fixed, Moving, TrainState, joined, split
from lampjax.train.step.measures import Batch
from lampjax.train.step.preview import Preview
from lampjax.train.step.step import Step

#: The new state, the phases' losses, and whether the step was sound.
_Outcome = tuple[Moving, Any, Array]
#: It also takes whether to be optimistic.
_Compiled = Callable[[Moving, Fixed, Batch, bool], _Outcome]


def one_step(step: Step, moving: Moving, fixed: Fixed, batch: Batch) -> _Outcome:
    moving, measures, sound = step(moving, fixed, batch)
    values = step.for_each(lambda p: jnp.where(sound, measures.scalars[p.name].value, jnp.nan))
    return step.placement.constrain(moving), *step.placement.share((values, sound))


class SingleSteps:
    """It traces the loss once for each shape, and again after `forget`."""

    def __init__(self, step: Step, programs: Programs, reported: set[str]) -> None:
        self._step, self._programs, self._reported = step, programs, reported
        self._known: dict[object, ByShape[Preview, _Compiled]] = {}

    def forget(self) -> None:
        self._known.clear()

    def __call__(
        self, state: TrainState, given: Batch, placement: Placement, donate: bool
    ) -> tuple[TrainState, Any]:
        batch, (moving, fixed) = as_batch(given), placement.put(split(state))
        signature = Signature.of(batch)
        placement.processes.agree("the batch's shapes", signature)
        key = (jax.tree.structure(state.params), placement, donate)
        if key not in self._known:
            self._known[key] = self._by_shape(moving, fixed, placement, donate)
        compiled = self._known[key].program(signature)
        placed = jax.tree.map(placement.batch, batch)
        # Under a transform, nobody could look at the outcome and try again.
        optimistic = placement.gpu is not None and is_outside_transforms()
        after, values, sound = compiled(moving, fixed, placed, optimistic)
        if optimistic and not np.asarray(sound):
            after, values, sound = compiled(after, fixed, placed, False)
        new = joined(after, fixed, state.epoch, state.position)
        if not isinstance(sound, jax.core.Tracer) and not np.asarray(sound):
            error = bad_step(f"step {after.step}", self._step, after, fixed, batch, placement)
            vars(error).update(state=new if donate else state)
            raise error
        return new, jax.tree.map(wrap, values)

    def _by_shape(
        self, moving: Moving, fixed: Fixed, placement: Placement, donate: bool
    ) -> ByShape[Preview, _Compiled]:
        step, reported = self._step, self._reported
        moving, fixed = shapes_of((moving, fixed))

        def trace(signature: Signature) -> Preview:
            preview = preview_step(step.on(placement, True), moving, fixed, signature, placement)
            report_unused(moving.weights, [preview], reported)
            return preview

        def build(signature: Signature, _: Preview) -> _Compiled:
            def run(moving: Moving, fixed: Fixed, batch: Batch, optimistic: bool) -> _Outcome:
                return one_step(step.on(placement, optimistic), moving, fixed, batch)

            with_room = room_maker(step, moving, fixed, signature, placement)
            compiled = TunedJit(run, donate_argnums=(0,) * donate, static_argnums=3)
            return lambda moving, *others: compiled(with_room(moving), *others)

        optimizers = optimizer_outlines(step, moving)
        setting = ("single", *(x.key for x in optimizers), placement, donate)
        return ByShape(self._programs, setting, trace, build)
