"""Rounds: after each, the History gets the training measures and those of the validation data."""

import jax

from lampjax.metrics.metric import Value
from lampjax.train.loop.callback import Callback, Run
from lampjax.train.loop.evaluate import Evaluated, Evaluation
from lampjax.train.loop.record import Record
from lampjax.train.loop.signals import Signals
from lampjax.train.loop.totals import Totals
from lampjax.train.loop.training import Training
from lampjax.train.optim.states import evaluation_point
from lampjax.train.state import Fixed, Moving, params_of

_VALIDATION_KEY = 2**32 - 1  # No step has this number.


def evaluated(moving: Moving, fixed: Fixed) -> Evaluated:
    params = evaluation_point(moving.opt_state, params_of(moving, fixed))
    return Evaluated(params, jax.random.fold_in(fixed.key, _VALIDATION_KEY), moving.step)


class Rounds(Callback):
    def __init__(
        self,
        every: int | None,
        record: Record,
        training: Training,
        validation: Evaluation | None,
        signals: Signals,
    ) -> None:
        self.every, self._record, self._signals = every, record, signals
        self._training, self._validation = training, validation

    def on_start(self, run: Run) -> None:
        run.history.unit = "epoch" if self.every is None else "round"

    def on_epoch(self, run: Run) -> None:
        if self.every is None:
            self.on_steps(run)

    def on_steps(self, run: Run) -> None:
        record, training = self._record, self._training
        if not record.totals.steps:
            return
        scores: dict[str, Value] = record.totals.finished(
            next(iter(training.loops.traces.values()))
        )
        if self._validation is not None:
            found = self._validation.scores(evaluated(training.state, training.fixed))
            scores |= {f"val_{name}": value for name, value in found.items()}
        with self._signals.held():
            record.history.add_epoch(scores, record.step)
            record.totals = Totals()
