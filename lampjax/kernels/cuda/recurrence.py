"""Recurrence with several time steps in each turn of the loop, which a GPU launches as one."""

import functools

from lampjax.kernels.common.recurrence import backward_steps
from lampjax.kernels.cuda.entry import gpu_entry
from lampjax.kernels.reference.recurrence import steps

_UNROLLED = 10

UNROLLED_RECURRENCE = gpu_entry(
    "unrolled recurrence",
    forward=functools.partial(steps, unrolled=_UNROLLED),
    backward=functools.partial(backward_steps, unrolled=_UNROLLED),
)
