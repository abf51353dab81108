"""Softmax, log-softmax and L2 normalisation, which read each row from memory once each way."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.rowwise import RowScaling, log_probabilities, probabilities, unit

#: The C++ selects a function by its index here, so the order must match source/rowwise.h.
FUNCTIONS = (probabilities, log_probabilities, unit)


def _supports(scaling: RowScaling, x: Array) -> bool:
    return (
        scaling.axes == (x.ndim - 1,)
        and x.size >= 2**15
        and x.shape[-1] >= 32  # XLA is faster on short rows.
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and mesh_of(x) is None
    )


def _run(scaling: RowScaling, x: Array, g: Array | None = None) -> Array:
    number = FUNCTIONS.index(scaling.function)
    return library.call("scale_rows", [x, g], [library.like(x)], [number])[0]


NATIVE_SCALING = OpaqueImplementation(
    "native scaling of rows",
    "cpu",
    lambda scaling, x: (_run(scaling, x), None),
    lambda scaling, arrays, _, g: (_run(scaling, arrays[0], g),),
    _supports,
    library.available,
)
