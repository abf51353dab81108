"""Many steps in one compiled call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.train.loop.chunks import MOST_STEPS
from lampjax.train.memory import bytes_in
from lampjax.train.placement import Placement
from lampjax.train.step.measures import Batch, Measures
from lampjax.train.step.preview import Preview

#: (state, what it only reads, batch) -> (state, measures, whether the step was sound)
StepFunction = Callable[[Any, Any, Batch], tuple[Any, Measures, Array]]
#: The most that one call's Metrics may take.
_REPORT_BYTES = 8 * 2**20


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

    The bounds are dynamic: one program serves every count, with the same bits however the steps are
    split. The state is donated. `check(state)` has the last word on whether the call was sound.
    """

    def __init__(
        self,
        step: StepFunction,
        preview: Preview,
        placement: Placement,
        check: Callable[[Any], Array] | None = None,
    ) -> None:
        #: How many steps a call may have.
        self.most = max(1, min(MOST_STEPS, _REPORT_BYTES // max(1, bytes_in(preview.metrics))))
        names, most, step = preview.scalars, self.most, jax.jit(step, inline=True)

        def run(state: Any, fixed: Any, batches: Batch, span: Array, going: Array) -> Any:
            def one(state: Any, done: Array) -> tuple[Any, Any, Array]:
                batch = jax.tree.map(
                    lambda x: lax.dynamic_index_in_dim(x, span[0] + done, 0, False), batches
                )
                state, measures, sound = step(state, fixed, batch)
                scalars = jnp.stack([x for name in names for x in measures.scalars[name]])
                return state, (scalars.reshape(-1, 3), measures.sums), sound

            def body(so_far: Any) -> Any:
                done, _, state, tables = so_far
                state, rows, sound = one(state, done)
                tables = jax.tree.map(
                    lambda t, x: lax.dynamic_update_index_in_dim(t, x, done, 0), tables, rows
                )
                return done + sound, sound, state, tables

            zero = jnp.uint32(0)
            rows = jax.eval_shape(one, state, zero)[1]
            tables = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), rows)
            done, sound, state, tables = lax.while_loop(
                lambda so_far: (so_far[0] < span[1]) & so_far[1], body, (zero, going, state, tables)
            )
            sound = sound if check is None else sound & check(state)
            return placement.constrain(state), placement.share(Report(sound, done, *tables))

        #: (state, fixed, a chunk's buffers, [its start, its count], whether to run at all)
        self.run = jax.jit(run, donate_argnums=0)
        self.has_run = False
