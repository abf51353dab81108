"""Matrix products in the shapes that suit cuBLAS."""

import functools
import os

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.cuda.entry import gpu_entry
from lampjax.kernels.reference.products import product

#: Tensor cores want lengths that are multiples of this.
_TILE = 128
#: With fewer rows, reading the weight takes longer than the arithmetic.
_MANY_ROWS = 512
_PARTS = int(os.environ.get("PARTS", 8))


def _outputs(transposed: bool, weight: Array) -> int:
    return weight.shape[0 if transposed else 1]


def _has_ragged_outputs(transposed: bool, rows: Array, weight: Array) -> bool:
    """As an output layer over 50,257 words has."""
    outputs = _outputs(transposed, weight)
    return len(rows) >= _MANY_ROWS and outputs >= 8 * _TILE and outputs % (_TILE // 2) != 0


def _padded(transposed: bool, rows: Array, weight: Array) -> Array:
    """XLA fuses the slice into whatever reads the result, so only the weight is copied."""
    outputs = _outputs(transposed, weight)
    widths = (0, 0), (0, -outputs % _TILE)
    padded = jnp.pad(weight, widths[::-1] if transposed else widths)
    return product(transposed, rows, padded)[:, :outputs]


PADDED_PRODUCT = gpu_entry("padded product", forward=_padded, supports=_has_ragged_outputs)


def _of_one_row(_: bool, rows: Array, weight: Array) -> Array:
    """As sums of elementwise products, into which XLA fuses the work before and after them.

    Each part of the row has a sum of its own, so that there is work for all of the GPU.
    """
    terms = (widened(weight) * widened(rows).T).reshape(_PARTS, -1, weight.shape[1])
    return functools.reduce(lax.add, jnp.split(terms.sum(1), _PARTS)).astype(rows.dtype)


def _is_one_row(transposed: bool, rows: Array, weight: Array) -> bool:
    is_small = 2**16 <= weight.size <= int(os.environ.get("ONE", 2**24))
    return len(rows) == 1 and not transposed and is_small and len(weight) % _PARTS == 0


PRODUCT_OF_ONE_ROW = gpu_entry("product of one row", forward=_of_one_row, supports=_is_one_row)
