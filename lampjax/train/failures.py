"""Builds the error for a failed step, by running the step again, slowly, with every check on.

In each function, `where` begins the message, as in "step 12 (epoch 0, batch 12)".
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.bounds import raising
from lampjax.core.convert import is_inexact
from lampjax.core.errors import NonFiniteError
from lampjax.core.keys import on_data
from lampjax.core.padded import Padded
from lampjax.core.types import PyTree
from lampjax.data.epochs import Rows
from lampjax.debug.explain import explain
from lampjax.debug.tracing import argument_names
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.train.chunks import Chunk
from lampjax.train.phase import LossFunction, Phase
from lampjax.train.placement import Placement
from lampjax.train.state import FrozenState, TrainableState
from lampjax.train.step.batch_weights import ambiguous_weight_error
from lampjax.train.step.guard import checked_arrays, newly_non_finite
from lampjax.train.step.measures import Batch, call_loss, measure
from lampjax.train.step.step import EvaluationInputs, EvaluationStep, TrainingStep


def step_error(
    where: str,
    step: TrainingStep,
    state: TrainableState,
    frozen: FrozenState,
    batch: Batch,
    placement: Placement,
    rows: Rows | None = None,
) -> Exception:
    """The error for the failed step from `state` over `batch`.

    `rows` has the indices of the batch's examples in the data set, if those are known.
    """
    if name := _first_non_finite(state.weights.arrays()):
        return NonFiniteError(f"{where}: the weight {name} is not finite before the step.")
    unguarded = dataclasses.replace(step, guarded=False)
    for phase in step.phases:
        if state.step % phase.every:
            continue
        pass_state = step.pass_state(phase, state, frozen)
        if error := _pass_error(where, phase, pass_state, batch, placement, rows):
            return error
        run = jax.jit(functools.partial(unguarded.run_phase, phase))
        outcome = run(state, frozen, jax.tree.map(placement.put_batch, batch))
        pending = step.part_of(phase, state.pending)
        if pending and not pending.agrees_with(outcome.measures.scalars[phase.name]):
            return ValueError(f"{where}: {ambiguous_weight_error(phase.name)}")
        state = outcome.state
        if error := _update_error(_in_phase(where, phase), state):
            return error
    return _unexplained_error(where)


def pending_update_error(where: str, step: TrainingStep, state: TrainableState) -> Exception:
    """The error for an `apply_pending` from this state whose result was not finite."""
    after, _ = jax.jit(dataclasses.replace(step, guarded=False).apply_pending)(state)
    return _update_error(where, after) or _unexplained_error(where)


def evaluation_error(
    where: str,
    step: EvaluationStep,
    index: int,
    inputs: EvaluationInputs,
    chunk: Chunk,
    placement: Placement,
) -> Exception:
    """The error for the evaluation of the chunk's first batch."""
    batch, rows = chunk.first_batch(), chunk.first_rows()
    for phase in step.phases:
        pass_state = step.pass_state(phase, index, inputs)
        if error := _pass_error(where, phase, pass_state, batch, placement, rows):
            return error
    return _unexplained_error(where)


def _pass_error(
    where: str,
    phase: Phase,
    pass_state: PassState,
    batch: Batch,
    placement: Placement,
    rows: Rows | None = None,
) -> Exception | None:
    """The error in a phase's forward or backward pass, or None if both are fine."""
    where, inputs = _in_phase(where, phase), _describe_non_finite_inputs(phase.loss, batch, rows)

    @functools.wraps(phase.loss, updated=())  # So that the report has the names of its arguments.
    def value(params: Registry, *batch: PyTree) -> jax.Array:
        out = call_loss(phase, dataclasses.replace(pass_state, registry=params), batch)
        return out.scalars[phase.name]

    with jax.set_mesh(None) if placement.mesh else contextlib.nullcontext():
        if placement.mesh is not None:
            pass_state, batch = _on_one_device(
                (pass_state, jax.tree.map(placement.put_batch, batch)), placement
            )
        batch = jax.tree.map(jnp.asarray, batch)
        try:
            explain(
                value, pass_state.registry, *batch, gradient=pass_state.mode.training, argnums=0
            )
            raising(lambda: measure(phase, pass_state, batch))
            out = call_loss(phase, pass_state, batch)
        except IndexError as error:
            return type(error)(f"{where}: {error}")
        except NonFiniteError as error:
            return NonFiniteError(f"{where}: {inputs}{error}")
        if out.weight is not None and not 0 <= out.weight < np.inf:
            return ValueError(
                f"{where}: the loss gave the weight {out.weight}, but the metric 'weight' must be "
                "finite and not negative."
            )
        non_finite = [x.any() for x in newly_non_finite(pass_state.registry.arrays(), out.written)]
    for name in itertools.compress(out.written, non_finite):
        return NonFiniteError(f"{where}: {inputs}the Buffer {name} would not stay finite.")
    return None


def _in_phase(where: str, phase: Phase) -> str:
    return where if phase.name == "loss" else f"{where}, phase {phase.name!r}"


def _unexplained_error(where: str) -> Exception:
    return NonFiniteError(
        f"{where}: the loss or its gradient is not finite once compiled, though it is finite when "
        "run op by op. Some value is on the edge of overflow."
    )


def _first_non_finite(values: Mapping[str, PyTree]) -> str | None:
    """The first name in `values` that has a non-finite array, or None."""
    leaves = ((name, x) for name, held in values.items() for x in jax.tree.leaves(held))
    return next((name for name, x in leaves if not jnp.isfinite(x).all()), None)


def _update_error(where: str, after: TrainableState) -> Exception | None:
    """The error for an update whose result was `after`, or None if that is finite."""
    name = _first_non_finite(checked_arrays(after))
    if name is None:
        return None
    return NonFiniteError(
        f"{where}: the optimizer made {name} non-finite from a finite gradient, so the update was "
        "left out. Check the learning rate and its schedule, or clip the gradients."
    )


def _on_one_device(tree: PyTree, placement: Placement) -> PyTree:
    def moved(x: jax.Array) -> jax.Array:
        return jnp.asarray(placement.to_host(x))

    return jax.tree.map(lambda x: on_data(moved, x) if isinstance(x, jax.Array) else x, tree)


def _describe_non_finite_inputs(loss: LossFunction, batch: Batch, rows: Rows | None) -> str:
    """A sentence for each non-finite array of the batch, which names its first bad row."""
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
