"""Why a step was not sound. The step is run again with every check on, so it may be slow."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.bounds import raising
from lampjax.core.convert import is_float
from lampjax.core.errors import NonFiniteError
from lampjax.core.keys import on_data
from lampjax.data.epochs import Rows
from lampjax.debug import explain
from lampjax.debug.tracing import argument_names
from lampjax.params import Registry
from lampjax.params.scope import Ticket
from lampjax.train.measures import measure
from lampjax.train.placement import Placement
from lampjax.train.soundness import learned, spoiled_buffers
from lampjax.train.state import Moving


def diagnose(
    place: str,
    loss: Callable[..., Any],
    ticket: Ticket,
    batch: tuple[Any, ...],
    placement: Placement,
    rows: Rows | None = None,
) -> Exception | None:
    """What is wrong with the pass over `batch`, which holds the examples `rows` of the data."""
    inputs = _bad_inputs(loss, batch, rows)
    if placement.mesh is not None:
        ticket, batch = _on_one_device((ticket, jax.tree.map(placement.batch, batch)), placement)
    batch = jax.tree.map(jnp.asarray, batch)

    @functools.wraps(loss, updated=())  # So that the report has the names of its arguments.
    def value(params: Registry, *batch: Any) -> jax.Array:
        return measure(loss, dataclasses.replace(ticket, registry=params), batch)[0].loss

    try:
        explain(value, ticket.registry, *batch, gradient=ticket.mode.training, argnums=0)
        measures, written = raising(lambda: measure(loss, ticket, batch))
    except IndexError as error:
        return type(error)(f"{place}: {error}")
    except NonFiniteError as error:
        return NonFiniteError(f"{place}: {inputs}{error}")
    if not 0 <= measures.weight < np.inf:
        return ValueError(
            f"{place}: the loss gave the weight {measures.weight}, which is no count."
        )
    spoiled = spoiled_buffers(ticket.registry.arrays(), written)
    for name, is_spoiled in zip(written, spoiled, strict=True):
        if is_spoiled:
            return NonFiniteError(f"{place}: {inputs}the Buffer {name} would not stay finite.")
    return None


def unexplained(place: str) -> Exception:
    return NonFiniteError(
        f"{place}: the loss or its gradient is not finite once compiled, though it is op by op. "
        "Some value is on the edge of overflow."
    )


def spoiled_entry(values: Mapping[str, Any]) -> str | None:
    """The first name that holds an array which is not finite, if there is one."""
    leaves = ((name, x) for name, held in values.items() for x in jax.tree.leaves(held))
    return next((name for name, x in leaves if not jnp.isfinite(x).all()), None)


def bad_update(place: str, after: Moving) -> Exception:
    """The error for an update that would have led to the state `after`."""
    name = spoiled_entry(learned(after.weights, after.opt_state))
    if name is None:
        return unexplained(place)
    return NonFiniteError(
        f"{place}: the optimizer made {name} non-finite from a finite gradient, so the update was "
        "left out. Check the learning rate and its schedule, or clip the gradients."
    )


def _on_one_device(tree: Any, placement: Placement) -> Any:
    def moved(x: Any) -> jax.Array:
        return jnp.asarray(placement.to_host(x))

    return jax.tree.map(lambda x: on_data(moved, x) if isinstance(x, jax.Array) else x, tree)


def _bad_inputs(loss: Callable[..., Any], batch: tuple[Any, ...], rows: Rows | None) -> str:
    """A sentence on each input that is not finite."""
    names = argument_names(loss, 1 + len(batch))[1:]
    found = ""
    for path, leaf in jax.tree.leaves_with_path(batch):
        if not is_float(leaf.dtype) or not getattr(leaf, "is_fully_addressable", True):
            continue
        x, i = np.atleast_1d(leaf), path[0].idx
        for at in np.argwhere(~np.isfinite(x))[:1]:
            name = names[i] + jax.tree_util.keystr(path[1:])
            row = f"row {at[0]} of the batch" if rows is None else f"row {rows[at[0]]} of the data"
            value = "NaN" if np.isnan(x[tuple(at)]) else x[tuple(at)]
            found += f"input {i} ({name}) holds {value} in {row}. "
    return found
