"""The state that a Trainer starts from: fresh, or carried over, or given and checked."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import is_half
from lampjax.core.sharding import shapes_of
from lampjax.core.tracing.outline import outline_of
from lampjax.params import Registry
from lampjax.train.memory import copied, jit_into_huge_pages
from lampjax.train.optim import sparse, states
from lampjax.train.optim.rowwise import check_rowwise
from lampjax.train.optim.states import OptState
from lampjax.train.optim.unfreeze import carried, carried_state
from lampjax.train.phase import Phase
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache
from lampjax.train.state import (
    LossScale,
    TrainableState,
    TrainState,
    check_not_donated,
    check_state,
    split,
)
from lampjax.train.step.accumulate import Pending
from lampjax.train.step.step import Step


class _FreshOptimizer(NamedTuple):
    """What is known of a new optimizer state for some weights."""

    shapes: OptState
    structure: object
    #: As `TrainState.built_with`.
    settings: dict[str, Any]


class Starter:
    def __init__(self, step: Step, programs: ProgramCache) -> None:
        self._step, self._programs = step, programs
        self._fresh_optimizers: dict[object, _FreshOptimizer] = {}

    def fresh(self, params: Registry, key: jax.Array, placement: Placement) -> TrainState:
        step, weights = self._step, shapes_of(params.trainable)
        for phase in step.phases if step.by_phase else ():
            phase.check(params)
        if not weights:
            raise ValueError("every entry is frozen or a Buffer, so there is nothing to train.")
        for name, x in weights.arrays().items():
            if is_half(x.dtype):
                raise TypeError(
                    f"{name} is {x.dtype}, in which small updates round to nothing. Train "
                    f'params.astype("float32") with Trainer(..., precision="{x.dtype}").'
                )
        fresh = self._fresh_optimizer(weights)
        for phase in step.phases:
            phase.optimizer.check(phase.weights_of(weights), step.own(phase, fresh.shapes))
            check_rowwise(phase.optimizer, phase.weights_of(weights))
        if step.ema is not None and (tables := sparse.tables(weights)):
            raise ValueError(
                f"ema would touch every row of the sparse table {tables[0]} on every step. Leave "
                "it out, or make the table dense: nn.Embedding(..., sparse=False)."
            )
        bare = TrainState(params, (), key, jnp.asarray(np.int32(0)), built_with=fresh.settings)
        trainable, frozen = placement.put(split(bare))
        start = jax.jit(lambda x: placement.constrain(copied(_started(step, x))), inline=True)
        program, results = jax.make_jaxpr(start, return_shape=True)(trainable)
        outline, forms = outline_of(program), jax.tree.structure((trainable, results))
        identity = Starter, outline.key, forms, placement
        compiled = self._programs.get(identity, lambda: jit_into_huge_pages(start), [outline])
        return bare.with_parts(compiled(trainable), frozen)

    def carried(self, state: TrainState, carry: TrainState, placement: Placement) -> TrainState:
        """The fresh `state`, with what it can take over from `carry`."""
        check_state(carry)
        check_not_donated(carry.step)
        step, (fresh, frozen), old = self._step, split(state), placement.put(split(carry)[0])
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
            )

        parts = {phase: of_phase(phase) for phase in step.phases}
        ema, scale = carried((fresh.ema, fresh.loss_scale), (old.ema, old.loss_scale))
        trainable = fresh._replace(
            opt_state=step.for_each(lambda phase: parts[phase][0]),
            late=step.for_each(lambda phase: parts[phase][1]),
            step=old.step,
            ema=ema,
            loss_scale=scale,
        )
        kept = {x: getattr(carry, x) for x in ("epoch", "position", "built_with", "bookmark")}
        state = state.replace(**kept).with_parts(placement.copy(trainable), frozen)
        return self.with_own_settings(state, overrules=True)

    def check_suits(self, state: TrainState, needs_values: bool = True) -> None:
        check_state(state)
        check_not_donated(state.step)
        if needs_values and isinstance(state.step, jax.ShapeDtypeStruct):
            raise TypeError(
                "this state has only shapes, from jax.eval_shape, as trainer.lower takes. "
                "To train, make one with trainer.init(params, key)."
            )
        step = self._step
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
        structure = self._fresh_optimizer(state.params.trainable).structure
        if structure != jax.tree.structure(state.opt_state):
            raise ValueError(
                "this state's optimizer state is of another optimizer, or of other frozen flags. "
                "Make a state with trainer.init(params, key), and carry=state to keep the moments."
            )

    def with_own_settings(self, state: TrainState, overrules: bool = False) -> TrainState:
        """`state`, with the settings that this Trainer's optimizer was built with.

        Where the state's optimizer was built with the same, a value that was set by hand stays.
        Where it was not, such a value raises, unless this Trainer `overrules` it.
        """
        own = self._fresh_optimizer(state.params.trainable).settings
        if state.built_with is own or not (own or state.built_with):
            return state

        def choose(place: str, held: Any) -> Any:
            if place not in own:
                return held
            built = state.built_with.get(place, held)
            is_by_hand, is_new = jnp.any(held != built), jnp.any(own[place] != built)
            is_unclear = is_by_hand & is_new & jnp.any(held != own[place])
            if not (overrules or isinstance(is_unclear, jax.core.Tracer)) and is_unclear:
                raise ValueError(
                    f"opt_state{place} was changed by hand from {built!s} to {held!s}, but this "
                    f"Trainer's optimizer was built with {own[place]!s}. For the former, build it "
                    "with that. For the latter, pass trainer.init(state.params, key, carry=state)."
                )
            return jnp.where(is_new, own[place], held)

        return state.replace(opt_state=states.map_places(choose, state.opt_state), built_with=own)

    def _fresh_optimizer(self, weights: Registry) -> _FreshOptimizer:
        key = jax.tree.structure(weights)
        if key not in self._fresh_optimizers:
            step, shapes = self._step, shapes_of(weights)
            fresh = jax.eval_shape(functools.partial(_new_opt_state, step), shapes)

            def read_settings() -> dict[str, Any]:
                zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
                return states.constant_settings(_new_opt_state(step, zeros))

            # Compiled by hand, it runs also while the caller is being traced.
            settings = (
                states.constant_settings(fresh) and jax.jit(read_settings).lower().compile()()
            )
            on_host = jax.tree.map(np.asarray, settings or {})
            self._fresh_optimizers[key] = _FreshOptimizer(fresh, jax.tree.structure(fresh), on_host)
        return self._fresh_optimizers[key]


def _new_opt_state(step: Step, weights: Registry) -> OptState:
    return step.for_each(lambda phase: phase.optimizer.init(phase.weights_of(weights)))


def _started(step: Step, state: TrainableState) -> TrainableState:
    """The state before the first step, from the weights and Buffers of `state`."""

    def pending(phase: Phase) -> Pending:
        return Pending.start(phase.weights_of(state.weights), step.accumulate)

    return state._replace(
        opt_state=_new_opt_state(step, state.weights),
        ema=None if step.ema is None else state.weights,
        pending=step.for_each(pending) if step.accumulate > 1 else None,
        loss_scale=LossScale.start() if step.compute_dtype == "float16" else None,
        late=step.for_each(lambda _: {}),
    )
