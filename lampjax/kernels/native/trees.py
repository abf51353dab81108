"""All the nodes of a binary Tree-LSTM in one call."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.core.types import PyTree
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.product import multiply
from lampjax.kernels.reference.trees import NodeOrder


def _supports(nodes: int, leaves: Array, own: Array, weight: Array, order: NodeOrder) -> bool:
    return (
        weight.dtype == jnp.float32
        and all(x.dtype == jnp.int32 for x in order)
        and mesh_of((leaves, own, weight, order)) is None
    )


def _forward(nodes: int, leaves: Array, own: Array, weight: Array, order: NodeOrder) -> Any:
    shapes = [leaves.shape, (order.parents.size, weight.shape[1]), (2, nodes, len(weight) // 2)]
    saved = library.call("tree_lstm", [leaves, weight, *order, own], shapes, in_place={0: 0})
    return saved[2], saved


def _backward(nodes: int, arrays: tuple[PyTree, ...], saved: PyTree, cotangent: Array) -> PyTree:
    leaves, own, weight, order = arrays
    operands = [saved[0], weight, *order, saved[1], cotangent, saved[2]]
    shapes = [*(x.shape for x in saved), (order.parents.size, len(weight))]
    of_leaves, of_gates, _, below = library.call(
        "tree_lstm_backward", operands, shapes, in_place={0: 0, 6: 1, 7: 2}
    )
    of_own = of_gates.sum(0, keepdims=True) if len(own) == 1 else of_gates
    return of_leaves, of_own, multiply(below, of_gates, turn_a=True), order


NATIVE_TREES = OpaqueImplementation(
    "native Tree-LSTM", "cpu", _forward, _backward, _supports, library.available
)
