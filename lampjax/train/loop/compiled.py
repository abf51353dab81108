"""Several steps in one compiled call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.tuning import TunedJit
from lampjax.train.loop.chunks import MOST_STEPS
from lampjax.train.memory import bytes_in
from lampjax.train.placement import Placement
from lampjax.train.step.measures import Batch, Measures
from lampjax.train.step.preview import Preview

#: (state, what it only reads, batch, whether to run) -> (state, measures, whether it was sound).
#: A step that is not to run leaves the state as it is, and is not sound.
StepFunction = Callable[[Any, Any, Batch, Array | bool], tuple[Any, Measures, Array]]
#: The most that one call's Metrics may take.
_REPORT_BYTES = 8 * 2**20
#: A call that keeps a GPU busy for so long hides the host's work for the next call.
_GPU_SECONDS_A_CALL = 2e-3


class Report(NamedTuple):
    """What came of one call. Each table has a row for each step, of which `done` count."""

    sound: Array
    done: Array
    #: (steps, scalars, 3): each scalar, in the Preview's order, as a `Weighed`.
    scalars: Array
    #: `Measures.sums`, stacked.
    sums: dict[str, tuple[Array, list[Array]]]


class Loop:
    """`step` over some batches of a chunk, up to the first one that is not sound.

    One program serves every count, with the same bits however the steps are split. The state is
    donated. `check(state)` has the last word on whether the call was sound.
    """

    def __init__(
        self,
        step: StepFunction,
        preview: Preview,
        placement: Placement,
        check: Callable[[Any], Array] | None = None,
    ) -> None:
        most = min(MOST_STEPS, _REPORT_BYTES // max(1, bytes_in(preview.metrics)))
        if placement.gpu is not None:
            most = min(most, _power_of_two_below(_GPU_SECONDS_A_CALL / preview.gpu_seconds))
        #: How many steps a call may have.
        self.most = most = max(1, most)
        names, traced_once = preview.scalars, jax.jit(step, inline=True)

        def run(state: Any, fixed: Any, batches: Batch, span: Array, going: Array) -> Any:
            def one(state: Any, index: Array, runs: Array | None = None) -> tuple[Any, Any, Array]:
                batch = jax.tree.map(
                    lambda x: lax.dynamic_index_in_dim(x, span[0] + index, 0, False), batches
                )
                arguments = (state, fixed, batch) if runs is None else (state, fixed, batch, runs)
                state, measures, sound = traced_once(*arguments)
                scalars = jnp.stack([x for name in names for x in measures.scalars[name]])
                return state, (scalars.reshape(-1, 3), measures.sums), sound

            if placement.gpu is None:
                state, report = _while_sound(one, most, state, span[1], going)
            else:
                length = min([most, *map(len, jax.tree.leaves(batches))])
                state, report = _of_fixed_length(one, length, state, span[1], going)
            if check is not None:
                report = report._replace(sound=report.sound & check(state))
            return placement.constrain(state), placement.share(report)

        #: (state, fixed, a chunk's buffers, [its start, its count], whether to run at all)
        self.run = TunedJit(run, donate_argnums=0)
        self.has_run = False


def _while_sound(
    one: Callable[..., Any], most: int, state: Any, count: Array, going: Array
) -> tuple[Any, Report]:
    def body(so_far: Any) -> Any:
        done, _, state, tables = so_far
        state, rows, sound = one(state, done)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=done, axis=0)
        return done + sound, sound, state, jax.tree.map(write, tables, rows)

    zero = jnp.uint32(0)
    rows = jax.eval_shape(one, state, zero)[1]
    tables = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), rows)
    done, sound, state, tables = lax.while_loop(
        lambda so_far: (so_far[0] < count) & so_far[1], body, (zero, going, state, tables)
    )
    return state, Report(sound, done, *tables)


def _of_fixed_length(
    one: Callable[..., Any], length: int, state: Any, count: Array, going: Array
) -> tuple[Any, Report]:
    """A GPU stops for the host to test a while loop's condition, but not to count.

    So this always takes `length` steps. Those beyond `count` repeat the last batch, to no effect.
    """

    def body(so_far: Any, _: None) -> Any:
        done, sound, state = so_far
        runs = sound & (done < count)
        state, rows, passed = one(state, jnp.minimum(done, count - 1), runs)
        return (done + passed, jnp.where(runs, passed, sound), state), rows

    (done, sound, state), tables = lax.scan(body, (jnp.uint32(0), going, state), length=length)
    return state, Report(sound, done, *tables)


def _power_of_two_below(x: float) -> int:
    return 2 ** max(0, int(x).bit_length() - 1)
