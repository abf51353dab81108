"""A Trainer's compiled functions. Each Trainer has its own, so that it traces its loss afresh."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.errors import NonFiniteError
from lampjax.core.marks import collect
from lampjax.data import Buckets
from lampjax.data.epochs import Rows
from lampjax.ops.attention import AttentionDropout
from lampjax.train import sparse
from lampjax.train.diagnosis import bad_update, diagnose, spoiled_entry
from lampjax.train.evaluation import Evaluator
from lampjax.train.loop import Loop
from lampjax.train.memory import jit_into_huge_pages
from lampjax.train.placement import Placement
from lampjax.train.soundness import all_finite, learned
from lampjax.train.state import Fixed, Moving, TrainState, is_large, split
from lampjax.train.step import Step


def copied(tree: Any) -> Any:
    """`tree` in buffers of its own, which can be donated. Weak types become strong."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x), copy=True), tree)


def _stayed_finite(moving: Moving) -> Array:
    return all_finite(learned(moving.weights, moving.opt_state))


class Engine:
    def __init__(self, step: Step, placement: Placement) -> None:
        self.step, self.placement = step, placement
        self._guarded = Loop(step.__call__, placement)
        unguarded = functools.partial(step, guarded=False)
        self._rewinding = Loop(unguarded, placement, _stayed_finite)
        self._careless = dataclasses.replace(step, checks_updates=False)
        self.evaluate = Evaluator(step.loss, step.compute_dtype, placement)
        self.single = jax.jit(self._single)
        self.single_donating = jax.jit(self._single, donate_argnums=0)
        self.flush = jax.jit(self._flush, donate_argnums=0)
        self.copy = jit_into_huge_pages(lambda tree: placement.constrain(copied(tree)))
        self._ids = jax.jit(step.ids)
        self._opt_structures: dict[Any, Any] = {}

    def loop(self, moving: Moving, batches: object = None) -> Loop:
        """The cheaper way to keep a bad step out of this state.

        Guarding each update can cost a third of a small model's step. Keeping a copy of the state
        for the length of a call costs next to nothing, if it is small and a call has many steps.
        """
        skips_updates = moving.pending is not None or moving.loss_scale is not None
        if (
            skips_updates
            or is_large(moving)
            or sparse.tables(moving.weights)
            or isinstance(batches, Buckets)
        ):
            return self._guarded
        return self._rewinding

    def _single(self, moving: Moving, fixed: Fixed, batch: Any) -> tuple[Moving, Array]:
        """The new state, and the loss, which is NaN if the step was not sound."""
        moving, measures, sound = self.step(moving, fixed, batch)
        value = jnp.where(sound, measures.loss, jnp.nan)
        return self.placement.constrain(moving), self.placement.share(value)

    def _flush(self, moving: Moving) -> tuple[Moving, Array]:
        moving, finite = self.step.flush(moving)
        return self.placement.constrain(moving), self.placement.share(finite)

    def diagnose(
        self, place: str, moving: Moving, fixed: Fixed, batch: Any, rows: Rows | None = None
    ) -> Exception:
        """The error for a step from this state that was not sound."""
        if name := spoiled_entry(moving.weights.arrays()):
            return NonFiniteError(f"{place}: the weight {name} is not finite before the step.")
        ticket = self.step.ticket(moving, fixed)
        if error := diagnose(place, self.step.loss, ticket, batch, self.placement, rows):
            return error
        batch = jax.tree.map(self.placement.batch, batch)
        after, _, _ = jax.jit(self._careless.__call__)(moving, fixed, batch)
        return bad_update(place, after)

    def diagnose_flush(self, place: str, moving: Moving) -> Exception:
        """The error for a `flush` from this state that did not stay finite."""
        return bad_update(place, jax.jit(self._careless.flush)(moving)[0])

    def drops_attention(self, moving: Moving, fixed: Fixed, batch: Any) -> bool:
        def marks() -> list[Array]:
            return [
                x for _, x in collect(lambda: self.step(moving, fixed, batch), AttentionDropout)[1]
            ]

        return bool(jax.eval_shape(marks))

    def parts(self, state: TrainState) -> tuple[Moving, Fixed]:
        """`state` split and on its devices, once it is known to suit this Trainer."""
        moving, fixed = split(state)
        for setting, wanted, held in (
            ("accumulate", self.step.accumulate > 1, moving.pending),
            ("ema", self.step.ema is not None, moving.ema),
            ("precision", self.step.compute_dtype == "float16", moving.loss_scale),
        ):
            if wanted != (held is not None):
                raise ValueError(
                    f"this state comes from a Trainer with another `{setting}`. Make one for this "
                    "Trainer: trainer.init(state.params, key, carry=state)."
                )
        structure = jax.tree.structure(moving.weights)
        if structure not in self._opt_structures:
            fresh = jax.eval_shape(self.step.optimizer.init, moving.weights)
            self._opt_structures[structure] = jax.tree.structure(fresh)
        if self._opt_structures[structure] != jax.tree.structure(moving.opt_state):
            raise ValueError(
                "this state's optimizer state is of another optimizer, or of other frozen flags. "
                "Make a state with trainer.init(params, key), and carry=state to keep the moments."
            )
        return self.placement.put((moving, fixed))

    def with_room(self, moving: Moving, fixed: Fixed, batch: Any) -> Moving:
        """`moving` with space to accumulate the sparse gradients of `batch`."""
        if moving.pending is None or not moving.pending.rows:
            return moving
        ids = self._ids.eval_shape(moving._replace(pending=None), fixed, batch)
        counts = {name: len(rows) * self.placement.processes for name, rows in ids.items()}
        return moving._replace(pending=self.placement.put(moving.pending.with_room(counts)))
