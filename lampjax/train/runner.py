"""Runs steps over a Loader's chunks, in compiled calls that are dispatched asynchronously.

A step is *ok* if its indices are in range and all that it computes is finite. Each call is told
whether the call before it was ok, so after a failed step the calls already in flight do nothing.

On a GPU a branch makes the device wait for the host. So steps first run an *optimistic* program,
which leaves out the branches for rare cases and reports such a case as a failure. The Runner then
repeats that step with the *exact* program, and raises only if that fails too.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.shapes import power_of_two_within
from lampjax.core.sharding import shapes_of
from lampjax.core.tracing.jaxprs import collector_paused
from lampjax.core.types import PyTree
from lampjax.train.chunks import MOST_STEPS, BatchSignature, Chunk
from lampjax.train.loader import Loader
from lampjax.train.memory import bytes_in, is_large, release_freed_memory
from lampjax.train.optim import sparse
from lampjax.train.optim.traced import HyperparamArrays, TracedUpdate
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache, ProgramsByShape, jit_for
from lampjax.train.signals import Signals
from lampjax.train.state import TrainableState
from lampjax.train.step import guard
from lampjax.train.step.accumulate import with_pending_capacity
from lampjax.train.step.measures import Batch, Measures
from lampjax.train.step.step import EvaluationStep, TrainingStep
from lampjax.train.step.traced_step import TracedStep, trace_step

#: A number of steps that stands for all the rest of the epoch.
REST_OF_EPOCH = sys.maxsize
#: If the optimistic program fails again within this many steps, `_switch_to_exact` stays on the
#: exact program for longer.
_REPEAT_WINDOW_STEPS = 100
#: A backup counts as cheap if the state's size is at most `_CHEAP_BACKUP_BYTES`, plus
#: `_BACKUP_BYTES_PER_STEP` for each step in the compiled call.
_CHEAP_BACKUP_BYTES, _BACKUP_BYTES_PER_STEP = 2**22, 2**16
#: The most memory that the metrics' sums of one call may take.
_REPORT_BYTES = 8 * 2**20
#: A call that keeps a GPU busy for this long hides the host's time to dispatch the next call.
_GPU_SECONDS_PER_CALL = 2e-3


class Report(NamedTuple):
    """The results of one compiled call.

    `scalars` and `sums` have a row for each step. Only the first `done` rows, those of the steps
    that succeeded, are valid.
    """

    ok: Array
    done: Array
    #: Of shape (steps, scalars, 3): the fields of each `WeightedScalar`, in the order of
    #: `TracedStep.scalars`.
    scalars: Array
    #: `Measures.sums`, stacked.
    sums: dict[str, tuple[Array, list[Array]]]


class FailedStep(Exception):
    """A step failed. `chunk` holds its batch, and the Runner still has the state before it."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk


@dataclasses.dataclass
class CompiledSteps:
    """A step, compiled to run over several batches of a chunk."""

    #: `run(state, frozen, chunk_buffers, [start, count], enabled, hyperparams)` returns the new
    #: state and a Report. It donates `state`, and does nothing unless `enabled`.
    run: Callable[..., tuple[PyTree, Report]]
    most_steps: int
    has_run: bool = False


class _CallInFlight(NamedTuple):
    chunk: Chunk
    report: Report
    #: A copy of the state before the call, if one was kept.
    backup: PyTree
    was_optimistic: bool


#: A function that receives the batches of the successful steps, and their Report as NumPy arrays.
Listener = Callable[[Chunk, Report, TracedStep], None]


class Runner:
    """Runs training or evaluation steps.

    It owns `state`, which each compiled call donates and replaces. Steps only read `frozen`.
    """

    def __init__(
        self,
        step: TrainingStep | EvaluationStep,
        state: PyTree,
        frozen: PyTree,
        loader: Loader,
        cache: ProgramCache,
        signals: Signals,
    ) -> None:
        self._step, self.state, self.frozen, self.loader = step, state, frozen, loader
        self._cache, self._signals, placement = cache, signals, loader.placement
        self._placement = placement
        #: Whether steps apply their updates unchecked. A failed call is then undone from a backup.
        self._is_unguarded = isinstance(step, TrainingStep) and _is_faster_unguarded(state, loader)
        if isinstance(step, TrainingStep) and self._is_unguarded:
            step = dataclasses.replace(step, guarded=False)
        self.programs = ProgramsByShape(
            cache,
            (Runner, jax.tree.structure((state, frozen)), placement),
            functools.partial(trace_step_on, placement, step, *shapes_of((state, frozen))),
            # Neither program is traced or compiled until it is called.
            lambda traced: tuple(compile_steps(traced, placement, x) for x in (False, True)),
        )
        #: Whether the device failed while it held the only copy of the state.
        self.is_lost = False
        self._calls: collections.deque[_CallInFlight] = collections.deque()
        self._last_was_ok = self._true = placement.put(jnp.asarray(True))
        self._steps_to_dispatch, self._timing_began = 0, 0.0
        #: Three step counts: how many steps must still use the exact program, how many the last
        #: switch to that program asked for, and how many optimistic steps have succeeded since the
        #: switch.
        self._exact_steps = self._last_exact_steps = self._optimistic_steps = 0

    def run(
        self,
        listener: Listener,
        steps: int = REST_OF_EPOCH,
        read_ahead: int = 0,
        wants_pause: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Runs `steps` steps, or until `wants_pause()`. Returns whether the epoch ended first.

        It may prefetch `read_ahead` batches beyond those steps. A failed step raises FailedStep.
        """
        loader, self._steps_to_dispatch = self.loader, steps
        try:
            while self._steps_to_dispatch or self._calls:
                if self._calls and (not self._steps_to_dispatch or loader.is_slow()):
                    self._collect(listener)
                    continue
                chunk = loader.peek(min(self._steps_to_dispatch, self.steps_per_call))
                if chunk is None and not self._calls:
                    return True
                if chunk is None or self._is_busy():
                    # A failed call puts batches back, so peek again afterwards.
                    self._collect(listener)
                    continue
                # The chunk may have more batches than this call is to take.
                most = min(self._exact_steps or REST_OF_EPOCH, self._program_for(chunk).most_steps)
                with self._signals.deferred():
                    chunk = self._take(min(self._steps_to_dispatch, most))
                    loader.prefetch(min(self._steps_to_dispatch + read_ahead, self.steps_per_call))
                    self._dispatch(chunk)
                if wants_pause():
                    break
            return False
        finally:
            with self._signals.deferred():
                while self._calls:
                    self._collect(listener)

    def _take(self, most: int) -> Chunk:
        chunk = self.loader.take(most)
        self._steps_to_dispatch -= chunk.count
        return chunk

    def _program_for(self, chunk: Chunk) -> CompiledSteps:
        exact, optimistic = self.programs.program(chunk.signature)
        return optimistic if self._is_optimistic else exact

    @property
    def _is_optimistic(self) -> bool:
        return self._placement.gpu is not None and not self._exact_steps

    @property
    def steps_per_call(self) -> int:
        """How many batches to read at once. On a CPU they then run in one compiled call.

        The number is large enough to amortise the call's overhead, and small enough that the
        progress bar and Ctrl-C stay responsive.
        """
        if self._placement.processes.count > 1:
            # All processes must choose the same number, so timings cannot be used.
            return 64
        if (seconds := self._cache.seconds_per_step.get(type(self._step))) is None:
            return 1
        if self._placement.gpu is not None:
            return max(4, min(64, int(0.1 / seconds)))
        # Each call pays page faults for its scratch memory, so even slow steps share a call, for up
        # to 3 seconds.
        return max(1, min(MOST_STEPS, int(max(0.5 / seconds, min(32, 3 / seconds)))))

    def _is_busy(self) -> bool:
        """Whether to wait for a call to finish before dispatching another.

        Several short calls may be queued, so that the device works while the host dispatches.
        """
        if self._placement.processes.count > 1:
            # All processes must have dispatched the same calls when a step fails.
            return len(self._calls) >= 2
        steps = sum(call.chunk.count for call in self._calls)
        seconds = steps * self._cache.seconds_per_step.get(type(self._step), 1.0)
        return len(self._calls) >= 3 or seconds > 0.1

    def _dispatch(self, chunk: Chunk) -> None:
        """Starts a compiled call over the chunk, and does not wait for it."""
        program, backup = self._program_for(chunk), None
        batches = chunk.signature.structure.unflatten(chunk.placed)
        span = np.array([chunk.start, chunk.count], np.uint32)
        if not self._calls:
            self._timing_began = time.perf_counter()
        try:
            traced = self.programs.traced(chunk.signature)
            if traced.sparse_rows:
                self.state = self._placement.put(
                    with_pending_capacity(self.state, traced.sparse_rows)
                )
            if self._keeps_backup(chunk, program):
                backup = self._placement.copy(self.state)
            hyperparams = hyperparams_of(traced.updates, self._placement)
            arguments = self.state, self.frozen, batches, span, self._last_was_ok
            self.state, report = program.run(*arguments, hyperparams)
        except BaseException:
            self.loader.put_back([chunk])
            if any(x.is_deleted() for x in jax.tree.leaves(self.state)):
                self._restore_backup(backup)
            raise
        if not program.has_run:
            release_freed_memory()
        program.has_run, self._last_was_ok = True, report.ok
        self._calls.append(_CallInFlight(chunk, report, backup, self._is_optimistic))
        self._exact_steps = max(0, self._exact_steps - chunk.count)
        jax.copy_to_host_async(report)

    def _keeps_backup(self, chunk: Chunk, program: CompiledSteps) -> bool:
        """Whether to copy the state before this call.

        Unguarded steps need the copy to undo a failed step. For guarded steps, the copy only
        preserves the training progress if the device fails.
        """
        if self._is_unguarded or isinstance(self._step, EvaluationStep):
            return self._is_unguarded
        is_cheap = (
            bytes_in(self.state) <= _CHEAP_BACKUP_BYTES + _BACKUP_BYTES_PER_STEP * chunk.count
        )
        # A program that runs out of memory does so in its first call, so back up the state before
        # that call too, unless the state is large.
        return is_cheap or not (program.has_run or is_large(self.state))

    def _collect(self, listener: Listener) -> None:
        """Waits for the oldest call in flight, and gives its successful steps to the listener."""
        with self._signals.deferred():
            chunk, report, backup, was_optimistic = self._calls[0]
            try:
                report = jax.tree.map(np.asarray, report)
                done = 0 if self._is_unguarded and not report.ok else int(report.done)
                if done:
                    listener(chunk.split(done)[0], report, self.programs.traced(chunk.signature))
            except Exception:
                # The call failed, perhaps for lack of memory, so its steps do not count.
                self._cancel_calls()
                self._restore_backup(backup)
                raise
            now = time.perf_counter()
            seconds, self._timing_began = max(now - self._timing_began, 1e-6), now
            self._cache.seconds_per_step[type(self._step)] = seconds / chunk.count
            self._optimistic_steps += done * was_optimistic
            if report.ok:
                self._calls.popleft()
                return
            # A step failed. Its batch and all later ones go back in the loader's queue.
            self._calls[0] = self._calls[0]._replace(chunk=chunk.split(done)[1])
            self._cancel_calls()
            if self._is_unguarded:
                self._restore_backup(backup)
                if chunk.count > 1:
                    self._repeat_one_by_one(chunk.count, listener)
            if was_optimistic:
                self._switch_to_exact()
                return
        raise FailedStep(self.loader.take(1))

    def _switch_to_exact(self) -> None:
        """Runs the next steps with the exact program, after an optimistic step has failed.

        The number of exact steps doubles while failures keep coming, as they do on text that is
        padded on the left. So little time goes to optimistic steps that will fail.
        """
        is_repeat = self._optimistic_steps < _REPEAT_WINDOW_STEPS
        self._exact_steps = self._last_exact_steps = 1 + 2 * self._last_exact_steps * is_repeat
        self._optimistic_steps = 0

    def _repeat_one_by_one(self, steps: int, listener: Listener) -> None:
        """Replays a failed unguarded call a step at a time, to keep the steps before the failure.

        `_collect` raises FailedStep when it reaches the step that fails.
        """
        for _ in range(steps):
            self._dispatch(self.loader.take(1))
            self._collect(listener)
        raise RuntimeError("a step failed, then passed when repeated: is the loss pure?")

    def _cancel_calls(self) -> None:
        """Forgets the calls in flight, and returns their batches to the loader."""
        self.loader.put_back([call.chunk for call in self._calls])
        self._steps_to_dispatch += sum(call.chunk.count for call in self._calls)
        self._calls.clear()
        self._last_was_ok = self._true

    def _restore_backup(self, backup: PyTree) -> None:
        """Makes `backup` the state. If there is none, or it cannot be read, the state is lost."""
        self.is_lost = True
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            if backup is not None:
                self.state, self.is_lost = jax.block_until_ready(backup), False

    def apply_pending(self) -> bool:
        """Makes an update from the accumulated gradients. Returns whether it stayed finite."""
        traced, placement = next(iter(self.programs.traces.values()), None), self._placement
        step = self._step.with_fresh_traces() if traced is None else traced.step
        updates = step.updates(self.state) if traced is None else traced.updates
        assert isinstance(step, TrainingStep)

        def apply(
            state: TrainableState, hyperparams: HyperparamArrays
        ) -> tuple[TrainableState, Array]:
            with placement.tracing():
                state, finite = step.with_hyperparams(updates, hyperparams).apply_pending(state)
            return placement.constrain(state), placement.replicate(finite)

        key = (step.settings, *(x.outline.key for x in updates), placement)
        outlines = [x.outline for x in updates]
        compiled = self._cache.get(key, lambda: jax.jit(apply, donate_argnums=0), outlines)
        self.state, finite = compiled(self.state, hyperparams_of(updates, placement))
        return bool(finite)


def _is_faster_unguarded(state: TrainableState, loader: Loader) -> bool:
    """Whether to skip the check of each update, and keep a backup for each call instead.

    The check can take a third of a small model's step on a CPU, while a backup costs almost nothing
    if the state is small and a call has many steps.
    """
    return not (
        loader.placement.gpu is not None
        or state.pending is not None
        or state.loss_scale is not None
        or is_large(state)
        or sparse.tables(state.weights)
        or loader.is_padded
    )


def trace_step_on(
    placement: Placement,
    step: TrainingStep | EvaluationStep,
    state: PyTree,
    frozen: PyTree,
    batch: BatchSignature,
) -> TracedStep:
    with placement.tracing(optimistic=True):
        return trace_step(step, state, frozen, batch.global_batch(placement))


# The compiled call


def hyperparams_of(updates: Sequence[TracedUpdate], placement: Placement) -> HyperparamArrays:
    """The optimizers' learning rates and other constants, as device arrays for a compiled step."""
    return [_on_devices(x, placement) for x in updates]


def _on_devices(update: TracedUpdate, placement: Placement) -> list[Array]:
    if placement not in update.placed:
        with jax.core.eval_context():
            update.placed[placement] = placement.put(jax.device_put(update.on_host))
    return update.placed[placement]


def compile_steps(traced: TracedStep, placement: Placement, optimistic: bool) -> CompiledSteps:
    """Compiles a loop that runs the step over a range of a chunk's batches, until one fails.

    The range is an argument. So one program serves every number of steps, and the results have the
    same bits however the steps are divided among calls.
    """
    most = min(MOST_STEPS, _REPORT_BYTES // max(1, bytes_in(traced.metrics)))
    if placement.gpu is not None:
        most = min(most, power_of_two_within(_GPU_SECONDS_PER_CALL / traced.gpu_seconds))
    most, names, step = max(1, most), traced.scalars, traced.step

    @functools.partial(jax.jit, inline=True)
    def traced_once(hyperparams: HyperparamArrays, *args: PyTree) -> tuple[PyTree, Measures, Array]:
        return step.with_hyperparams(traced.updates, hyperparams)(*args)

    def run(
        state: PyTree,
        frozen: PyTree,
        batches: Batch,
        span: Array,
        enabled: Array,
        hyperparams: HyperparamArrays,
    ) -> tuple[PyTree, Report]:
        def one_step(state: PyTree, index: Array, *enabled: Array) -> tuple[PyTree, PyTree, Array]:
            pick = functools.partial(
                lax.dynamic_index_in_dim, index=span[0] + index, keepdims=False
            )
            batch = jax.tree.map(pick, batches)
            state, measures, ok = traced_once(hyperparams, state, frozen, batch, *enabled)
            scalars = jnp.stack([x for name in names for x in measures.scalars[name]])
            return state, (scalars.reshape(-1, 3), measures.sums), ok

        with placement.tracing(optimistic), collector_paused():
            if placement.gpu is None:
                state, report = _loop_while_ok(one_step, most, state, span[1], enabled)
            else:
                length = min([most, *map(len, jax.tree.leaves(batches))])
                state, report = _loop_of_fixed_length(one_step, length, state, span[1], enabled)
        if isinstance(step, TrainingStep) and not step.guarded:
            is_finite = guard.all_finite(guard.checked_arrays(state))
            report = report._replace(ok=report.ok & is_finite)
        return placement.constrain(state), placement.replicate(report)

    return CompiledSteps(jit_for(traced, placement, run, donate_argnums=0), most)


def _loop_while_ok(
    one_step: Callable[..., tuple[PyTree, PyTree, Array]],
    most: int,
    state: PyTree,
    count: Array,
    enabled: Array,
) -> tuple[PyTree, Report]:
    """Runs `count` steps in a while loop, which ends early if a step fails."""

    def body(carry: PyTree) -> PyTree:
        done, _, state, tables = carry
        state, rows, ok = one_step(state, done)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=done, axis=0)
        return done + ok, ok, state, jax.tree.map(write, tables, rows)

    zero = jnp.uint32(0)
    rows = jax.eval_shape(one_step, state, zero)[1]
    tables = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), rows)
    done, ok, state, tables = lax.while_loop(
        lambda carry: (carry[0] < count) & carry[1], body, (zero, enabled, state, tables)
    )
    return state, Report(ok, done, *tables)


def _loop_of_fixed_length(
    one_step: Callable[..., tuple[PyTree, PyTree, Array]],
    length: int,
    state: PyTree,
    count: Array,
    enabled: Array,
) -> tuple[PyTree, Report]:
    """`_loop_while_ok` for a GPU, as a scan that always has `length` iterations.

    A GPU waits for the host to test a while loop's condition, but a loop of known length needs no
    test. Iterations beyond `count`, or after a failure, are disabled and change nothing.
    """

    def body(carry: PyTree, _: None) -> PyTree:
        done, ok, state = carry
        enabled = ok & (done < count)
        state, rows, passed = one_step(state, jnp.minimum(done, count - 1), enabled)
        return (done + passed, jnp.where(enabled, passed, ok), state), rows

    (done, ok, state), tables = lax.scan(body, (jnp.uint32(0), enabled, state), length=length)
    return state, Report(ok, done, *tables)
