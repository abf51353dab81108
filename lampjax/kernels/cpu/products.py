"""Matrix products for which XLA's own choice of library is a slow one."""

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


def _is_bfloat16(_: None, rows: Array, weight: Array) -> bool:
    """Early XLA uses the processor's bfloat16 instructions only if the result is float32."""
    return EARLY_XLA and rows.dtype == jnp.bfloat16 and len(rows) >= 16


def _wide_forward(_: None, rows: Array, weight: Array) -> tuple[Array, None]:
    return jnp.matmul(rows, weight, preferred_element_type=jnp.float32).astype(rows.dtype), None


def _wide_backward(
    _: None, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    of_rows = jnp.einsum("no,io->ni", g, weight, preferred_element_type=jnp.float32)
    return of_rows.astype(rows.dtype), inner_over_rows(rows, g, jnp.float32).astype(weight.dtype)


NARROW_PRODUCT = Entry("narrow product", "cpu", _forward, _backward, _is_narrow)
BFLOAT16_PRODUCT = Entry("bfloat16 product", "cpu", _wide_forward, _wide_backward, _is_bfloat16)
