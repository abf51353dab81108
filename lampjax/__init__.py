"""Functional autodiff and neural networks on JAX."""

from lampjax import nn
from lampjax.core.errors import NonFiniteError, ShapeError
from lampjax.core.storage import TensorLike
from lampjax.ops import *  # noqa: F403  (ops.__all__ lists them, for editors too)
from lampjax.variable import Constant, Variable
