"""Runs steps over a Loader's chunks, in compiled calls that the host does not wait for.

After a step that is not sound, the calls that are already in flight do nothing.

On a GPU, where a branch makes the device wait for the host, steps are first *optimistic*: they
leave out the branches for rare cases, and report such a case as not sound. The Runner then repeats
that step with the *exact* program, and only a failure of that one counts.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.sharding import shapes_of
from lampjax.core.tracing.jaxprs import collector_paused
from lampjax.train.chunks import MOST_STEPS, Chunk, Signature
from lampjax.train.loader import Loader
from lampjax.train.memory import bytes_in, is_large, release_freed_memory
from lampjax.train.optim import sparse
from lampjax.train.optim.traced import TracedUpdate
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache, ProgramsByShape, jit_for
from lampjax.train.signals import Signals
from lampjax.train.state import TrainableState
from lampjax.train.step import guard
from lampjax.train.step.accumulate import with_room
from lampjax.train.step.measures import Batch
from lampjax.train.step.preview import Preview, preview
from lampjax.train.step.step import EvaluationStep, Step

#: A number of steps that stands for all the rest of the epoch.
ALL = sys.maxsize
#: An optimistic step that fails within so many steps of the last such failure counts as a repeat.
_SOON = 100
#: A spare copy of the state costs next to nothing if it is within the first of these, plus the
#: second for each step of the call.
_CHEAP_SPARE_BYTES, _SPARE_BYTES_A_STEP = 2**22, 2**16
#: The most that one call's Metrics may take.
_REPORT_BYTES = 8 * 2**20
#: A call that keeps a GPU busy for so long hides the host's work for the next call.
_GPU_SECONDS_A_CALL = 2e-3


class Report(NamedTuple):
    """What came of one call. Each table has a row a step, of which the first `done` count."""

    sound: Array
    done: Array
    #: (steps, scalars, 3): each scalar, in the Preview's order, as a `Weighed`.
    scalars: Array
    #: `Measures.sums`, stacked.
    sums: dict[str, tuple[Array, list[Array]]]


class UnsoundStep(Exception):
    """The step from the Runner's present state over this chunk's one batch is not sound."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk


@dataclasses.dataclass
class Program:
    """A step, compiled to run over several batches of a chunk."""

    #: (state, frozen, a chunk's buffers, [its start, its count], whether to run at all, the
    #: optimizers' numbers) -> (state, Report). The state is donated.
    run: Callable[..., tuple[Any, Report]]
    most_steps: int
    has_run: bool = False


class _Call(NamedTuple):
    chunk: Chunk
    report: Report
    #: A copy of the state before the call, if one was kept.
    spare: Any
    was_optimistic: bool


#: Takes note of the batches of sound steps, and of their Report, which is on the host.
Listener = Callable[[Chunk, Report, Preview], None]


class Runner:
    """Owns `state`, which each compiled call donates and replaces. Steps only read `frozen`."""

    def __init__(
        self,
        step: Step | EvaluationStep,
        state: Any,
        frozen: Any,
        loader: Loader,
        cache: ProgramCache,
        signals: Signals,
    ) -> None:
        self._step, self.state, self.frozen, self.loader = step, state, frozen, loader
        self._cache, self._signals, placement = cache, signals, loader.placement
        self._placement = placement
        #: Whether steps are unguarded, so that after a bad one the state goes back to its spare.
        self._rewinds = isinstance(step, Step) and _is_faster_unguarded(state, loader)
        if isinstance(step, Step) and self._rewinds:
            step = dataclasses.replace(step, guarded=False)
        self.programs = ProgramsByShape(
            cache,
            (Runner, jax.tree.structure((state, frozen)), placement),
            functools.partial(preview_on, placement, step, *shapes_of((state, frozen))),
            # Neither program is traced or compiled until it is called.
            lambda traced: tuple(compile_steps(traced, placement, x) for x in (False, True)),
        )
        #: Whether the device failed while it held the only copy of the state.
        self.is_lost = False
        self._calls: collections.deque[_Call] = collections.deque()
        self._last_was_sound = self._true = placement.put(jnp.asarray(True))
        self._unsent_steps, self._clock = 0, 0.0
        #: How many steps to run exactly now, how many that was the last time, and the optimistic
        #: steps since then.
        self._exact_steps = self._last_exact_steps = self._optimistic_steps = 0

    def run(
        self,
        listener: Listener,
        steps: int = ALL,
        read_ahead: int = 0,
        wants_pause: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Runs so many steps, or until `wants_pause()`. Returns whether the epoch ended first.

        It may read `read_ahead` batches beyond those steps. A bad step raises UnsoundStep.
        """
        loader, self._unsent_steps = self.loader, steps
        try:
            while self._unsent_steps or self._calls:
                if self._calls and (not self._unsent_steps or loader.is_slow()):
                    self._receive(listener)
                    continue
                chunk = loader.peek(min(self._unsent_steps, self.steps_a_call))
                if chunk is None and not self._calls:
                    return True
                if chunk is None or self._is_busy():
                    self._receive(listener)  # It may put batches back, so look at the queue again.
                    continue
                # The chunk may have more batches than this call is to take.
                most = min(self._exact_steps or ALL, self._program_for(chunk).most_steps)
                with self._signals.held():
                    chunk = self._take(min(self._unsent_steps, most))
                    loader.prefetch(min(self._unsent_steps + read_ahead, self.steps_a_call))
                    self._send(chunk)
                if wants_pause():
                    break
            return False
        finally:
            with self._signals.held():
                while self._calls:
                    self._receive(listener)

    def _take(self, most: int) -> Chunk:
        chunk = self.loader.take(most)
        self._unsent_steps -= chunk.count
        return chunk

    def _program_for(self, chunk: Chunk) -> Program:
        exact, optimistic = self.programs.program(chunk.signature)
        return optimistic if self._is_optimistic else exact

    @property
    def _is_optimistic(self) -> bool:
        return self._placement.gpu is not None and not self._exact_steps

    @property
    def steps_a_call(self) -> int:
        """How many batches to read at once, which on a CPU then share a call.

        That is enough to pay for a call, and few enough that the bar and Ctrl-C stay quick.
        """
        if self._placement.processes.count > 1:  # They must all choose alike.
            return 64
        if (seconds := self._cache.seconds_a_step.get(type(self._step))) is None:
            return 1
        if self._placement.gpu is not None:
            return max(4, min(64, int(0.1 / seconds)))
        # Each call faults in its scratch memory, so even slow steps share one, for up to 3 s.
        return max(1, min(MOST_STEPS, int(max(0.5 / seconds, min(32, 3 / seconds)))))

    def _is_busy(self) -> bool:
        """Whether the device has enough to do. Short calls queue up, to hide their dispatch."""
        if self._placement.processes.count > 1:  # They must all meet a bad step at the same point.
            return len(self._calls) >= 2
        steps = sum(call.chunk.count for call in self._calls)
        seconds = steps * self._cache.seconds_a_step.get(type(self._step), 1.0)
        return len(self._calls) >= 3 or seconds > 0.1

    def _send(self, chunk: Chunk) -> None:
        """Starts a compiled call over the chunk, and does not wait for it."""
        program, spare = self._program_for(chunk), None
        batches = chunk.signature.structure.unflatten(chunk.placed)
        span = np.array([chunk.start, chunk.count], np.uint32)
        if not self._calls:
            self._clock = time.perf_counter()
        try:
            traced = self.programs.traced(chunk.signature)
            if traced.sparse_rows:
                self.state = self._placement.put(with_room(self.state, traced.sparse_rows))
            if self._keeps_spare(chunk, program):
                spare = self._placement.copy(self.state)
            numbers = numbers_of(traced.updates, self._placement)
            arguments = self.state, self.frozen, batches, span, self._last_was_sound
            self.state, report = program.run(*arguments, numbers)
        except BaseException:
            self.loader.give_back([chunk])
            if any(x.is_deleted() for x in jax.tree.leaves(self.state)):
                self._go_back_to(spare)
            raise
        if not program.has_run:
            release_freed_memory()
        program.has_run, self._last_was_sound = True, report.sound
        self._calls.append(_Call(chunk, report, spare, self._is_optimistic))
        self._exact_steps = max(0, self._exact_steps - chunk.count)
        jax.copy_to_host_async(report)

    def _keeps_spare(self, chunk: Chunk, program: Program) -> bool:
        """A spare copy of the state also saves the work if the device fails during the call."""
        if self._rewinds or isinstance(self._step, EvaluationStep):
            return self._rewinds
        is_cheap = bytes_in(self.state) <= _CHEAP_SPARE_BYTES + _SPARE_BYTES_A_STEP * chunk.count
        # Memory runs out in a program's first call, if it ever does.
        return is_cheap or not (program.has_run or is_large(self.state))

    def _receive(self, listener: Listener) -> None:
        """Waits for the oldest call in flight, and hands its sound steps to the listener."""
        with self._signals.held():
            chunk, report, spare, was_optimistic = self._calls[0]
            try:
                report = jax.tree.map(np.asarray, report)
                done = 0 if self._rewinds and not report.sound else int(report.done)
                if done:
                    listener(chunk.split(done)[0], report, self.programs.traced(chunk.signature))
            except Exception:  # The device ran out of memory, say, so the steps do not count.
                self._cancel_calls()
                self._go_back_to(spare)
                raise
            now = time.perf_counter()
            seconds, self._clock = max(now - self._clock, 1e-6), now
            self._cache.seconds_a_step[type(self._step)] = seconds / chunk.count
            self._optimistic_steps += done * was_optimistic
            if report.sound:
                self._calls.popleft()
                return
            # A step was not sound. It and all the batches after it go back in the queue.
            self._calls[0] = self._calls[0]._replace(chunk=chunk.split(done)[1])
            self._cancel_calls()
            if self._rewinds:
                self._go_back_to(spare)
                if chunk.count > 1:
                    self._repeat_singly(chunk.count, listener)
            if was_optimistic:
                self._turn_exact()
                return
        raise UnsoundStep(self.loader.take(1))

    def _turn_exact(self) -> None:
        """Where optimistic steps keep failing, as on text padded on the left, they become rare."""
        is_repeat = self._optimistic_steps < _SOON
        self._exact_steps = self._last_exact_steps = 1 + 2 * self._last_exact_steps * is_repeat
        self._optimistic_steps = 0

    def _repeat_singly(self, steps: int, listener: Listener) -> None:
        """Keeps the steps of an unguarded call up to the bad one, for which `_receive` raises."""
        for _ in range(steps):
            self._send(self.loader.take(1))
            self._receive(listener)
        raise RuntimeError("a step failed, then passed when repeated: is the loss pure?")

    def _cancel_calls(self) -> None:
        self.loader.give_back([call.chunk for call in self._calls])
        self._unsent_steps += sum(call.chunk.count for call in self._calls)
        self._calls.clear()
        self._last_was_sound = self._true

    def _go_back_to(self, spare: Any) -> None:
        self.is_lost = True
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            if spare is not None:
                self.state, self.is_lost = jax.block_until_ready(spare), False

    def apply_pending(self) -> bool:
        """Makes an update from the accumulated gradients. Returns whether it stayed finite."""
        traced, placement = next(iter(self.programs.traces.values()), None), self._placement
        step = self._step.as_it_is_now() if traced is None else traced.step
        updates = step.updates(self.state) if traced is None else traced.updates
        assert isinstance(step, Step)

        def apply(state: TrainableState, numbers: Any) -> tuple[TrainableState, Array]:
            with placement.tracing():
                state, finite = step.with_numbers(updates, numbers).apply_pending(state)
            return placement.constrain(state), placement.share(finite)

        key = (step.settings, *(x.outline.key for x in updates), placement)
        outlines = [x.outline for x in updates]
        compiled = self._cache.get(key, lambda: jax.jit(apply, donate_argnums=0), outlines)
        self.state, finite = compiled(self.state, numbers_of(updates, placement))
        return bool(finite)


def _is_faster_unguarded(state: TrainableState, loader: Loader) -> bool:
    """The guard can cost a third of a small model's step on a CPU.

    A spare copy for each call costs next to nothing, if the state is small and a call is long.
    """
    return not (
        loader.placement.gpu is not None
        or state.pending is not None
        or state.loss_scale is not None
        or is_large(state)
        or sparse.tables(state.weights)
        or loader.is_padded
    )


def preview_on(
    placement: Placement, step: Step | EvaluationStep, state: Any, frozen: Any, batch: Signature
) -> Preview:
    with placement.tracing(optimistic=True):
        return preview(step, state, frozen, batch.whole_batch(placement))


# The compiled call


def numbers_of(updates: Sequence[TracedUpdate], placement: Placement) -> list[list[Array]]:
    """The learning rates and the other numbers of the optimizers, as a compiled step takes them."""
    return [_on_devices(x, placement) for x in updates]


def _on_devices(update: TracedUpdate, placement: Placement) -> list[Array]:
    if placement not in update.placed:
        with jax.core.eval_context():
            update.placed[placement] = placement.put(jax.device_put(update.on_host))
    return update.placed[placement]


def compile_steps(traced: Preview, placement: Placement, optimistic: bool) -> Program:
    """The traced step in a loop over some batches of a chunk, up to the first that is not sound.

    One program serves every count, and gives the same bits however the steps are split.
    """
    most = min(MOST_STEPS, _REPORT_BYTES // max(1, bytes_in(traced.metrics)))
    if placement.gpu is not None:
        most = min(most, _power_of_two_below(_GPU_SECONDS_A_CALL / traced.gpu_seconds))
    most, names, step = max(1, most), traced.scalars, traced.step

    @functools.partial(jax.jit, inline=True)
    def traced_once(numbers: Any, *args: Any) -> Any:
        return step.with_numbers(traced.updates, numbers)(*args)

    def run(state: Any, frozen: Any, batches: Batch, span: Array, runs: Array, numbers: Any) -> Any:
        def one_step(state: Any, index: Array, *runs: Array) -> tuple[Any, Any, Array]:
            pick = functools.partial(
                lax.dynamic_index_in_dim, index=span[0] + index, keepdims=False
            )
            batch = jax.tree.map(pick, batches)
            state, measures, sound = traced_once(numbers, state, frozen, batch, *runs)
            scalars = jnp.stack([x for name in names for x in measures.scalars[name]])
            return state, (scalars.reshape(-1, 3), measures.sums), sound

        with placement.tracing(optimistic), collector_paused():
            if placement.gpu is None:
                state, report = _while_sound(one_step, most, state, span[1], runs)
            else:
                length = min([most, *map(len, jax.tree.leaves(batches))])
                state, report = _fixed_length(one_step, length, state, span[1], runs)
        if isinstance(step, Step) and not step.guarded:
            is_finite = guard.all_finite(guard.checked_arrays(state))
            report = report._replace(sound=report.sound & is_finite)
        return placement.constrain(state), placement.share(report)

    return Program(jit_for(traced, placement, run, donate_argnums=0), most)


def _while_sound(
    one_step: Callable[..., Any], most: int, state: Any, count: Array, runs: Array
) -> tuple[Any, Report]:
    def body(so_far: Any) -> Any:
        done, _, state, tables = so_far
        state, rows, sound = one_step(state, done)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=done, axis=0)
        return done + sound, sound, state, jax.tree.map(write, tables, rows)

    zero = jnp.uint32(0)
    rows = jax.eval_shape(one_step, state, zero)[1]
    tables = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), rows)
    done, sound, state, tables = lax.while_loop(
        lambda so_far: (so_far[0] < count) & so_far[1], body, (zero, runs, state, tables)
    )
    return state, Report(sound, done, *tables)


def _fixed_length(
    one_step: Callable[..., Any], length: int, state: Any, count: Array, runs: Array
) -> tuple[Any, Report]:
    """A GPU stops for the host to test a while loop's condition, but not to count.

    So this always takes `length` steps. Those beyond `count` repeat the last batch, to no effect.
    """

    def body(so_far: Any, _: None) -> Any:
        done, sound, state = so_far
        runs = sound & (done < count)
        state, rows, passed = one_step(state, jnp.minimum(done, count - 1), runs)
        return (done + passed, jnp.where(runs, passed, sound), state), rows

    (done, sound, state), tables = lax.scan(body, (jnp.uint32(0), runs, state), length=length)
    return state, Report(sound, done, *tables)


def _power_of_two_below(x: float) -> int:
    return 2 ** max(0, int(x).bit_length() - 1)
