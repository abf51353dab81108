"""Keeping the device busy with compiled calls that the host does not wait on."""

import abc
import collections
import contextlib
import sys
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.train.loop.chunks import MOST_STEPS, Chunk
from lampjax.train.loop.compiled import Loop, Report
from lampjax.train.loop.feed import Feed
from lampjax.train.loop.signals import Signals
from lampjax.train.memory import release_freed_memory
from lampjax.train.placement import Placement
from lampjax.train.processes import shared
from lampjax.train.programs import ByShape, Programs, Signature
from lampjax.train.step.preview import Preview

State = TypeVar("State")
Fixed = TypeVar("Fixed")
ALL = sys.maxsize
#: An optimistic step that fails within so many steps of the last such counts as a repeat.
_SOON = 100


class _Call(NamedTuple):
    chunk: Chunk
    report: Report
    #: A copy of the state before it, if one was kept.
    spare: Any
    optimistic: bool


class Runner(abc.ABC, Generic[State, Fixed]):
    """Runs steps over a Feed. After a step that is not sound, the calls in flight do nothing.

    On a GPU the steps are optimistic, as `Step.optimistic` explains. One that is not sound is run
    again exactly, and only a failure of that raises.
    """

    #: Whether a call with a bad step spoils the state, so that it must go back to its spare.
    rewinds = False
    #: Whether the device failed while it held the only copy of the state.
    is_lost = False

    def __init__(
        self,
        state: State,
        fixed: Fixed,
        feed: Feed,
        placement: Placement,
        programs: Programs,
        setting: Hashable,
        signals: Signals,
    ) -> None:
        self.state, self.fixed, self.feed, self.placement = state, fixed, feed, placement
        self._signals, self._pace, self._kind = (
            signals,
            programs.seconds_a_step,
            type(self).__name__,
        )
        self.loops = ByShape(programs, (self._kind, setting, placement), self.preview, self._loops)
        self._going = self._go = placement.put(jnp.asarray(True))
        self._calls: collections.deque[_Call] = collections.deque()
        self._clock = 0.0
        #: The steps of the present `run` that have yet to be sent.
        self._unsent = 0
        #: How many steps to run exactly now, how many that was the last time, and the optimistic
        #: steps since then.
        self._exact_steps = self._last_exact_steps = self._optimistic_steps = 0
        #: Each is called with the batches of the steps that have just been accounted for.
        self.listeners: list[Callable[[Chunk], None]] = []

    def close(self) -> None:
        """Also breaks the cycles that would keep the state in memory until they are collected."""
        self.feed.close()
        self.listeners.clear()
        del self.loops

    @abc.abstractmethod
    def preview(self, signature: Signature) -> Preview: ...

    @abc.abstractmethod
    def compile(self, preview: Preview, optimistic: bool) -> Loop: ...

    def _loops(self, signature: Signature, preview: Preview) -> dict[bool, Loop]:
        """By whether it is optimistic. Neither is traced or compiled until it is called."""
        return {optimistic: self.compile(preview, optimistic) for optimistic in (False, True)}

    @abc.abstractmethod
    def account(self, report: Report, steps: int, preview: Preview) -> None:
        """Takes note of a call's first steps, which were sound. The report is on the host."""

    @abc.abstractmethod
    def explain(self, chunk: Chunk) -> Exception:
        """Why the step from the present state over the chunk's first batch is not sound."""

    def before_call(self, chunk: Chunk, loop: Loop) -> State | None:
        """Readies the state for a call, and gives a spare copy if one is to be kept."""
        return None

    def run(self, steps: int = ALL, ahead: int = 0, pause: Callable[[], bool] = bool) -> bool:
        """Runs so many steps, or until `pause()`. Returns whether the epoch ended first.

        It may read `ahead` further batches.
        """
        self._unsent = steps
        try:
            while self._unsent or self._calls:
                if self._calls and (not self._unsent or self.feed.is_slow()):
                    self._receive()
                    continue
                chunk = self.feed.peek(min(self._unsent, self.steps_a_call))
                if chunk is None and not self._calls:
                    return True
                if chunk is None or self._is_busy():
                    self._receive()  # It may put batches back, so look at the feed again.
                    continue
                most = min(self._unsent, self._exact_steps or ALL, self._loop_for(chunk).most)
                with self._signals.held():
                    chunk = self._take(most)
                    self.feed.ask(min(self._unsent + ahead, self.steps_a_call))
                    self._send(chunk)
                if pause():
                    break
            return False
        finally:
            with self._signals.held():
                while self._calls:
                    self._receive()

    def _take(self, most: int) -> Chunk:
        chunk = self.feed.take(most)
        self._unsent -= chunk.count
        return chunk

    @property
    def _is_optimistic(self) -> bool:
        return self.placement.gpu is not None and not self._exact_steps

    def _loop_for(self, chunk: Chunk) -> Loop:
        return self.loops.program(chunk.signature)[self._is_optimistic]

    @property
    def steps_a_call(self) -> int:
        """How many batches to read at once, which on a CPU then share a call.

        That is enough to pay for a call, and few enough that the bar and Ctrl-C stay quick.
        """
        if self.placement.processes.count > 1:  # They must all choose alike.
            return 64
        if (seconds := self._pace.get(self._kind)) is None:
            return 1
        if self.placement.gpu is not None:
            return max(4, min(64, int(0.1 / seconds)))
        # Each call faults in its scratch memory, so even slow steps share one, for up to 3 s.
        return max(1, min(MOST_STEPS, int(max(0.5 / seconds, min(32, 3 / seconds)))))

    def _is_busy(self) -> bool:
        """Whether the device has enough to do. Short calls queue up, to hide their dispatch."""
        steps = sum(call.chunk.count for call in self._calls)
        if self.placement.processes.count > 1:  # They must all meet a bad step at the same point.
            return len(self._calls) >= 2
        return len(self._calls) >= 3 or steps * self._pace.get(self._kind, 1.0) > 0.1

    def _send(self, chunk: Chunk) -> None:
        loop, spare = self._loop_for(chunk), None
        batches = chunk.signature.structure.unflatten(chunk.placed)
        span = np.array([chunk.start, chunk.count], np.uint32)
        if not self._calls:
            self._clock = time.perf_counter()
        try:
            spare = self.before_call(chunk, loop)
            self.state, report = loop.run(self.state, self.fixed, batches, span, self._going)
        except BaseException:
            self.feed.give_back([chunk])
            if any(x.is_deleted() for x in jax.tree.leaves(self.state)):
                self._go_back(spare)
            raise
        if not loop.has_run:
            release_freed_memory()
        loop.has_run, self._going = True, report.sound
        self._calls.append(_Call(chunk, report, spare, self._is_optimistic))
        self._exact_steps = max(0, self._exact_steps - chunk.count)
        jax.copy_to_host_async(report)

    def _receive(self) -> None:
        """Accounts for the oldest call."""
        with self._signals.held():
            chunk, report, spare, optimistic = self._calls[0]
            try:
                report = jax.tree.map(np.asarray, report)
                done = 0 if self.rewinds and not report.sound else int(report.done)
                if done:
                    self.account(report, done, self.loops.traced(chunk.signature))
            except Exception:  # The device ran out of memory, say, so the steps do not count.
                self._cancel_calls()
                self._go_back(spare)
                raise
            now = time.perf_counter()
            self._pace[self._kind], self._clock = max(now - self._clock, 1e-6) / chunk.count, now
            for listener in self.listeners if done else ():
                listener(chunk.split(done)[0])
            self._optimistic_steps += done * optimistic
            if report.sound:
                self._calls.popleft()
                return
            self._cancel_calls()
            if self.rewinds:
                self._go_back(spare)
                if chunk.count > 1:
                    self._repeat_singly(chunk.count)
            elif done:
                self._take(done)
            if optimistic:
                self._turn_exact()
                return
        raise shared(self.explain(self.feed.take(1)))

    def _turn_exact(self) -> None:
        """Where optimistic steps keep failing, as on text padded on the left, they become rare."""
        is_repeat = self._optimistic_steps < _SOON
        self._exact_steps = self._last_exact_steps = 1 + 2 * self._last_exact_steps * is_repeat
        self._optimistic_steps = 0

    def _repeat_singly(self, steps: int) -> None:
        for _ in range(steps):
            self._send(self.feed.take(1))
            self._receive()
        raise RuntimeError("a step failed, then passed when repeated: is the loss pure?")

    def _cancel_calls(self) -> None:
        self.feed.give_back([call.chunk for call in self._calls])
        self._unsent += sum(call.chunk.count for call in self._calls)
        self._calls.clear()
        self._going = self._go

    def _go_back(self, spare: State | None) -> None:
        self.is_lost = True
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            if spare is not None:
                self.state, self.is_lost = jax.block_until_ready(spare), False
