"""The other two stages of a step: proposing a new state, and keeping it if it is finite."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.params import Registry
from lampjax.train.memory import outgrows_cache
from lampjax.train.optim import sparse
from lampjax.train.optim.optimizer import Optimizer, ValueFunction
from lampjax.train.optim.sparse import Ids
from lampjax.train.optim.states import OptState
from lampjax.train.optim.unfreeze import Late, with_late
from lampjax.train.step.finite import all_finite, finite_as_computed, learned, select


class Learned(NamedTuple):
    """What one optimizer's update changes."""

    weights: Registry
    opt_state: OptState
    ema: Registry | None


@dataclasses.dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    late: Late
    ema_decay: Array | float | None
    #: Unchecked, it keeps whatever it proposes, and the caller must be able to go back.
    checked: bool

    def __call__(
        self,
        whole: Learned,
        grads: Callable[[], Registry],
        ids: Ids,
        value: Array,
        value_fn: ValueFunction,
        applies: Array | bool,
        seldom: bool = False,
    ) -> tuple[Learned, Array]:
        """Updates the rows `ids` of sparse tables, and the other weights, if that `applies`.

        The second result is false if the update was left out because it was not finite. `grads` is
        a function so that an update that `seldom` applies does not compute them in between.
        """
        old = sparse.gathered(whole, ids)

        def attempt() -> tuple[Learned, Array]:
            found = grads()
            return self._keep(lambda x: self._propose(x, found, value, value_fn), old, ids, applies)

        if seldom:  # Otherwise a select costs less than a branch.
            new, finite = lax.cond(applies, attempt, lambda: (old, jnp.asarray(True)))
        else:
            new, finite = attempt()
        if self.checked or applies is not True:  # The scatter drops rows with such ids.
            kept = applies & finite
            ids = {name: jnp.where(kept, x, jnp.iinfo(x.dtype).max) for name, x in ids.items()}
        return sparse.scattered(whole, new, ids), finite | jnp.logical_not(applies)

    def _propose(
        self, old: Learned, grads: Registry, value: Array, value_fn: ValueFunction
    ) -> Learned:
        def update(state: OptState) -> tuple[Registry, OptState]:
            return self.optimizer.update(grads, state, old.weights, value, value_fn)

        updates, opt_state = with_late(update, old.opt_state, old.weights, self.late)
        weights = jax.tree.map(lambda x, u: x + u.astype(x.dtype), old.weights, updates)
        ema = old.ema
        if (decay := self.ema_decay) is not None:
            ema = jax.tree.map(lambda mean, x: mean + (1 - decay) * (x - mean), ema, weights)
        return select(True, Learned(weights, opt_state, ema), old)

    def _keep(
        self, propose: Callable[[Learned], Learned], old: Learned, ids: Ids, applies: Array | bool
    ) -> tuple[Learned, Array]:
        new = propose(old)
        if not self.checked:
            return select(applies, new, old), jnp.asarray(True)
        if outgrows_cache(old) and self.optimizer.traced(*old[:2]).is_cheap_to_repeat:
            # Storing the new state, reading it back and selecting would take three passes and a
            # second copy. This only reads the state to check, and then updates it in place.
            finite = finite_as_computed(learned(*new[:2]))
            return lax.cond(applies & finite, propose, lambda old: old, old), finite
        finite = all_finite(learned(*new[:2]))
        # Rows need no select, since those of an update that is not kept are never written.
        dense = select(applies & finite, new, old)
        return sparse.map_entries(lambda _, rows, __: rows, ids, new, dense), finite
