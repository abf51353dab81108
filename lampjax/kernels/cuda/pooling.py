"""Max pooling. JAX's own gradient is a slow scatter, which lets padding win a tie at -inf."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.kernels.common.pooling import MASKED_MAXIMUM
from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.pooling import Windows

_Candidate = tuple[Array, Array]


def _winner(a: _Candidate, b: _Candidate) -> _Candidate:
    """The better of two (value, index) pairs: a NaN, else the larger value, else the first."""
    is_a = (a[0] > b[0]) | jnp.isnan(a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(is_a, a[0], b[0]), jnp.where(is_a, a[1], b[1])


def _at_the_winners(windows: Windows, x: Array) -> Array:
    """Finds the index of each window's maximum, and gathers the values from there."""
    cells = math.prod(x.shape[1:3])
    places = jnp.broadcast_to(
        np.arange(cells, dtype=np.int32).reshape(1, *x.shape[1:3], 1), x.shape
    )
    _, winners = lax.reduce_window(
        (lax.stop_gradient(x), places),
        (np.array(-np.inf, x.dtype), np.int32(cells)),
        _winner,
        (1, *windows.size, 1),
        (1, *windows.stride, 1),
        ((0, 0), *windows.pads, (0, 0)),
    )
    flat, chosen = lax.collapse(x, 1, 3), lax.collapse(winners, 1, 3)
    return jnp.take_along_axis(flat, chosen, 1, mode="promise_in_bounds").reshape(winners.shape)


MASKED_ON_A_GPU = for_gpu(
    MASKED_MAXIMUM.name,
    forward=MASKED_MAXIMUM.forward,
    backward=MASKED_MAXIMUM.backward,
    supports=MASKED_MAXIMUM.supports,
)
MAXIMUM_BY_PLACE = for_gpu("maximum by its place", forward=_at_the_winners)
