"""Moves rows to the *slots* in which they are multiplied by their group's matrix, and back.

Each move is the gradient of the other, so both passes are gathers, and neither needs a scatter.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.backward import with_backward


class Route(NamedTuple):
    """Maps rows to slots and back. The slots are numbered consecutively across several arrays."""

    #: For each array of slots, the row in each slot. An empty slot has an index past the last row.
    rows: tuple[Array, ...]
    #: (rows, copies): the slots of each row. A row with no slot has an index past the last slot.
    slots: Array

    def of_tokens(self, copies: int) -> "Route":
        """The route for tokens, where this route's rows repeat each token `copies` times."""
        return Route(tuple(x // copies for x in self.rows), self.slots.reshape(-1, copies))


def to_slots(x: Array, route: Route) -> tuple[Array, ...]:
    """The rows of x (N, width) in their slots, with zeros in the empty ones."""
    return with_backward(_to_slots, _to_slots_backward, None, (x, route))


def from_slots(parts: tuple[Array, ...], route: Route) -> Array:
    """For each row, the sum of its slots."""
    return with_backward(_from_slots, _from_slots_backward, None, (parts, route))


def sorted_by_group(groups: Array, count: int) -> tuple[Route, Array]:
    """The route that sorts rows by their `groups` (N,), and the sizes of the `count` groups."""
    order = jnp.argsort(groups).astype(jnp.int32)
    sizes = (groups[None] == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
    return Route((order,), jnp.argsort(order).astype(jnp.int32)[:, None]), sizes


def rows_or(x: Array, index: Array, filler: int) -> Array:
    """x[index], with `filler` where the index is past the end."""
    return jnp.take(x, index, 0, mode="fill", fill_value=filler)


def _to_slots(_: None, x: Array, route: Route) -> tuple[tuple[Array, ...], None]:
    return tuple(rows_or(x, rows, 0) for rows in route.rows), None


def _from_slots(_: None, parts: tuple[Array, ...], route: Route) -> tuple[Array, None]:
    slots = jnp.concatenate([lax.collapse(x, 0, x.ndim - 1) for x in parts])
    return widened(rows_or(slots, route.slots, 0)).sum(1).astype(slots.dtype), None


def _to_slots_backward(
    _: None, arrays: tuple[Array, Route], saved: None, g: tuple[Array, ...]
) -> tuple[Array, Route]:
    return _from_slots(None, g, arrays[1])[0], arrays[1]


def _from_slots_backward(
    _: None, arrays: tuple[tuple[Array, ...], Route], saved: None, g: Array
) -> tuple[tuple[Array, ...], Route]:
    return _to_slots(None, g, arrays[1])[0], arrays[1]
