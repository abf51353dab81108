"""LoRA products in the base layer's bfloat16, since their time goes to memory traffic."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.products import Product


def _down(product: Product, rows: Array, down: Array) -> Array:
    return product(False, rows, down.astype(rows.dtype)).astype(jnp.result_type(rows, down))


def _up(product: Product, base: Array, low: Array, up: Array) -> Array:
    update = product(False, low.astype(base.dtype), up.astype(base.dtype))
    # cuBLAS can fuse this addition into either product. The barrier makes it choose the base
    # layer's large product, which has memory bandwidth to spare.
    return base + lax.optimization_barrier(update)


def _in_bfloat16(_: Product, rows: Array, *others: Array) -> bool:
    """Whether the rows are bfloat16. In float16, the adapters' gradients could underflow."""
    return rows.dtype == jnp.bfloat16


BFLOAT16_DOWN = for_gpu("narrow adapter input", forward=_down, supports=_in_bfloat16)
BFLOAT16_UP = for_gpu("narrow adapter output", forward=_up, supports=_in_bfloat16)
