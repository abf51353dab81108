"""The first stage of a step: the gradients of a phase's loss, and whether they are fit to use."""

from typing import NamedTuple

import jax
from jax import Array, lax

from lampjax.autodiff.arguments import conjugated
from lampjax.core import context
from lampjax.core.bounds import with_faults
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.optim import sparse
from lampjax.train.optim.optimizer import ValueFunction
from lampjax.train.optim.sparse import Ids
from lampjax.train.phase import Phase
from lampjax.train.step.finite import all_finite, any_of, spoiled_buffers
from lampjax.train.step.measures import Batch, Buffers, Measures, call_loss, measure
from lampjax.train.step.precision import LossScale


class Gradients(NamedTuple):
    #: Of a sparse table, just the rows `ids`.
    grads: Registry
    ids: Ids
    measures: Measures
    written: Buffers
    value_fn: ValueFunction
    #: Whether training may go on: the indices were in range, and the loss and Buffers are finite.
    sound: Array
    #: Whether they are to be applied. Under float16, those that overflowed are sound and are not.
    usable: Array

    def only_if(self, condition: Array | bool) -> "Gradients":
        return self._replace(sound=self.sound & condition, usable=self.usable & condition)


def looked_up(phase: Phase, state: PassState, weights: Registry, batch: Batch) -> Ids:
    """The rows of the sparse tables among `weights` that the loss reads."""
    return sparse.looked_up(lambda s: call_loss(phase, s, batch), state, sparse.tables(weights))


def gradients(
    phase: Phase, state: PassState, weights: Registry, batch: Batch, scale: Array | None = None
) -> Gradients:
    """The gradients of the loss, times `scale`, with respect to `weights`."""
    ids = looked_up(phase, state, weights, batch)

    def scaled_loss(view: Registry) -> tuple[Array, tuple[Measures, Buffers]]:
        measures, written = measure(phase, sparse.reading(state, view, ids), batch)
        value = measures.scalars[phase.name].value
        return value if scale is None else value * scale, (measures, written)

    def value_fn(view: Registry) -> Array:
        return call_loss(phase, sparse.reading(state, view, ids), batch).scalars[phase.name]

    view = sparse.gathered(weights, ids)
    (grads, (measures, written)), faults = with_faults(
        lambda: jax.grad(scaled_loss, has_aux=True)(view)
    )
    spoiled = spoiled_buffers(state.registry.arrays(), written)
    sound = measures.is_sound(phase.name) & ~faults.any() & ~any_of(spoiled)
    return Gradients(conjugated(grads), ids, measures, written, value_fn, sound, sound)


def scaled_gradients(
    phase: Phase, state: PassState, weights: Registry, batch: Batch, loss_scale: LossScale
) -> Gradients:
    """`gradients` under float16, which are skipped if the scale made them overflow."""
    scale = loss_scale.scale
    found = gradients(phase, state, weights, batch, scale)
    usable = found.usable & all_finite(found.grads)

    def scale_is_to_blame() -> Array:
        # An overflow vanishes at a scale of 0, and the NaN of a missing derivative does not.
        unscaled = gradients(phase, state, weights, batch, 0 * scale)
        return loss_scale.can_shrink & all_finite(unscaled.grads)

    if context.current().optimistic:
        sound = usable
    else:
        sound = found.sound & lax.cond(usable, lambda: True, scale_is_to_blame)
    grads = jax.tree.map(lambda g: g / scale, found.grads)
    return found._replace(grads=grads, sound=sound, usable=usable)
