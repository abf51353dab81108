"""Reading rows of a table."""

import jax.numpy as jnp
from jax import Array


def take_rows(are_cold: bool, table: Array, ids: Array) -> Array:
    """table[ids], for ids that are not negative. One beyond the end gets the last row.

    Rows `are_cold` if they are unlikely to be in the processor's cache.
    """
    return jnp.take(table, ids, 0, mode="clip")
