"""Matrix products in the shapes that suit cuBLAS."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.products import product

#: With fewer rows, copying the weight to pad it costs more than it saves.
_MANY_ROWS = 512
#: A single row's product is split into partial sums, until there are enough to fill the GPU.
_ENOUGH_SUMS, _MOST_PARTS = 2**14, 8
#: The largest weight for the one-row product. With a larger weight, reading the weight takes far
#: longer than the kernel launches that fusion saves.
_MOST_WEIGHTS = 2**24


def _shortfall(length: int) -> int:
    """How many zeros to pad a length with for tensor cores, which read 8 values at once."""
    return -length % 128 if length >= 1024 and length % 64 else -length % 8


def _needs_padding(_: bool, rows: Array, weight: Array) -> bool:
    """Whether a large product has a width that is no multiple of 8, such as 50,257 tokens."""
    is_large = len(rows) >= _MANY_ROWS and weight.size >= 2**10
    return is_large and any(length % 8 for length in weight.shape)


def _padded(transposed: bool, rows: Array, weight: Array) -> Array:
    """Pads both factors. XLA fuses the rows' padding and the final slice with their neighbours."""
    outputs = weight.shape[0 if transposed else 1]
    rows = jnp.pad(rows, [(0, 0), (0, _shortfall(rows.shape[1]))])
    weight = jnp.pad(weight, [(0, _shortfall(length)) for length in weight.shape])
    return product(transposed, rows, weight)[:, :outputs]


PADDED_PRODUCT = for_gpu("padded product", forward=_padded, supports=_needs_padding)


def _behind_a_barrier(_: None, x: Array) -> Array:
    """Returns `x`. In the backward pass, the barrier makes cuBLAS accumulate its gradients.

    Without it, XLA launches a separate kernel for every second addition.
    """
    return lax.optimization_barrier(x)


GRADIENTS_ADDED_IN_TURN = for_gpu(
    "gradients added in turn",
    forward=_behind_a_barrier,
    supports=lambda _, x: math.prod(x.shape[:-1]) >= _MANY_ROWS,
)


def _of_one_row(_: bool, rows: Array, weight: Array) -> Array:
    """The product as elementwise products and sums, which XLA fuses with their neighbours."""
    outputs = weight.shape[1]
    parts = next((n for n in (1, 2, 4) if n * outputs >= _ENOUGH_SUMS), _MOST_PARTS)
    terms = (widened(weight) * widened(rows).T).reshape(parts, -1, outputs)
    return functools.reduce(lax.add, jnp.split(terms.sum(1), parts)).astype(rows.dtype)


def _is_one_row(transposed: bool, rows: Array, weight: Array) -> bool:
    is_small = 2**16 <= weight.size <= _MOST_WEIGHTS
    return len(rows) == 1 and not transposed and is_small and len(weight) % _MOST_PARTS == 0


PRODUCT_OF_ONE_ROW = for_gpu("product of one row", forward=_of_one_row, supports=_is_one_row)
