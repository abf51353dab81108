"""`Trainer.lower`: one step from shapes alone, for devices that this machine need not have."""

import dataclasses
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

from lampjax.core import devices
from lampjax.core.sharding import shapes_of
from lampjax.core.tuning import TunedJit
from lampjax.train.loop.chunks import as_batch
from lampjax.train.loop.single import one_step
from lampjax.train.loop.training import room_maker
from lampjax.train.placement import Placement
from lampjax.train.programs import Signature
from lampjax.train.state import Fixed, Moving, TrainState, split
from lampjax.train.step.measures import Batch
from lampjax.train.step.step import Step


def lower_step(
    step: Step, state: TrainState, given: Batch, placement: Placement
) -> jax.stages.Lowered:
    batch = as_batch(given)
    signature = Signature.of(batch)
    moving, fixed = split(state)
    with_room = room_maker(step, *shapes_of((moving, fixed)), signature, placement)
    whole = signature.whole_batch(placement)
    shapes = jax.eval_shape(lambda moving, *rest: (with_room(moving), *rest), moving, fixed, whole)
    if placement.mesh is None:
        named = devices.devices_of(state.params) or devices.devices_of(batch)
        shapes = _on_the_devices_given(shapes, (moving, fixed, batch), named)
        gpu = devices.gpu_among(named or jax.local_devices())
        placement = dataclasses.replace(placement, gpu=gpu)
    else:
        shapes = _on_the_mesh(shapes, placement)
    step = step.on(placement, optimistic=True)

    def train_step(moving: Moving, fixed: Fixed, batch: Batch) -> Any:
        return one_step(step, moving, fixed, batch)

    return TunedJit(train_step, donate_argnums=0).lower(*shapes)


def _on_the_devices_given(shapes: Any, given: Any, named: set[Any]) -> Any:
    """With one device named, everything is on that. Otherwise each array keeps its sharding."""
    if len(named) == 1:
        only = make_single_device_sharding(*named)
        return jax.tree.map(lambda x: x.update(sharding=only), shapes)

    def one(shape: jax.ShapeDtypeStruct, x: Any) -> jax.ShapeDtypeStruct:
        is_spread = len(devices.devices_of(x)) > 1
        return shape.update(sharding=x.sharding if is_spread else None)

    return jax.tree.map(one, shapes, given)


def _on_the_mesh(shapes: Any, placement: Placement) -> Any:
    *state, batch = shapes_of(shapes)
    state = jax.tree.map(lambda x, s: x.update(sharding=s), state, placement.shardings(state))

    def of_batch(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(sharding=placement.batch_sharding(len(x) if x.ndim else None))

    return *state, jax.tree.map(of_batch, batch)
