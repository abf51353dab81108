"""Reporting, once, that training leaves some weights as they are, or all."""

import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from lampjax.params import Registry
from lampjax.train.loop.callback import Callback, Run
from lampjax.train.loop.record import Record
from lampjax.train.loop.training import Training
from lampjax.train.step.preview import Preview

#: By then it has seen enough kinds of batch, in an epoch that may take hours.
_ENOUGH_STEPS = 1000
_NAMES_SHOWN = 8


def report_unused(weights: Registry, previews: Iterable[Preview], reported: set[str]) -> None:
    known = reported.union(*(preview.reached for preview in previews))
    if unused := [name for name in weights if name not in known]:
        reported.update(unused)
        more = len(unused) - _NAMES_SHOWN
        warnings.warn(
            f"no gradient reaches {', '.join(unused[:_NAMES_SHOWN])}"
            + f" and {more} more" * (more > 0)
            + ": the loss leaves them unused, or no phase trains them. If that is meant, freeze "
            "them with params.freeze(...).",
            stacklevel=2,
        )


class Stalls(Callback):
    """`reported` has the entries that a Trainer has named already."""

    def __init__(self, record: Record, training: Training, reported: set[str]) -> None:
        self._record, self._training, self._reported = record, training, reported

    def on_start(self, run: Run) -> None:
        self._since, self._began = run.step, run.step
        self._bits: jax.Array | None = _sum_of_bits(self._training.state.weights)

    def on_progress(self, run: Run) -> None:
        if (
            run.step - self._began >= _ENOUGH_STEPS
            and self._training.placement.processes.count == 1
        ):
            self._report_unused()

    def _report_unused(self) -> None:
        training = self._training
        report_unused(training.state.weights, training.loops.traces.values(), self._reported)

    def on_epoch(self, run: Run) -> None:
        self._report_unused()
        step = self._training.step
        # One update may be the first of a warm-up from 0, so it counts only if it is the whole run.
        has_several = run.step - self._since > step.accumulate * max(p.every for p in step.phases)
        is_all = run.is_done and self._since == self._began and not self._record.position
        if self._bits is None or not (has_several or (is_all and self._has_an_epoch(run))):
            return
        before, self._bits = self._bits, _sum_of_bits(self._training.state.weights)
        first, self._since = self._since, run.step
        if int(before) == int(self._bits):
            self._bits = None
            cause = "The learning rate is 0, or too small to count, or the gradients are 0."
            if (scale := self._training.state.loss_scale) is not None and scale.skipped > 0:
                cause = f"So far {scale.skipped} steps overflowed float16 and were skipped."
            warnings.warn(
                f"no weight moved from step {first} to {run.step}. {cause}",
                stacklevel=2,
            )

    def _has_an_epoch(self, run: Run) -> bool:
        return run.step - self._began >= (self._training.feed.source.length or 1)


@jax.jit
def _sum_of_bits(weights: Registry) -> jax.Array:
    def total(x: jax.Array) -> jax.Array:
        words = lax.bitcast_convert_type(x.real, jnp.uint32)
        # Mixed, since equal steps up and down would cancel in a plain sum.
        return jnp.sum((words ^ (words >> 13)) * (words | 1), dtype=jnp.uint32)

    return jnp.stack([*map(total, weights.arrays().values())]).sum(dtype=jnp.uint32)
