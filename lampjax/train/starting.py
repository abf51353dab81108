"""The state that a Trainer starts from: fresh, or carried over, or given and checked."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.sharding import shapes_of
from lampjax.params import Registry
from lampjax.train.memory import copied, jit_into_huge_pages
from lampjax.train.optim import sparse
from lampjax.train.optim.rowwise import check_rowwise
from lampjax.train.optim.unfreeze import carried, carried_state
from lampjax.train.phase import Phase
from lampjax.train.placement import Placement
from lampjax.train.state import Moving, TrainState, check_not_donated, check_state, joined, split
from lampjax.train.step.accumulate import Pending
from lampjax.train.step.precision import check_master_weights
from lampjax.train.step.step import Step


class Starter:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._started: Callable[[Placement], Callable[[Moving], Moving]] = functools.cache(
            lambda place: jit_into_huge_pages(lambda x: place.constrain(copied(step.started(x))))
        )
        self._opt_structures: dict[object, object] = {}

    def fresh(self, params: Registry, key: jax.Array, placement: Placement) -> TrainState:
        step, weights = self._step, shapes_of(params.trainable)
        for phase in step.phases if step.by_phase else ():
            phase.check(params)
        if not weights:
            raise ValueError("every entry is frozen or a Buffer, so there is nothing to train.")
        check_master_weights(weights)
        for phase in step.phases:
            phase.optimizer.check(phase.weights_of(weights))
            check_rowwise(phase.optimizer, phase.weights_of(weights))
        if step.ema is not None and (tables := sparse.tables(weights)):
            raise ValueError(
                f"ema would touch every row of the sparse table {tables[0]} on every step. Leave "
                "it out, or make the table dense: nn.Embedding(..., sparse=False)."
            )
        moving, fixed = placement.put(split(TrainState(params, (), key, jnp.asarray(np.int32(0)))))
        return joined(self._started(placement)(moving), fixed)

    def carried(
        self, state: TrainState, carry: TrainState, placement: Placement, new_settings: bool
    ) -> TrainState:
        """The fresh `state`, with what it can take over from `carry`."""
        check_state(carry)
        check_not_donated(carry.step)
        step, (fresh, fixed), old = self._step, split(state), placement.put(split(carry)[0])
        for pending in jax.tree.leaves(old.pending, is_leaf=lambda x: isinstance(x, Pending)):
            if pending.batches > 0:
                raise ValueError(
                    f"carry holds the gradients of {pending.batches} batches that no update has "
                    "used yet. Carry a state from the end of an epoch or of an accumulation."
                )
        if step.by_phase and not (
            isinstance(old.opt_state, dict) and old.opt_state.keys() & fresh.opt_state
        ):
            raise ValueError(
                "carry has none of this Trainer's phases. To start afresh, leave it out."
            )

        def of_phase(phase: Phase) -> tuple[Any, Any]:
            own = step.own(phase, fresh.opt_state)
            if step.by_phase and phase.name not in old.opt_state:
                return own, {}
            return carried_state(
                own,
                phase.weights_of(fresh.weights),
                step.own(phase, old.opt_state),
                phase.weights_of(old.weights),
                step.own(phase, old.late),
                new_settings,
            )

        parts = {phase: of_phase(phase) for phase in step.phases}
        ema, scale = carried((fresh.ema, fresh.loss_scale), (old.ema, old.loss_scale))
        moving = fresh._replace(
            opt_state=step.for_each(lambda phase: parts[phase][0]),
            late=step.for_each(lambda phase: parts[phase][1]),
            step=old.step,
            ema=ema,
            loss_scale=scale,
        )
        return joined(placement.copy(moving), fixed, carry.epoch, carry.position)

    def check_suits(self, state: TrainState, needs_values: bool = True) -> None:
        check_state(state)
        check_not_donated(state.step)
        if needs_values and isinstance(state.step, jax.ShapeDtypeStruct):
            raise TypeError(
                "this state has only shapes, from jax.eval_shape, as trainer.lower takes. "
                "To train, make one with trainer.init(params, key)."
            )
        step, weights = self._step, state.params.trainable
        for setting, wanted, held in (
            ("accumulate", step.accumulate > 1, state.pending),
            ("ema", step.ema is not None, state.ema),
            ("precision", step.compute_dtype == "float16", state.loss_scale),
        ):
            if wanted != (held is not None):
                raise ValueError(
                    f"this state comes from a Trainer with another `{setting}`. Make one for this "
                    "Trainer: trainer.init(state.params, key, carry=state)."
                )
        structure = jax.tree.structure(weights)
        if structure not in self._opt_structures:
            fresh = jax.eval_shape(step.new_opt_state, shapes_of(weights))
            self._opt_structures[structure] = jax.tree.structure(fresh)
        if self._opt_structures[structure] != jax.tree.structure(state.opt_state):
            raise ValueError(
                "this state's optimizer state is of another optimizer, or of other frozen flags. "
                "Make a state with trainer.init(params, key), and carry=state to keep the moments."
            )
