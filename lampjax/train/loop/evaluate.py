"""The loss and its metrics over batches, in inference mode."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import with_faults
from lampjax.metrics.metric import Value
from lampjax.params import Registry
from lampjax.params.scope import Mode, PassState
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.compiled import Loop, Report
from lampjax.train.loop.failures import bad_pass, unexplained
from lampjax.train.loop.feed import Feed
from lampjax.train.loop.runner import Runner
from lampjax.train.loop.signals import Signals
from lampjax.train.loop.totals import Totals
from lampjax.train.phase import Phase
from lampjax.train.placement import Placement
from lampjax.train.processes import shared
from lampjax.train.programs import Programs, Signature
from lampjax.train.step.measures import Batch, Measures, measure
from lampjax.train.step.preview import Preview, preview
from lampjax.train.step.step import Step
from lampjax.train.step.weighing import uneven


class Evaluated(NamedTuple):
    params: Registry
    key: Array | None
    #: What the loss reads as `params.step`.
    step: Array


def _pass_state(step: Step, phase: Phase, index: Array | int, fixed: Evaluated) -> PassState:
    key = None if fixed.key is None else step.key_of(phase, jax.random.fold_in(fixed.key, index))
    return PassState(fixed.params, key, fixed.step, {}, Mode(False, step.compute_dtype))


def _one_batch(
    step: Step, index: Array, fixed: Evaluated, batch: Batch, runs: Array | bool = True
) -> tuple[Array, Measures, Array]:
    def run() -> Measures:
        states = {phase: _pass_state(step, phase, index, fixed) for phase in step.phases}
        return Measures.joined(measure(phase, state, batch)[0] for phase, state in states.items())

    with step.tracing():
        measures, faults = with_faults(run)
    sound = jnp.stack([measures.is_sound(phase.name) for phase in step.phases]).all()
    sound &= ~faults.any() & runs
    return index + sound, measures, sound


class Evaluation(Runner[Array, Evaluated]):
    """Its state is the number of the batch. It may be run again, for other weights."""

    def __init__(
        self, step: Step, fixed: Evaluated, feed: Feed, placement: Placement, programs: Programs
    ) -> None:
        signals = Signals(placement.processes)
        super().__init__(fixed.step, fixed, feed, placement, programs, (), signals)
        self._step, self._totals, self._runs = step, Totals(), 0
        feed.seek(0)

    def preview(self, signature: Signature) -> Preview:
        states, batch = (
            functools.partial(_pass_state, self._step),
            signature.whole_batch(self.placement),
        )
        with self._step.on(self.placement, optimistic=True).tracing():
            return preview(self._step.phases, states, (0, self.fixed), batch)

    def compile(self, preview: Preview, optimistic: bool) -> Loop:
        step = self._step.on(self.placement, optimistic)
        return Loop(functools.partial(_one_batch, step), preview, self.placement)

    def _first(self) -> Preview:
        if (chunk := self.feed.peek(self.steps_a_call)) is None:
            raise self.feed.source.empty_error(again=self._runs > 0)
        return self.loops.traced(chunk.signature)

    def check(self) -> Preview:
        """Traces the loss on the first batch, and on all of a list, so that a mistake shows now."""
        source = self.feed.source
        try:
            for batch in source.batches if isinstance(source.batches, list | tuple) else ():
                self.loops.traced(source.converted(batch).signature)
            return self._first()
        except Exception as error:
            error.add_note(f"while checking {source.name}, before training")
            raise

    def scores(self, fixed: Evaluated) -> dict[str, Value]:
        self.state, self.fixed = self.placement.put((jnp.asarray(np.int32(0)), fixed))
        if self._runs:
            self.feed.seek(0)
        first, self._totals = self._first(), Totals()
        self._runs += 1
        self.run()
        if name := self._totals.uneven():
            raise shared(uneven(name))
        return self._totals.finished(first)

    def account(self, report: Report, steps: int, preview: Preview) -> None:
        self._totals.add(report, steps, preview)

    def explain(self, chunk: Chunk) -> Exception:
        index = self._totals.steps
        place = f"batch {index} of {self.feed.source.name}"
        for phase in self._step.phases:
            state = _pass_state(self._step, phase, index, self.fixed)
            error = bad_pass(
                place, phase, state, chunk.first_batch(), self.placement, chunk.first_rows()
            )
            if error is not None:
                return error
        return unexplained(place)
