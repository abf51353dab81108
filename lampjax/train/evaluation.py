"""The loss and its metrics over a whole data set, in inference mode."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.metrics.metric import Value
from lampjax.train import failures, global_rng
from lampjax.train.chunks import Chunk
from lampjax.train.loader import Loader
from lampjax.train.processes import synchronized
from lampjax.train.programs import ProgramCache
from lampjax.train.record import Totals, check_same_measures
from lampjax.train.runner import FailedStep, Report, Runner
from lampjax.train.signals import Signals
from lampjax.train.step.batch_weights import ambiguous_weight_error
from lampjax.train.step.step import EvaluationInputs, EvaluationStep, TrainingStep
from lampjax.train.step.traced_step import TracedStep


class Evaluation:
    """Evaluates one data set. It can be rerun for any weights with the shapes of `like`."""

    def __init__(
        self, step: TrainingStep, like: EvaluationInputs, loader: Loader, cache: ProgramCache
    ) -> None:
        self._step, self.loader = EvaluationStep(step), loader
        no_signals = Signals(loader.placement.processes)
        self._runner = Runner(self._step, _first_index(), like, loader, cache, no_signals)
        self.programs = self._runner.programs
        self._runs, self._is_at_start = 0, True
        loader.seek(0)

    def check(self) -> TracedStep:
        """Traces the loss on the first batch, or on each batch of a list, to raise errors early."""
        loader = self.loader
        try:
            for batch in loader.batches if isinstance(loader.batches, list | tuple) else ():
                self.programs.traced(loader.converted(batch).signature)
            # A resumed run repeats this check, so the check must not advance the global random
            # generators that training draws from.
            is_read_again = not (loader.is_in_memory or loader.is_one_shot)
            with global_rng.preserved() if is_read_again else contextlib.nullcontext():
                first = self._trace_first_batch(1)
        except Exception as error:
            error.add_note(f"while checking {loader.name}, before training")
            raise
        self._is_at_start = not loader.uses_global_rng
        return first

    def scores(self, inputs: EvaluationInputs) -> dict[str, Value]:
        """Runs over all the batches, and returns the value of each metric."""
        runner, totals = self._runner, Totals()
        first = self._trace_first_batch(runner.steps_per_call)

        def add(chunk: Chunk, report: Report, traced: TracedStep) -> None:
            check_same_measures(first, traced)
            totals.add(report, chunk.count, traced)

        self._runs, self._is_at_start = self._runs + 1, False
        runner.state, runner.frozen = self.loader.placement.put((_first_index(), inputs))
        try:
            runner.run(add)
        except FailedStep as bad:
            where = f"batch {totals.steps} of {self.loader.name}"
            arguments = self._step, totals.steps, runner.frozen, bad.chunk, self.loader.placement
            raise synchronized(failures.evaluation_error(where, *arguments)) from None
        if name := totals.ambiguously_weighted():
            raise synchronized(ambiguous_weight_error(name))
        return totals.values(first)

    def _trace_first_batch(self, batches_to_read: int) -> TracedStep:
        if not self._is_at_start:
            self.loader.seek(0)
        if (chunk := self.loader.peek(batches_to_read)) is None:
            raise self.loader.empty_error(again=self._runs > 0)
        return self.programs.traced(chunk.signature)


def _first_index() -> jax.Array:
    """The initial state of an EvaluationStep, which counts batches."""
    return jnp.asarray(np.int32(0))
