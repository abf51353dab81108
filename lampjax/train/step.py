"""One training step as a pure function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import with_faults
from lampjax.params import Registry
from lampjax.params.scope import Mode, Ticket
from lampjax.train import sparse
from lampjax.train.carrying import corrected
from lampjax.train.measures import Measures, measure
from lampjax.train.propagation import shows_bad_gradients
from lampjax.train.state import Fixed, Moving, params_of


def all_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    """The tree `new` in the dtypes of `old` if `condition` holds, otherwise `old`."""
    if condition is not True:
        new = jax.tree.map(functools.partial(jnp.where, condition), new, old)
    return jax.tree.map(lambda a, b: jnp.astype(a, b.dtype), new, old)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    loss: Callable[..., Any]
    optimizer: Any
    accumulate: int
    compute_dtype: str | None
    ema: float | None

    def ticket(self, moving: Moving, fixed: Fixed) -> Ticket:
        key = jax.random.fold_in(fixed.key, moving.step)
        mode = Mode(training=True, compute_dtype=self.compute_dtype)
        return Ticket(params_of(moving, fixed), key, moving.step, {}, mode)

    def ids(self, moving: Moving, fixed: Fixed, batch: Any) -> dict[str, Array]:
        """The rows of each sparse table that this step reads."""
        return sparse.looked_up(lambda t: measure(self.loss, t, batch), self.ticket(moving, fixed))

    def __call__(
        self, moving: Moving, fixed: Fixed, batch: Any, guarded: bool = True
    ) -> tuple[Moving, Measures, Array]:
        """The new state, the batch's measures, and whether the step was sound.

        A guarded step that is not sound returns the state that it was given. Without the guard, the
        caller must be able to go back, and must check that the weights are still finite.
        """
        ticket, ids = self.ticket(moving, fixed), self.ids(moving, fixed, batch)
        scaling = moving.loss_scale

        def run(view: Registry) -> tuple[Measures, dict[str, Array]]:
            return measure(self.loss, sparse.reading(ticket, view, ids), batch)

        def scaled_loss(view: Registry) -> tuple[Array, Any]:
            measures, written = run(view)
            loss = measures.loss if scaling is None else measures.loss * scaling.scale
            return loss, (measures, written)

        view = sparse.gathered(moving.weights, ids)
        (grads, (measures, written)), faults = with_faults(
            lambda: jax.grad(scaled_loss, has_aux=True)(view)
        )
        sound = measures.sound & ~faults.any() & ~spoiled_buffers(moving.buffers, written).any()
        applies: Array | bool = True
        if not guarded:
            opt_state = sparse.gathered(moving.opt_state, ids)
            if not shows_bad_gradients(self.optimizer, view, opt_state):
                sound &= all_finite(grads)
        elif scaling is None:
            applies = sound = sound & all_finite(grads)
        else:
            applies = sound & all_finite(grads)
            grads = jax.tree.map(lambda g: g / scaling.scale, grads)
            sound &= applies | scaling.can_shrink
            moving = moving._replace(loss_scale=select(sound, scaling.after(~applies), scaling))

        if moving.pending is None:
            extras = {"value": measures.loss, "value_fn": lambda view: run(view)[0].loss}
            moving = self._update(moving, grads, ids, extras, applies)
        else:
            pending = moving.pending.plus(grads, ids, measures.loss, measures.weight)
            moving = moving._replace(pending=select(applies, pending, moving.pending))
            moving = self.flush(moving, at_least=self.accumulate)
        buffers = select(applies, moving.buffers | written, moving.buffers)
        step = moving.step + (sound if guarded else 1)
        return moving._replace(buffers=buffers, step=step), measures, sound

    def flush(self, moving: Moving, at_least: int = 1) -> Moving:
        """Makes one update from the accumulated gradients, if there are that many batches."""
        pending = moving.pending
        assert pending is not None
        due = pending.batches >= at_least
        grads, ids, loss = pending.mean(moving.weights)
        moving = self._update(moving, grads, ids, {"value": loss, "value_fn": _no_value_fn}, due)
        return moving._replace(pending=select(due, pending.emptied(), pending))

    def _update(
        self,
        moving: Moving,
        grads: Registry,
        ids: Mapping[str, Array],
        extras: dict[str, Any],
        applies: Array | bool,
    ) -> Moving:
        def updated(weights: Registry, opt_state: Any, ema: Any, late: Any) -> Any:
            updates, opt_state = self.optimizer.update(
                grads, opt_state, weights, grad=grads, **extras
            )
            updates, late = corrected(updates, late)
            weights = jax.tree.map(lambda x, u: x + u.astype(x.dtype), weights, updates)
            if (decay := self.ema) is not None:
                ema = jax.tree.map(lambda mean, x: mean + (1 - decay) * (x - mean), ema, weights)
            return weights, opt_state, ema, late

        whole = (moving.weights, moving.opt_state, moving.ema, moving.late)
        old = sparse.gathered(whole, ids)
        if self.accumulate == 1:  # Nearly always true, and a select costs less than a branch.
            new = select(True, updated(*old), old)
            # Rows need no select: for a step that does not apply, the scatter drops them all.
            new = sparse.map_tables(lambda _, rows, __: rows, ids, new, select(applies, new, old))
            ids = {name: jnp.where(applies, x, jnp.iinfo(x.dtype).max) for name, x in ids.items()}
        else:
            new = lax.cond(applies, lambda: select(True, updated(*old), old), lambda: old)
        weights, opt_state, ema, late = sparse.scattered(whole, new, ids)
        return moving._replace(weights=weights, opt_state=opt_state, ema=ema, late=late)


def spoiled_buffers(old: Mapping[str, Array], written: Mapping[str, Array]) -> Array:
    """For each written Buffer, whether finite values in it were replaced by others."""
    lost = [(jnp.isfinite(old[name]) & ~jnp.isfinite(x)).any() for name, x in written.items()]
    return jnp.array(lost, bool)


def _no_value_fn(*args: Any, **kwargs: Any) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )
