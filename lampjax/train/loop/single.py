"""`Trainer.step`: one step a call, for a loop of the user's own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.sharding import shapes_of
from lampjax.core.storage import wrap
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
_Compiled = Callable[[Moving, Fixed, Batch], tuple[Moving, Any, Array]]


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
        after, values, sound = compiled(moving, fixed, jax.tree.map(placement.batch, batch))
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
            preview = preview_step(step, moving, fixed, signature, placement)
            report_unused(moving.weights, [preview], reported)
            return preview

        def build(signature: Signature, _: Preview) -> _Compiled:
            def run(moving: Moving, fixed: Fixed, batch: Batch) -> tuple[Moving, Any, Array]:
                moving, measures, sound = step(moving, fixed, batch)
                values = step.for_each(
                    lambda p: jnp.where(sound, measures.scalars[p.name].value, jnp.nan)
                )
                return placement.constrain(moving), *placement.share((values, sound))

            with_room = room_maker(step, moving, fixed, signature, placement)
            compiled = jax.jit(run, donate_argnums=(0,) * donate)
            return lambda moving, fixed, batch: compiled(with_room(moving), fixed, batch)

        optimizers = optimizer_outlines(step, moving)
        setting = ("single", *(x.key for x in optimizers), placement, donate)
        return ByShape(self._programs, setting, trace, build)
