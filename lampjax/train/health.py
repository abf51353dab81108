"""Detects runs that do not train as intended: weights that never move, or a loss that changed."""

import functools
import time
import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lampjax.core.shapes import Shape
from lampjax.params import Registry
from lampjax.train.processes import Processes, synchronized
from lampjax.train.programs import ProgramsByShape
from lampjax.train.record import FitRecord
from lampjax.train.runner import Runner
from lampjax.train.step.step import TrainingStep
from lampjax.train.step.traced_step import TracedStep

#: An epoch may take hours, so unused weights are reported after this many steps at the latest. By
#: then the run has seen enough kinds of batch.
_ENOUGH_STEPS = 1000
#: After this many rounds, the weights are sampled only every `_ENOUGH_STEPS` steps, because taking
#: a sample can cost as much as a short epoch.
_EARLY_ROUNDS = 16
_NAMES_SHOWN = 8
_SAMPLED = 4096
#: The time budget for retracing the loss: `_TRACING_SECONDS`, plus the fraction `_TRACING_SHARE` of
#: the time that `fit` has run.
_TRACING_SECONDS, _TRACING_SHARE = 0.02, 0.05


def report_unused(weights: Registry, traces: Iterable[TracedStep], reported: set[str]) -> None:
    """Warns of weights that get no gradient in any trace, and adds their names to `reported`."""
    known = reported.union(*(traced.with_gradients for traced in traces))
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


class LossChangeDetector:
    """Raises if a callback has changed something that the loss reads, such as a global.

    The compiled step would ignore the change. It is detected by tracing the loss again.
    """

    def __init__(
        self, programs: Sequence[ProgramsByShape[TracedStep, Any]], processes: Processes
    ) -> None:
        self._programs, self._processes = programs, processes
        self._began, self._seconds_tracing = time.monotonic(), 0.0
        #: The step at which a callback first ran since the last check. None if none has run.
        self._unchecked_from: int | None = None

    def note_callback(self, step: int) -> None:
        if self._unchecked_from is None:
            self._unchecked_from = step

    def check(self, step: int, is_last: bool) -> None:
        """Checks for a change if the time budget allows, and always after the last step."""
        if self._unchecked_from is None or (is_last and self._unchecked_from == step):
            return
        now = time.monotonic()
        has_time = self._seconds_tracing < _TRACING_SECONDS + _TRACING_SHARE * (now - self._began)
        if not self._processes.in_any(is_last or has_time):
            return
        if self._processes.in_any(any(each.has_changed() for each in self._programs)):
            raise synchronized(
                ValueError(
                    "a callback changed something that the loss or the optimizer reads, at step "
                    f"{self._unchecked_from} or later, but compiled steps keep the value that they "
                    "first saw. Compute it from params.step or an optax schedule, put it in the "
                    "batch, or call fit once for each value."
                )
            )
        self._unchecked_from = None
        self._seconds_tracing += time.monotonic() - now


class StallDetector:
    """Warns once about weights with no gradient, and once about an epoch in which no weight moved.

    `start` has the initial weights, or is None if they were donated. `reported` has the names of
    the unused entries that this Trainer has already warned about.
    """

    def __init__(
        self,
        step: TrainingStep,
        start: Registry | None,
        runner: Runner,
        first_step: int,
        reported: set[str],
    ) -> None:
        self._start, self._runner, self._reported = start, runner, reported
        self._steps_per_update = step.accumulate * max(phase.every for phase in step.phases)
        self._first_step = self._sampled_at = first_step
        #: A checksum of the weights at step `_sampled_at`. It is None once the check has ended.
        self._sample: jax.Array | int | None = _sample(runner.state.weights)

    def during_steps(self, record: FitRecord) -> None:
        is_alone = self._runner.loader.placement.processes.count == 1
        if is_alone and record.step - self._first_step >= _ENOUGH_STEPS:
            self._report_unused()

    def _report_unused(self) -> None:
        runner = self._runner
        report_unused(runner.state.weights, runner.programs.traces.values(), self._reported)

    def after_epoch(self, record: FitRecord, is_last: bool) -> None:
        since, state = self._sampled_at, self._runner.state
        is_time = record.history.epochs <= _EARLY_ROUNDS or record.step - since >= _ENOUGH_STEPS
        if record.step == since or not (is_time or is_last):
            return
        self._report_unused()
        # A single update is not enough to expect the weights to move, because a warm-up starts at a
        # learning rate of 0. The exception is a run that consists of one epoch, which is always
        # checked.
        is_epoch = not record.position and record.step - since >= (self._runner.loader.length or 1)
        is_whole_run = is_last and is_epoch and since == self._first_step
        if self._sample is None or not (
            record.step - since > self._steps_per_update or is_whole_run
        ):
            return
        before, self._sample, self._sampled_at = self._sample, _sample(state.weights), record.step
        if int(before) != int(self._sample):
            return
        # If the checksum has never changed, the sample may just miss the elements that move. Only a
        # full comparison with the initial weights can tell.
        if since == self._first_step and self._start is None:
            return
        self._sample = None
        if since > self._first_step or _are_equal(self._start, state.weights):
            cause = "The learning rate is 0, or too small to count, or the gradients are 0."
            if state.loss_scale is not None and (skipped := int(state.loss_scale.skipped)):
                cause = f"So far {skipped} steps overflowed float16 and were skipped."
            message = f"no weight moved from step {since} to {record.step}. {cause}"
            warnings.warn(message, stacklevel=2)


def _sample(weights: Registry) -> jax.Array | int:
    """A checksum of a few thousand elements, spread evenly over each weight."""
    arrays = [*weights.arrays().values()]
    if not all(map(_is_in_host_memory, arrays)):
        return _sample_on_devices(arrays)
    checksum = 0
    for x in arrays:  # NumPy reads CPU arrays in place, and needs no compilation.
        checksum = zlib.crc32(np.asarray(x)[_spread(x.shape)].tobytes(), checksum)
    return checksum


def _is_in_host_memory(x: Any) -> bool:
    return [device.platform for device in x.sharding.device_set] == ["cpu"]


@functools.lru_cache(maxsize=1024)
def _spread(shape: Shape) -> tuple[slice, ...]:
    most = round(_SAMPLED ** (1 / max(1, len(shape))))
    return tuple(slice(None, None, max(1, length // most)) for length in shape)


@jax.jit
def _sample_on_devices(arrays: list[jax.Array]) -> jax.Array:
    def spread(x: jax.Array) -> jax.Array:
        return lax.slice(x, [0] * x.ndim, x.shape, [each.step for each in _spread(x.shape)])

    values = jnp.concatenate([spread(x).ravel().real for x in arrays])
    words = lax.bitcast_convert_type(values, jnp.uint32)
    # Mix the bits first, because in a plain sum one weight's increase could cancel another weight's
    # equal decrease.
    return jnp.sum((words ^ (words >> 13)) * (words | 1), dtype=jnp.uint32)


@jax.jit
def _are_equal(a: Registry, b: Registry) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()
