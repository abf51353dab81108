"""A Trainer's compiled functions. Each Trainer has its own, so that it traces its loss afresh."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.train import sparse
from lampjax.train.evaluation import Evaluator
from lampjax.train.loop import Loop
from lampjax.train.placement import Placement
from lampjax.train.state import Fixed, Moving, TrainState, split
from lampjax.train.step import Step, all_finite


def copied(tree: Any) -> Any:
    """`tree` in buffers of its own, which can be donated. Weak types become strong."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x), copy=True), tree)


def _dense_weights_finite(moving: Moving) -> Array:
    tables = sparse.tables(moving.weights)
    return all_finite([x for name, x in moving.weights.arrays().items() if name not in tables])


class Engine:
    def __init__(self, step: Step, placement: Placement) -> None:
        self.step, self.placement = step, placement
        self.loop = Loop(step.__call__, placement, _dense_weights_finite)
        self.evaluate = Evaluator(step.loss, step.compute_dtype, placement)
        self.single = jax.jit(self._single)
        self.single_donating = jax.jit(self._single, donate_argnums=0)
        self.flush = jax.jit(lambda x: placement.constrain(step.flush(x)), donate_argnums=0)
        self.copy = jax.jit(lambda tree: placement.constrain(copied(tree)))
        self._ids = jax.jit(step.ids)

    def _single(self, moving: Moving, fixed: Fixed, batch: Any) -> tuple[Moving, Array]:
        """The new state, and the loss, which is NaN if the step was not sound."""
        moving, measures, sound = self.step(moving, fixed, batch)
        value = jnp.where(sound & _dense_weights_finite(moving), measures.loss, jnp.nan)
        return self.placement.constrain(moving), self.placement.share(value)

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
        return self.placement.put((moving, fixed))

    def with_room(self, moving: Moving, fixed: Fixed, batch: Any) -> Moving:
        """`moving` with space to accumulate the sparse gradients of `batch`."""
        if moving.pending is None or not moving.pending.rows:
            return moving
        ids = self._ids.eval_shape(moving._replace(pending=None), fixed, batch)
        counts = {name: len(rows) * self.placement.processes for name, rows in ids.items()}
        return moving._replace(pending=self.placement.put(moving.pending.with_room(counts)))
