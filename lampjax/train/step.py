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
from lampjax.train.optimizers import is_cheap_to_repeat
from lampjax.train.propagation import shows_bad_gradients
from lampjax.train.soundness import all_finite, finite_as_computed, learned, spoiled_buffers
from lampjax.train.state import Fixed, Moving, is_large, params_of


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
    #: Off only to see what an update that was left out would have spoiled.
    checks_updates: bool = True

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

        A guarded step that is not sound returns the state that it was given. Without the guard,
        which accumulation and loss scaling need, the caller must be able to go back, and must check
        that the `learned` values are still finite.
        """
        ticket, ids = self.ticket(moving, fixed), self.ids(moving, fixed, batch)
        scaling = moving.loss_scale

        def run(view: Registry) -> tuple[Measures, dict[str, Array]]:
            return measure(self.loss, sparse.reading(ticket, view, ids), batch)

        @functools.partial(jax.grad, has_aux=True)
        def gradient(view: Registry, scale: Array | None) -> tuple[Array, Any]:
            measures, written = run(view)
            return measures.loss if scale is None else measures.loss * scale, (measures, written)

        view = sparse.gathered(moving.weights, ids)
        (grads, (measures, written)), faults = with_faults(
            lambda: gradient(view, None if scaling is None else scaling.scale)
        )
        sound = measures.sound & ~faults.any() & ~spoiled_buffers(moving.buffers, written).any()
        applies, opt_state = sound, sparse.gathered(moving.opt_state, ids)
        if scaling is not None:
            applies = sound & all_finite(grads)
            grads = jax.tree.map(lambda g: g / scaling.scale, grads)
            # An overflow vanishes at a scale of 0, and the NaN of a missing derivative does not.
            sound &= lax.cond(
                applies,
                lambda: True,
                lambda: scaling.can_shrink & all_finite(gradient(view, 0 * scaling.scale)[0]),
            )
        elif moving.pending is not None or not shows_bad_gradients(self.optimizer, view, opt_state):
            applies = sound = sound & all_finite(grads)

        if moving.pending is None:
            extras = {"value": measures.loss, "value_fn": lambda view: run(view)[0].loss}
            guard = applies if guarded else None
            new, finite = self._update(moving, lambda: grads, ids, extras, guard)
        else:
            pending = moving.pending.plus(grads, ids, measures.loss, measures.weight)
            due = applies & (pending.batches >= self.accumulate)
            new, finite = self._flush(moving._replace(pending=pending), due)
        if not guarded:
            buffers = select(True, moving.buffers | written, moving.buffers)
            return new._replace(buffers=buffers, step=moving.step + 1), measures, sound

        sound &= finite | ~applies
        if scaling is not None:
            new = new._replace(loss_scale=select(sound, scaling.after(~applies), scaling))
        new = new._replace(
            pending=select(applies & sound, new.pending, moving.pending),
            buffers=select(applies & sound, moving.buffers | written, moving.buffers),
            step=moving.step + sound,
        )
        return new, measures, sound

    def flush(self, moving: Moving) -> tuple[Moving, Array]:
        """One update from the gradients accumulated so far, and whether it stayed finite."""
        assert moving.pending is not None
        return self._flush(moving, moving.pending.batches > 0)

    def _flush(self, moving: Moving, due: Array) -> tuple[Moving, Array]:
        pending = moving.pending
        assert pending is not None
        _, ids, loss = pending.mean(moving.weights)
        extras = {"value": loss, "value_fn": _no_value_fn}
        new, finite = self._update(
            moving, lambda: pending.mean(moving.weights)[0], ids, extras, due
        )
        return new._replace(pending=select(due & finite, pending.emptied(), pending)), finite

    def _update(
        self,
        moving: Moving,
        grads: Callable[[], Registry],
        ids: Mapping[str, Array],
        extras: dict[str, Any],
        applies: Array | None,
    ) -> tuple[Moving, Array]:
        """Updates if that `applies` and leaves all finite. With None, it updates unchecked.

        `grads` is a function, so that a batch which only accumulates does not compute their mean.
        """
        whole = (moving.weights, moving.opt_state, moving.ema, moving.late)
        old = sparse.gathered(whole, ids)

        def guarded(applies: Array) -> tuple[Any, Array]:
            update = functools.partial(self._updated, grads(), extras)
            new = update(old)
            if is_large(old) and is_cheap_to_repeat(self.optimizer, *old[:2]):
                # Storing the new state, reading it back and selecting would take three passes and
                # a second copy. This only reads the state to check, and then updates it in place.
                finite = finite_as_computed(learned(*new[:2])) | (not self.checks_updates)
                return lax.cond(applies & finite, update, lambda old: old, old), finite
            finite = all_finite(learned(*new[:2])) | (not self.checks_updates)
            # Rows need no select: for an update that is not kept, the scatter drops them all.
            dense = select(applies & finite, new, old)
            return sparse.map_tables(lambda _, rows, __: rows, ids, new, dense), finite

        finite = jnp.asarray(True)
        if applies is None:
            new = self._updated(grads(), extras, old)
        else:
            if self.accumulate == 1:  # Nearly always true, and a select costs less than a branch.
                new, finite = guarded(applies)
            else:
                new, finite = lax.cond(applies, guarded, lambda _: (old, finite), applies)
            kept = applies & finite
            ids = {name: jnp.where(kept, x, jnp.iinfo(x.dtype).max) for name, x in ids.items()}
        weights, opt_state, ema, late = sparse.scattered(whole, new, ids)
        return moving._replace(weights=weights, opt_state=opt_state, ema=ema, late=late), finite

    def _updated(self, grads: Registry, extras: dict[str, Any], old: Any) -> Any:
        weights, opt_state, ema, late = old
        updates, opt_state = self.optimizer.update(grads, opt_state, weights, grad=grads, **extras)
        updates, late = corrected(updates, late)
        weights = jax.tree.map(lambda x, u: x + u.astype(x.dtype), weights, updates)
        if (decay := self.ema) is not None:
            ema = jax.tree.map(lambda mean, x: mean + (1 - decay) * (x - mean), ema, weights)
        return select(True, (weights, opt_state, ema, late), old)


def _no_value_fn(*args: Any, **kwargs: Any) -> Array:
    raise ValueError(
        "the optimizer evaluates the loss again (a line search), which it cannot do over "
        "accumulated batches. Use accumulate=1 with a larger batch."
    )
