"""The loss and its metrics over a whole data set, in inference mode."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.metrics.metric import Value
from lampjax.train import failures, generators
from lampjax.train.chunks import Chunk
from lampjax.train.loader import Loader
from lampjax.train.processes import shared
from lampjax.train.programs import ProgramCache
from lampjax.train.record import Totals, check_same_measures
from lampjax.train.runner import Report, Runner, UnsoundStep
from lampjax.train.signals import Signals
from lampjax.train.step.preview import Preview
from lampjax.train.step.step import EvaluationInputs, EvaluationStep, Step
from lampjax.train.step.weighing import uneven


class Evaluation:
    """It may be run again for other weights, which have the shapes of those in `like`."""

    def __init__(
        self, step: Step, like: EvaluationInputs, loader: Loader, cache: ProgramCache
    ) -> None:
        self._step, self.loader = EvaluationStep(step), loader
        no_signals = Signals(loader.placement.processes)
        self._runner = Runner(self._step, _first_index(), like, loader, cache, no_signals)
        self.programs = self._runner.programs
        self._runs, self._is_at_top = 0, True
        loader.seek(0)

    def check(self) -> Preview:
        """Traces the loss on the first batch, and on all of a list, so that a mistake shows now."""
        loader = self.loader
        try:
            for batch in loader.batches if isinstance(loader.batches, list | tuple) else ():
                self.programs.traced(loader.converted(batch).signature)
            # A resumed run checks again, so the check must not change what training then draws.
            is_read_again = not (loader.is_in_memory or loader.is_one_shot)
            with generators.rewound() if is_read_again else contextlib.nullcontext():
                first = self._first_preview(1)
        except Exception as error:
            error.add_note(f"while checking {loader.name}, before training")
            raise
        self._is_at_top = not loader.draws
        return first

    def scores(self, inputs: EvaluationInputs) -> dict[str, Value]:
        runner, totals = self._runner, Totals()
        first = self._first_preview(runner.steps_a_call)

        def add(chunk: Chunk, report: Report, preview: Preview) -> None:
            check_same_measures(first, preview)
            totals.add(report, chunk.count, preview)

        self._runs, self._is_at_top = self._runs + 1, False
        runner.state, runner.frozen = self.loader.placement.put((_first_index(), inputs))
        try:
            runner.run(add)
        except UnsoundStep as bad:
            place = f"batch {totals.steps} of {self.loader.name}"
            arguments = self._step, totals.steps, runner.frozen, bad.chunk, self.loader.placement
            raise shared(failures.bad_evaluation(place, *arguments)) from None
        if name := totals.unevenly_weighed():
            raise shared(uneven(name))
        return totals.values(first)

    def _first_preview(self, batches_to_read: int) -> Preview:
        if not self._is_at_top:
            self.loader.seek(0)
        if (chunk := self.loader.peek(batches_to_read)) is None:
            raise self.loader.empty_error(again=self._runs > 0)
        return self.programs.traced(chunk.signature)


def _first_index() -> jax.Array:
    return jnp.asarray(np.int32(0))
