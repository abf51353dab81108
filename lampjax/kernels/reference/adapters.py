"""A low-rank adapter's two products. Their option is the function that multiplies matrices."""

from jax import Array

from lampjax.kernels.reference.products import Product, promoted


def adapter_down(product: Product, rows: Array, down: Array) -> Array:
    """rows (N, in) times down (in, rank), in their common dtype."""
    return product(False, *promoted(rows, down))


def adapter_up(product: Product, base: Array, low: Array, up: Array) -> Array:
    """base (N, out) plus low (N, rank) times up (rank, out), in the dtype of `base`."""
    return base + product(False, *promoted(low, up)).astype(base.dtype)
