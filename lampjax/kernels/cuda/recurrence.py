"""Recurrence with its loop unrolled, so that a GPU launches several time steps at once."""

import functools

from lampjax.kernels.common.recurrence import backward_steps
from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.recurrence import steps

_UNROLLED = 10

UNROLLED_RECURRENCE = for_gpu(
    "unrolled recurrence",
    forward=functools.partial(steps, unrolled=_UNROLLED),
    backward=functools.partial(backward_steps, unrolled=_UNROLLED),
)
