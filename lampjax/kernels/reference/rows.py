"""Reading rows of a table."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison

#: (table, ids) -> table[ids]
Read: TypeAlias = Callable[[Array, Array], Array]


def take_rows(are_cold: bool, table: Array, ids: Array) -> Array:
    """`table[ids]`, for ids that are not negative. An id past the end gets the last row.

    `are_cold` says that the rows are unlikely to be in the processor's cache.
    """
    return jnp.take(table, ids, 0, mode="clip")


def look_up(read: Read, table: Array, ids: Array, valid: Array) -> Array:
    """`table[ids]`, for ids in range. A row that is not `valid` is poisoned, as with NaN."""
    return poison(read(table, ids), valid.reshape(valid.shape + (1,) * (table.ndim - 1)))
