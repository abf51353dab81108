"""Matrix products for which XLA would otherwise pick a slow library on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.products import wide_product

#: Before jax 0.11, XLA runs a convolution's whole batch on one thread, and uses a slower library
#: for a product whose left factor is transposed.
EARLY_XLA = jax.__version_info__ < (0, 11)


def inner_over_rows(a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """a.T @ b, for a (..., rows, m) and b (..., rows, n), accumulated in `dtype`."""
    # A row-major left factor is faster. The barrier keeps XLA from optimising the copy away.
    left = lax.platform_dependent(a.mT, cpu=lax.optimization_barrier, default=lambda x: x)
    return jnp.matmul(left, b, preferred_element_type=dtype)


def _is_narrow(transposed: bool, rows: Array, weight: Array) -> bool:
    """Whether the weight has few outputs, as a classifier's has. XLA's gradient is then slow."""
    is_narrow = not transposed and weight.shape[1] < 32 and weight.shape[0] >= 128
    return is_narrow and mesh_of((rows, weight)) is None


def _forward(_: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    return rows @ weight, None


def _backward(_: bool, arrays: tuple[Array, Array], saved: None, g: Array) -> tuple[Array, Array]:
    rows, weight = arrays
    return g @ weight.T, inner_over_rows(rows, g)


def _is_bfloat16(_: bool, rows: Array, weight: Array) -> bool:
    return rows.dtype == jnp.bfloat16


def _wide_forward(transposed: bool, rows: Array, weight: Array) -> tuple[Array, None]:
    """A bfloat16 product that avoids a float32 copy of the weight.

    XLA makes that copy unless the product has at least two rows and a float32 result.
    """
    padded = jnp.pad(rows, ((0, 1), (0, 0))) if len(rows) == 1 else rows
    return wide_product(transposed, padded, weight)[: len(rows)].astype(rows.dtype), None


def _wide_backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    of_weight = inner_over_rows(*((g, rows) if transposed else (rows, g)), jnp.float32)
    return _wide_forward(not transposed, g, weight)[0], of_weight.astype(weight.dtype)


BFLOAT16_PRODUCT = Implementation(
    "bfloat16 product", "cpu", _wide_forward, _wide_backward, _is_bfloat16
)
NARROW_PRODUCT = Implementation("narrow product", "cpu", _forward, _backward, _is_narrow)
