"""Reading the rows of a large table."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.cpu.products import EARLY_XLA
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.rows import take_rows


def _prefetched(are_cold: bool, table: Array, ids: Array) -> Array:
    """Reads the rows after touching each of their cache lines, so that the cache misses overlap."""
    touched = table.at[ids, :: 64 // table.dtype.itemsize].get(mode="clip").sum(1)
    # Both branches of the `where` select the same rows. Its only purpose is to make the real read
    # wait for `touched`.
    ids = jnp.where(jnp.isnan(touched), ids, jnp.minimum(ids, len(table) - 1))
    return take_rows(are_cold, table, ids)


def _unwidened(are_cold: bool, table: Array, ids: Array) -> Array:
    """Reads the rows behind a barrier, which makes the table depend on the ids.

    Otherwise, inside a loop, older XLA would convert the whole table to float32.
    """
    return take_rows(are_cold, *lax.optimization_barrier((table, ids)))


BFLOAT16_ROWS = Implementation(
    "bfloat16 rows", "cpu", _unwidened, supports=lambda _, table, ids: table.dtype == jnp.bfloat16
)
PREFETCHED_ROWS = Implementation(
    "prefetched rows",
    "cpu",
    _prefetched,
    supports=lambda are_cold, table, ids: are_cold and (table.ndim, ids.ndim) == (2, 1),
    available=lambda: not EARLY_XLA,
)
