"""The other two stages of a step: proposing a new state, and keeping it if it is finite."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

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
from lampjax.train.step.finite import all_finite, finite_as_computed, learned, norm_of, select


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
    #: There a branch makes the device wait for the host, and so costs more than a select.
    on_gpu: bool
    #: As in `Step`: it may leave out an update that would have been finite.
    optimistic: bool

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
            return self._keep(old, grads(), ids, value, value_fn, applies)

        if seldom and not (self.on_gpu and self._is_cheap(old)):
            new, finite = lax.cond(applies, attempt, lambda: (old, jnp.asarray(True)))
        else:
            new, finite = attempt()
        whole = sparse.scattered(whole, new, ids, applies & finite)
        return whole, finite | jnp.logical_not(applies)

    def _is_cheap(self, old: Learned) -> bool:
        return self.optimizer.traced(old.weights, old.opt_state).is_cheap_to_repeat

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
        self,
        old: Learned,
        grads: Registry,
        ids: Ids,
        value: Array,
        value_fn: ValueFunction,
        applies: Array | bool,
    ) -> tuple[Learned, Array]:
        """The state to go on with, and whether the proposed one was finite."""

        def propose(old: Learned, grads: Registry = grads) -> Learned:
            return self._propose(old, grads, value, value_fn)

        if not self.checked:
            return select(applies, propose(old), old), jnp.asarray(True)
        if not (outgrows_cache(old) and self._is_cheap(old)):
            new = propose(old)
            finite = all_finite(learned(*new[:2]))
            # Rows need no select, since those of an update that is not kept are never written.
            dense = select(applies & finite, new, old)
            return sparse.map_entries(lambda _, rows, __: rows, ids, new, dense), finite
        # Storing the new state, reading it back and selecting would take three passes and a second
        # copy. This only reads to check, and then updates the state in place.
        if self.optimistic:
            finite = _stays_finite_at_the_extremes(propose, old, grads)
        else:
            finite = finite_as_computed(learned(*propose(old)[:2]))
        if not self.on_gpu:
            return lax.cond(applies & finite, propose, lambda old: old, old), finite
        # The barrier keeps XLA from storing what the check computed, to use it again.
        old, finite = lax.optimization_barrier((old, finite))
        return select(applies & finite, propose(old), old), finite


def _stays_finite_at_the_extremes(
    propose: Callable[[Learned, Registry], Learned], old: Learned, grads: Registry
) -> Array:
    """Tries the update on a state of zeros, with gradients that all are 0, or the true ones' norm.

    XLA reduces that to arithmetic on scalars, so only the gradients are read. It finds a moment
    that overflows, a rate that is not finite, and a division by zero. It would miss only a weight
    or a moment that is close to overflow already.
    """
    # Scalars, such as counts and rates, stay as they are.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if x.ndim else x, old)

    def first_elements(gradient: Array | float) -> Any:
        new = propose(zeros, jax.tree.map(lambda g: jnp.full_like(g, gradient), grads))
        return jax.tree.map(lambda x: x[(slice(1),) * x.ndim], learned(*new[:2]))

    norm = norm_of(grads)
    return all_finite((norm, first_elements(0.0), first_elements(norm)))
