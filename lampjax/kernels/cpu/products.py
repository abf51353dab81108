"""Products whose left factor is transposed, as that of a weight's gradient is."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import Entry

#: In these versions XLA gives a convolution's batch to one thread, and hands a product whose left
#: side is transposed to a slower library.
EARLY_XLA = jax.__version_info__ < (0, 11)


def inner_over_rows(a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """a.T @ b, for a (..., rows, m) and b (..., rows, n), accumulated in `dtype`."""
    # A left factor stored by rows is faster. The barrier keeps XLA from folding the copy away.
    left = lax.platform_dependent(a.mT, cpu=lax.optimization_barrier, default=lambda x: x)
    return jnp.matmul(left, b, preferred_element_type=dtype)


def _is_narrow(_: None, rows: Array, weight: Array) -> bool:
    """As a classifier's last weight is. XLA's own gradient for one is slow."""
    return weight.shape[1] < 32 and weight.shape[0] >= 128 and mesh_of((rows, weight)) is None


def _forward(_: None, rows: Array, weight: Array) -> tuple[Array, None]:
    return rows @ weight, None


def _backward(_: None, arrays: tuple[Array, Array], saved: None, g: Array) -> tuple[Array, Array]:
    rows, weight = arrays
    return g @ weight.T, inner_over_rows(rows, g)


NARROW_PRODUCT = Entry("narrow product", "cpu", _forward, _backward, _is_narrow)
