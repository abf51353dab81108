"""Reading rows of a large table."""

from jax import Array


def take_rows(_: None, table: Array, ids: Array) -> Array:
    """table[ids], for ids (N,). One beyond the end gets the last row."""
    return table.at[ids].get(mode="clip")
