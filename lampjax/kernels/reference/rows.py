"""Reading rows of a table."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison

#: (table, ids) -> table[ids]
Read: TypeAlias = Callable[[Array, Array], Array]


def take_rows(are_cold: bool, table: Array, ids: Array) -> Array:
    """table[ids], for ids that are not negative. One beyond the end gets the last row.

    Rows `are_cold` if they are unlikely to be in the processor's cache.
    """
    return jnp.take(table, ids, 0, mode="clip")


def look_up(read: Read, table: Array, ids: Array, valid: Array) -> Array:
    """The rows `ids`, which are in range. Those that are not `valid` are poisoned."""
    return poison(read(table, ids), valid.reshape(valid.shape + (1,) * (table.ndim - 1)))
