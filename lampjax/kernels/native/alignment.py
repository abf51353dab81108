"""CTC's sum over alignments in one call each way, where XLA runs several kernels for each frame."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library

#: The impossible states before each row of a lattice. It matches source/alignment.h.
_MARGIN = 2


def _operands(scores: Array, frames: Array, labels: Array, counts: Array) -> list[Array]:
    return [scores, *(x.astype(jnp.int32) for x in (frames.sum(1), labels, counts))]


def _forward(
    blank: int, scores: Array, frames: Array, labels: Array, counts: Array
) -> tuple[Array, Array]:
    (batch, time, _), states = scores.shape, 2 * labels.shape[1] + 1
    shapes = [(batch,), (batch, time + 1, _MARGIN + states)]
    y, lattices = library.call("align", _operands(scores, frames, labels, counts), shapes, [blank])
    return y, lattices


def _backward(
    blank: int, arrays: tuple[Array, Array, Array, Array], lattices: Array, g: Array
) -> tuple[Array, None, None, None]:
    operands = [*_operands(*arrays), lattices, g]
    (of_scores,) = library.call("align_backward", operands, [arrays[0].shape], [blank])
    return of_scores, None, None, None


NATIVE_ALIGNMENT = OpaqueImplementation(
    "native alignment",
    "cpu",
    _forward,
    _backward,
    lambda _, scores, *others: scores.dtype == jnp.float32 and mesh_of((scores, others)) is None,
    library.available,
)
