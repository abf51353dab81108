"""Softmax, log-softmax, L2 normalisation and cosines, which read each row once each way."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.rowwise import RowScaling, log_probabilities, probabilities, unit

#: The C++ selects a function by its index here, so the order must match source/rowwise.h.
FUNCTIONS = (probabilities, log_probabilities, unit)


def _supports(axes: tuple[int, ...], x: Array, *others: Array) -> bool:
    return (
        axes == (x.ndim - 1,)
        and x.size >= 2**15
        and x.shape[-1] >= 32  # XLA is faster on short rows.
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and all(y.dtype == x.dtype for y in others)
        and mesh_of((x, others)) is None
    )


def _run(scaling: RowScaling, x: Array, g: Array | None = None) -> Array:
    number = FUNCTIONS.index(scaling.function)
    return library.call("scale_rows", [x, g], [library.like(x)], [number])[0]


NATIVE_SCALING = OpaqueImplementation(
    "native scaling of rows",
    "cpu",
    lambda scaling, x: (_run(scaling, x), None),
    lambda scaling, arrays, _, g: (_run(scaling, arrays[0], g),),
    lambda scaling, x: _supports(scaling.axes, x),
    library.available,
)
NATIVE_COSINES = OpaqueImplementation(
    "native cosines",
    "cpu",
    lambda _, x, y: (library.call("cosines", [x, y, None], [x.shape[:-1]])[0], None),
    lambda _, pair, saved, g: tuple(
        library.call("cosines", [*pair, g], [*map(library.like, pair)])
    ),
    lambda axis, x, y: _supports((axis,), x, y),
    library.available,
)
