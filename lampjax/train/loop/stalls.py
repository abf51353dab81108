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
#: After so many, it looks only now and then, since a short epoch takes no longer than a look.
_EARLY_ROUNDS = 16
_NAMES_SHOWN = 8
_SAMPLED = 4096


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
    """`start` are the caller's weights, unless those were donated.

    `reported` has the entries that a Trainer has named.
    """

    def __init__(
        self, start: Registry | None, record: Record, training: Training, reported: set[str]
    ) -> None:
        self._start, self._record, self._training, self._reported = (
            start,
            record,
            training,
            reported,
        )

    def on_start(self, run: Run) -> None:
        self._since = self._began = run.step
        self._sample: jax.Array | None = _sample(self._training.state.weights)

    def on_progress(self, run: Run) -> None:
        alone = self._training.placement.processes.count == 1
        if alone and run.step - self._began >= _ENOUGH_STEPS:
            self._report_unused()

    def _report_unused(self) -> None:
        training = self._training
        report_unused(training.state.weights, training.loops.traces.values(), self._reported)

    def on_epoch(self, run: Run) -> None:
        is_early = run.history.epochs <= _EARLY_ROUNDS
        if not (is_early or run.is_done or run.step - self._since >= _ENOUGH_STEPS):
            return
        self._report_unused()
        if self._sample is None or not self._has_updates(run):
            return
        state, first = self._training.state, self._since
        before, self._sample, self._since = self._sample, _sample(state.weights), run.step
        if int(before) != int(self._sample):
            return
        self._sample = None
        # Until the sample has moved once, it may just have missed the weights that do.
        if self._start is None and first == self._began:
            self._sample = before
        elif first > self._began or _are_equal(self._start, state.weights):
            cause = "The learning rate is 0, or too small to count, or the gradients are 0."
            if state.loss_scale is not None and state.loss_scale.skipped > 0:
                cause = (
                    f"So far {state.loss_scale.skipped} steps overflowed float16 and were skipped."
                )
            warnings.warn(f"no weight moved from step {first} to {run.step}. {cause}", stacklevel=2)

    def _has_updates(self, run: Run) -> bool:
        """A lone one may begin a warm-up from 0, so it counts only if it is the whole run."""
        step, steps = self._training.step, run.step - self._since
        if steps > step.accumulate * max(phase.every for phase in step.phases):
            return True
        is_epoch = not self._record.position and steps >= (self._training.feed.source.length or 1)
        return is_epoch and run.is_done and self._since == self._began


@jax.jit
def _sample(weights: Registry) -> jax.Array:
    """A checksum of some thousands of elements from all over each weight."""

    def spread(x: jax.Array) -> jax.Array:
        most = round(_SAMPLED ** (1 / max(1, x.ndim)))
        return lax.slice(x, [0] * x.ndim, x.shape, [max(1, n // most) for n in x.shape]).ravel()

    values = jnp.concatenate([spread(x).real for x in weights.arrays().values()])
    words = lax.bitcast_convert_type(values, jnp.uint32)
    # Mixed, since equal steps up and down would cancel in a plain sum.
    return jnp.sum((words ^ (words >> 13)) * (words | 1), dtype=jnp.uint32)


@jax.jit
def _are_equal(a: Registry, b: Registry) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()
