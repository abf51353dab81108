"""Why a step was not sound. The step is run again with every check on, so it may be slow."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.bounds import raising
from lampjax.core.convert import is_inexact
from lampjax.core.errors import NonFiniteError
from lampjax.core.keys import on_data
from lampjax.core.padded import Padded
from lampjax.data.epochs import Rows
from lampjax.debug.explain import explain
from lampjax.debug.tracing import argument_names
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.phase import Phase
from lampjax.train.placement import Placement
from lampjax.train.state import Fixed, Moving
from lampjax.train.step.finite import learned, spoiled_buffers
from lampjax.train.step.measures import Batch, call_loss, measure
from lampjax.train.step.step import Step
from lampjax.train.step.weighing import uneven


def bad_step(
    place: str,
    step: Step,
    moving: Moving,
    fixed: Fixed,
    batch: Batch,
    placement: Placement,
    rows: Rows | None = None,
) -> Exception:
    """The error for a step from this state over `batch`, which holds the examples `rows`."""
    if name := _spoiled(moving.weights.arrays()):
        return NonFiniteError(f"{place}: the weight {name} is not finite before the step.")
    unchecked = dataclasses.replace(step, checked=False)
    for phase in step.phases:
        if moving.step % phase.every:
            continue
        state = step.pass_state(phase, moving, fixed)
        if error := bad_pass(place, phase, state, batch, placement, rows):
            return error
        run = jax.jit(functools.partial(unchecked.run_if_due, phase))
        outcome = run(moving, fixed, jax.tree.map(placement.batch, batch))
        pending = step.own(phase, moving.pending)
        if pending and not pending.agrees_with(outcome.measures.scalars[phase.name]):
            return ValueError(f"{place}: {uneven(phase.name)}")
        moving = outcome.moving
        if error := _bad_update(_in_phase(place, phase), moving):
            return error
    return unexplained(place)


def bad_flush(place: str, step: Step, moving: Moving) -> Exception:
    """The error for a `flush` from this state that did not stay finite."""
    after, _ = jax.jit(dataclasses.replace(step, checked=False).flush)(moving)
    return _bad_update(place, after) or unexplained(place)


def bad_pass(
    place: str,
    phase: Phase,
    state: PassState,
    batch: Batch,
    placement: Placement,
    rows: Rows | None = None,
) -> Exception | None:
    """What is wrong with a phase's loss or its gradient, if anything is."""
    place, inputs = _in_phase(place, phase), _bad_inputs(phase.loss, batch, rows)

    @functools.wraps(phase.loss, updated=())  # So that the report has the names of its arguments.
    def value(params: Registry, *batch: Any) -> jax.Array:
        out = call_loss(phase, dataclasses.replace(state, registry=params), batch)
        return out.scalars[phase.name]

    with jax.set_mesh(None) if placement.mesh else contextlib.nullcontext():
        if placement.mesh is not None:
            state, batch = _on_one_device((state, jax.tree.map(placement.batch, batch)), placement)
        batch = jax.tree.map(jnp.asarray, batch)
        try:
            explain(value, state.registry, *batch, gradient=state.mode.training, argnums=0)
            raising(lambda: measure(phase, state, batch))
            out = call_loss(phase, state, batch)
        except IndexError as error:
            return type(error)(f"{place}: {error}")
        except NonFiniteError as error:
            return NonFiniteError(f"{place}: {inputs}{error}")
        if out.weight is not None and not 0 <= out.weight < np.inf:
            return ValueError(f"{place}: the loss gave the weight {out.weight}, which is no count.")
        spoiled = [x.any() for x in spoiled_buffers(state.registry.arrays(), out.written)]
    for name in itertools.compress(out.written, spoiled):
        return NonFiniteError(f"{place}: {inputs}the Buffer {name} would not stay finite.")
    return None


def _in_phase(place: str, phase: Phase) -> str:
    return place if phase.name == "loss" else f"{place}, phase {phase.name!r}"


def unexplained(place: str) -> Exception:
    return NonFiniteError(
        f"{place}: the loss or its gradient is not finite once compiled, though it is op by op. "
        "Some value is on the edge of overflow."
    )


def _spoiled(values: Mapping[str, Any]) -> str | None:
    """The first name that holds an array which is not finite, if there is one."""
    leaves = ((name, x) for name, held in values.items() for x in jax.tree.leaves(held))
    return next((name for name, x in leaves if not jnp.isfinite(x).all()), None)


def _bad_update(place: str, after: Moving) -> Exception | None:
    """The error for an update that would have led to the state `after`."""
    name = _spoiled(learned(after.weights, after.opt_state))
    if name is None:
        return None
    return NonFiniteError(
        f"{place}: the optimizer made {name} non-finite from a finite gradient, so the update was "
        "left out. Check the learning rate and its schedule, or clip the gradients."
    )


def _on_one_device(tree: Any, placement: Placement) -> Any:
    def moved(x: Any) -> jax.Array:
        return jnp.asarray(placement.to_host(x))

    return jax.tree.map(lambda x: on_data(moved, x) if isinstance(x, jax.Array) else x, tree)


def _bad_inputs(loss: Callable[..., Any], batch: Batch, rows: Rows | None) -> str:
    """A sentence on each input that is not finite."""
    names = argument_names(loss, 1 + len(batch))[1:]
    found = ""
    for path, leaf in jax.tree.leaves_with_path(batch):
        if not is_inexact(leaf.dtype) or not getattr(leaf, "is_fully_addressable", True):
            continue
        x, i = np.atleast_1d(leaf), path[0].idx
        for at in np.argwhere(~np.isfinite(x))[:1]:
            name = names[i] + jax.tree_util.keystr(path[1:])
            own = batch[i].owners(len(x))[at[0]] if isinstance(batch[i], Padded) else at[0]
            row = f"row {own} of the batch" if rows is None else f"row {rows[own]} of the data"
            value = "NaN" if np.isnan(x[tuple(at)]) else x[tuple(at)]
            found += f"input {i} ({name}) holds {value} in {row}. "
    return found
