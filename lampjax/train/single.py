"""Single steps: the code behind `Trainer.step` and `Trainer.lower`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from lampjax.core import devices
from lampjax.core.closures import ClosureJit
from lampjax.core.sharding import shapes_of
from lampjax.core.storage import wrap
from lampjax.core.tuning import TunedJit, is_outside_transforms
from lampjax.core.types import PyTree
from lampjax.train.chunks import BatchSignature, as_batch
from lampjax.train.failures import step_error
from lampjax.train.health import report_unused
from lampjax.train.optim.traced import HyperparamArrays
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache, ProgramsByShape, jit_for
from lampjax.train.runner import hyperparams_of, trace_step_on
from lampjax.train.state import FrozenState, TrainableState, TrainState, split
from lampjax.train.step.accumulate import with_pending_capacity
from lampjax.train.step.measures import Batch
from lampjax.train.step.step import TrainingStep
from lampjax.train.step.traced_step import TracedStep

#: The new state, the losses, and whether the step succeeded.
_Result = tuple[TrainableState, PyTree, jax.Array]
#: The two compiled steps: the optimistic program under True, and the exact program under False.
_Compiled = dict[bool, Callable[[TrainableState, FrozenState, Batch, HyperparamArrays], _Result]]


def _compile(
    traced: TracedStep, placement: Placement, optimistic: bool, donate: bool
) -> TunedJit | ClosureJit:
    def train_step(
        state: TrainableState, frozen: FrozenState, batch: Batch, hyperparams: HyperparamArrays
    ) -> _Result:
        step = traced.step.with_hyperparams(traced.updates, hyperparams)
        assert isinstance(step, TrainingStep)
        with placement.tracing(optimistic):
            state, measures, ok = step(state, frozen, batch)
        losses = step.per_phase(lambda p: jnp.where(ok, measures.scalars[p.name].value, jnp.nan))
        return placement.constrain(state), *placement.replicate((losses, ok))

    return jit_for(traced, placement, train_step, donate_argnums=(0,) * donate)


class SingleSteps:
    """Runs `Trainer.step`. The loss is traced once for each shape of batch, until `forget`."""

    def __init__(self, step: TrainingStep, cache: ProgramCache, reported_unused: set[str]) -> None:
        self._step, self._cache, self._reported_unused = step, cache, reported_unused
        self._known: dict[object, ProgramsByShape[TracedStep, _Compiled]] = {}

    def forget(self) -> None:
        self._known.clear()

    def __call__(
        self, state: TrainState, given: Batch, placement: Placement, donate: bool
    ) -> tuple[TrainState, PyTree]:
        batch, (trainable, frozen) = as_batch(given), placement.put(split(state))
        signature = BatchSignature.of(batch)
        placement.processes.check_same("the batch's shapes", signature)
        key = (jax.tree.structure(state.params), placement, donate)
        if key not in self._known:
            self._known[key] = self._programs(*shapes_of((trainable, frozen)), placement, donate)
        compiled = self._known[key].program(signature)
        traced = self._known[key].traced(signature)
        if traced.sparse_rows:
            trainable = placement.put(with_pending_capacity(trainable, traced.sparse_rows))
        placed_batch = jax.tree.map(placement.put_batch, batch)
        rest = frozen, placed_batch, hyperparams_of(traced.updates, placement)
        # Under a JAX transform the outcome is a tracer, so a failed optimistic step could not be
        # detected and repeated.
        optimistic = placement.gpu is not None and is_outside_transforms()
        after, losses, ok = compiled[optimistic](trainable, *rest)
        if optimistic and not np.asarray(ok):
            after, losses, ok = compiled[False](after, *rest)
        new = state.with_parts(after, frozen)
        if not isinstance(ok, jax.core.Tracer) and not np.asarray(ok):
            error = step_error(f"step {after.step}", self._step, after, frozen, batch, placement)
            vars(error).update(state=new if donate else state)
            raise error
        return new, jax.tree.map(wrap, losses)

    def _programs(
        self, state: TrainableState, frozen: FrozenState, placement: Placement, donate: bool
    ) -> ProgramsByShape[TracedStep, _Compiled]:
        step, reported = self._step, self._reported_unused

        def trace(signature: BatchSignature) -> TracedStep:
            traced = trace_step_on(placement, step, state, frozen, signature)
            report_unused(state.weights, [traced], reported)
            return traced

        def build(traced: TracedStep) -> _Compiled:
            return {x: _compile(traced, placement, x, donate) for x in (False, True)}

        setting = SingleSteps, jax.tree.structure((state, frozen)), placement, donate
        return ProgramsByShape(self._cache, setting, trace, build)


def lower_step(
    step: TrainingStep, state: TrainState, given: Batch, placement: Placement
) -> jax.stages.Lowered:
    """Lowers one step from shapes alone, for devices that this machine need not have."""
    batch, (trainable, frozen) = as_batch(given), split(state)
    signature = BatchSignature.of(batch)
    named = devices.devices_of(state.params) or devices.devices_of(batch)
    if placement.mesh is None:
        gpu = devices.gpu_among(named or jax.local_devices())
        placement = dataclasses.replace(placement, gpu=gpu)
    traced = trace_step_on(placement, step, *shapes_of((trainable, frozen)), signature)
    roomy = jax.eval_shape(
        functools.partial(with_pending_capacity, rows=traced.sparse_rows), trainable
    )
    shapes = roomy, *jax.eval_shape(lambda *x: x, frozen, signature.global_batch(placement))
    if placement.mesh is None:
        shapes = _on_the_devices_given(shapes, (trainable, frozen, batch), named)
    else:
        shapes = _on_the_mesh(shapes, placement)
    hyperparams = [update.on_host for update in traced.updates]
    return _compile(traced, placement, optimistic=True, donate=True).lower(*shapes, hyperparams)


def _on_the_devices_given(shapes: PyTree, given: PyTree, named: set[Any]) -> PyTree:
    """Adds shardings to `shapes`, when there is no mesh.

    If `named` holds a single device, every shape goes on that device. Otherwise a shape takes the
    sharding of its array in `given`, if that array spans several devices.
    """
    if len(named) == 1:
        only = make_single_device_sharding(*named)
        return jax.tree.map(lambda x: x.update(sharding=only), shapes)

    def one(shape: jax.ShapeDtypeStruct, x: Any) -> jax.ShapeDtypeStruct:
        is_spread = len(devices.devices_of(x)) > 1
        return shape.update(sharding=x.sharding if is_spread else None)

    return jax.tree.map(one, shapes, given)


def _on_the_mesh(shapes: PyTree, placement: Placement) -> PyTree:
    """Adds the mesh's shardings to the shapes of the state and the batch."""
    *state, batch = shapes_of(shapes)
    state = jax.tree.map(lambda x, s: x.update(sharding=s), state, placement.shardings(state))

    def of_batch(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(sharding=placement.batch_sharding(len(x) if x.ndim else None))

    return *state, jax.tree.map(of_batch, batch)
