"""Many steps in one compiled call, and a queue of such calls that the host does not wait on."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax

from lampjax.train.feed import MOST_STEPS, Chunk, Feed
from lampjax.train.measures import Measures
from lampjax.train.placement import Placement
from lampjax.train.step import select

#: (carry, fixed, batch) -> (carry, measures, whether the step was sound)
StepFunction = Callable[[Any, Any, Any], tuple[Any, Measures, Array]]


@jax.tree_util.register_static
class _Names(tuple[str, ...]):
    pass


class Loop:
    """`step` over the batches of a chunk, up to the first one that is not sound.

    The bounds are dynamic: one program serves every count, with the same bits however the steps are
    split. The carry is donated. With a `check(carry)` for the end of each call, the loop rewinds: a
    call in which anything went wrong counts for nothing, and returns the carry that it was given.
    """

    def __init__(
        self, step: StepFunction, placement: Placement, check: Callable[[Any], Array] | None = None
    ) -> None:
        self.placement, self.rewinds = placement, check is not None
        self._step, self._check = jax.jit(step, inline=True), check
        self.compiled = jax.jit(self._run, donate_argnums=0)
        self._seconds_a_step: float | None = None

    def _run(self, carry: Any, fixed: Any, batches: Any, count: Array, going: Array) -> Any:
        def batch(i: Array) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 0, False), batches)

        def body(state: Any) -> Any:
            done, _, carry, table = state
            carry, measures, sound = self._step(carry, fixed, batch(done))
            row = jnp.stack(jax.tree.leaves(measures))
            return done + sound, sound, carry, lax.dynamic_update_index_in_dim(table, row, done, 0)

        zero = jnp.uint32(0)
        measures = jax.eval_shape(self._step, carry, fixed, batch(zero))[1]
        table = jnp.zeros((MOST_STEPS, len(jax.tree.leaves(measures))), measures.loss.dtype)
        done, going, new, table = lax.while_loop(
            lambda state: (state[0] < count) & state[1], body, (zero, going, carry, table)
        )
        if self._check is not None:
            going &= self._check(new)
            new, done = select(going, (new, done), (carry, zero))
        report = self.placement.share((going, done, table))
        return self.placement.constrain(new), report, _Names(sorted(measures.metrics))

    @property
    def steps_a_call(self) -> int:
        """Enough to pay for a call, and few enough that the progress bar and Ctrl-C stay quick."""
        if self.placement.processes > 1:  # They must all choose alike.
            return 64
        if self._seconds_a_step is None:
            return 1
        # Each call faults in its scratch memory, so even slow steps share one, for up to 3 s.
        steps = max(0.5 / self._seconds_a_step, min(32, 3 / self._seconds_a_step))
        return max(1, min(MOST_STEPS, int(steps)))

    def timed(self, steps: int, seconds: float) -> None:
        self._seconds_a_step = max(seconds, 1e-6) / steps

    def is_long(self, steps: int) -> bool:
        return self._seconds_a_step is None or steps * self._seconds_a_step > 0.1


class Result(NamedTuple):
    """What came of one chunk: the measures of its sound steps."""

    chunk: Chunk
    values: dict[str, npt.NDArray[Any]]
    weights: npt.NDArray[Any]
    sound: bool


class Queue:
    """Calls of a Loop in flight. After a step that is not sound, the later calls do nothing."""

    def __init__(self, loop: Loop, carry: Any, fixed: Any) -> None:
        self.loop, self.carry, self.fixed = loop, carry, fixed
        self._going = self._go = loop.placement.put(jnp.asarray(True))
        self._calls: collections.deque[tuple[Chunk, Any, _Names]] = collections.deque()
        self._clock = 0.0

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def full(self) -> bool:
        """Whether the device has enough to do. Short calls queue up, to hide their dispatch."""
        steps = sum(chunk.count for chunk, _, _ in self._calls)
        return len(self) >= 3 or (steps > 0 and self.loop.is_long(steps))

    def ask(self, feed: Feed, most: int) -> None:
        """Has the epoch's next chunk read and sent to the devices, while this thread goes on."""
        # Sending it among processes may take collectives, which all must start in one order.
        alone = self.loop.placement.processes == 1
        self._coming = feed.ask(most, self._placed) if alone else feed.ask(most)

    def fetch(self, feed: Feed) -> Chunk | None:
        """The chunk that was asked for, which every process must have in the same shape."""
        chunk = self._coming.result()
        self.loop.placement.agree(f"what comes next in {feed.name}", chunk or "nothing more")
        return chunk

    def _placed(self, chunk: Chunk) -> Any:
        if chunk.arrays is None:
            chunk.arrays = [self.loop.placement.chunk(x, chunk.count) for x in chunk.buffers]
        return chunk.structure.unflatten(chunk.arrays)

    def send(self, chunk: Chunk) -> None:
        batches, count = self._placed(chunk), np.uint32(chunk.count)
        if not self._calls:
            self._clock = time.perf_counter()
        self.carry, report, names = self.loop.compiled(
            self.carry, self.fixed, batches, count, self._going
        )
        self._going = report[0]
        self._calls.append((chunk, report, names))

    def receive(self) -> Result:
        """The oldest call's result."""
        chunk, report, names = self._calls[0]
        sound, done, table = map(np.asarray, report)
        self._calls.popleft()
        now = time.perf_counter()
        self.loop.timed(chunk.count, now - self._clock)
        self._clock = now
        if not sound:
            self._calls.clear()
            self._going = self._go
        loss, weights, *metrics = table[:done].astype(np.float64).T
        values = {"loss": loss, **dict(zip(names, metrics, strict=True))}
        return Result(chunk, values, weights, bool(sound))
