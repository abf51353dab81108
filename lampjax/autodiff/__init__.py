"""Gradients, training passes, and the transforms that work with a pass's keys and Buffers."""

from lampjax.autodiff.checkpointing import remat
from lampjax.autodiff.compiling import jit
from lampjax.autodiff.control import cond, fori_loop, scan, switch, while_loop
from lampjax.autodiff.finite_differences import check_grad
from lampjax.autodiff.folding import fold
from lampjax.autodiff.gradients import (
    backprop,
    grad,
    hessian,
    jacobian,
    value_and_grad,
    vjp,
    zero_grad,
)
from lampjax.autodiff.passes import apply
from lampjax.autodiff.transforms import vmap

__all__ = [
    "apply",
    "backprop",
    "check_grad",
    "cond",
    "fold",
    "fori_loop",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "remat",
    "scan",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
    "zero_grad",
]
