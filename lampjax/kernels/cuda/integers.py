"""One row times integer weights, as in decoding, with no float copy of the weights."""

import functools

from jax import Array, lax

from lampjax.kernels.common.integers import passes_of, scaled_apart
from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.integers import GROUP, IntegerMatrix


def _sums(transposed: bool, row: Array, weight: IntegerMatrix, sizes: object) -> Array:
    """The product as sums, into which XLA fuses the conversion to floats.

    The barrier stops XLA from hoisting that conversion out of a loop over tokens.
    """
    row, weight = lax.optimization_barrier((row, weight))
    if transposed:
        return (weight.unscaled() * row).sum(1)[None]
    if weight.multipliers is None:
        return (weight.unscaled() * row.T).sum(0)[None]
    # Each group is summed term by term. Reshaping the unpacked matrix into groups would make XLA
    # store that matrix in memory.
    values, inputs = weight.values.reshape(-1, GROUP // 2, weight.shape[1]), row.reshape(-1, GROUP)
    halves = (values << 4) >> 4, values >> 4
    groups = sum(
        halves[i % 2][:, i // 2].astype(row.dtype) * inputs[:, i, None] for i in range(GROUP)
    )
    return (groups * weight.multipliers).sum(0)[None]


def _is_one_row(_: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None) -> bool:
    return len(rows) == 1 and sizes is None


_forward, _backward = passes_of(functools.partial(scaled_apart, _sums))
INTEGERS_WITH_ONE_ROW = for_gpu(
    "one row with integers", forward=_forward, backward=_backward, supports=_is_one_row
)
