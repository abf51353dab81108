"""One training step as a pure function. A bad step returns the state that it was given."""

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
from lampjax.train.state import Fixed, Moving, params_of


def all_finite(tree: Any) -> Array:
    # x * 0 is NaN just where x is not finite, and a sum is the fastest reduction there is.
    return sum((jnp.sum(x * 0) for x in jax.tree.leaves(tree)), jnp.zeros((), jnp.float32)) == 0


def _where(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), new, old)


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

    def __call__(self, moving: Moving, fixed: Fixed, batch: Any) -> tuple[Moving, Measures, Array]:
        """The new state, the batch's measures, and whether the step was sound."""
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
        applies = sound & all_finite(grads)
        if scaling is None:
            sound = applies
        else:
            grads = jax.tree.map(lambda g: g / scaling.scale, grads)
            sound &= applies | scaling.can_shrink
            scaling = _where(sound, scaling.after(~applies), scaling)

        if moving.pending is None:
            extras = {"value": measures.loss, "value_fn": lambda view: run(view)[0].loss}
            moving = self._update(moving, grads, ids, extras, applies)
        else:
            pending = moving.pending.plus(grads, ids, measures.loss, measures.weight)
            moving = moving._replace(pending=_where(applies, pending, moving.pending))
            moving = self.flush(moving, at_least=self.accumulate)
        buffers = _where(applies, moving.buffers | written, moving.buffers)
        step = moving.step + sound
        return moving._replace(buffers=buffers, step=step, loss_scale=scaling), measures, sound

    def flush(self, moving: Moving, at_least: int = 1) -> Moving:
        """Makes one update from the accumulated gradients, if there are that many batches."""
        pending = moving.pending
        assert pending is not None
        due = pending.batches >= at_least
        grads, ids, loss = pending.mean(moving.weights)
        moving = self._update(moving, grads, ids, {"value": loss, "value_fn": _no_value_fn}, due)
        return moving._replace(pending=_where(due, pending.emptied(), pending))

    def _update(
        self,
        moving: Moving,
        grads: Registry,
        ids: Mapping[str, Array],
        extras: dict[str, Any],
        applies: Array,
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
            new = _where(applies, updated(*old), old)
        else:
            new = lax.cond(applies, lambda: _like(updated(*old), old), lambda: old)
        weights, opt_state, ema, late = sparse.scattered(whole, new, ids)
        return moving._replace(weights=weights, opt_state=opt_state, ema=ema, late=late)


_like = functools.partial(jax.tree.map, lambda new, old: jnp.astype(new, old.dtype))


def spoiled_buffers(old: Mapping[str, Array], written: Mapping[str, Array]) -> Array:
    """For each written Buffer, whether finite values in it were replaced by others."""
    lost = [(jnp.isfinite(old[name]) & ~jnp.isfinite(x)).any() for name, x in written.items()]
    return jnp.array(lost, bool)


def _no_value_fn(*args: Any, **kwargs: Any) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )
