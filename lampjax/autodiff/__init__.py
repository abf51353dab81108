"""Gradients, training passes, and the transforms that carry a pass along."""

from lampjax.autodiff.control import cond, scan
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
from lampjax.autodiff.transforms import jit, remat, vmap

__all__ = [
    "apply",
    "backprop",
    "check_grad",
    "cond",
    "fold",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "remat",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
    "zero_grad",
]
