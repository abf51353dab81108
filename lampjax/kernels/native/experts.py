"""Grouped products with no padding, which read only the matrices of the groups that have rows."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.experts import HIDDEN_UNITS
from lampjax.kernels.common.routing import from_slots, sorted_by_group, to_slots
from lampjax.kernels.implementation import Implementation, OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.experts import ExpertWeights, Mixture
from lampjax.kernels.reference.products import promoted


def _supports(_: object, rows: Array, *others: object) -> bool:
    return rows.dtype in (jnp.float32, jnp.bfloat16) and mesh_of((rows, others)) is None


def _multiply(rows: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    shape = (len(rows), weights.shape[1 if transposed else 2])
    operands = [*promoted(rows, weights), sizes.astype(jnp.int32)]
    return library.call("grouped_product", operands, [shape], [transposed])[0].astype(rows.dtype)


def _forward(_: None, rows: Array, weights: Array, sizes: Array) -> tuple[Array, None]:
    return _multiply(rows, weights, sizes, False), None


def _backward(
    _: None, arrays: tuple[Array, Array, Array], saved: None, g: Array
) -> tuple[Array, Array, None]:
    rows, weights, sizes = arrays
    operands = [rows, g, sizes.astype(jnp.int32)]
    (of_weights,) = library.call("grouped_gradient", operands, [weights.shape])
    return _multiply(g, weights, sizes, True), of_weights.astype(weights.dtype), None


def _mix_experts(
    mixture: Mixture, x: Array, chosen: Array, shares: Array, w: ExpertWeights
) -> Array:
    choices, sizes = sorted_by_group(chosen.ravel(), w.experts)
    tokens = choices.of_tokens(chosen.shape[1])
    (rows,), (share,) = to_slots(x, tokens), to_slots(shares.reshape(-1, 1), choices)

    def multiply(rows: Array, matrices: Array) -> Array:
        return mixture.multiply(None, rows, matrices, sizes)

    gate, up = w.gate.after(rows, multiply), w.up.after(rows, multiply)
    hidden = HIDDEN_UNITS(mixture.activation, gate, up, share)
    return from_slots((w.down.after(hidden, multiply),), tokens)


NATIVE_GROUPS = OpaqueImplementation(
    "native groups", "cpu", _forward, _backward, _supports, library.available
)
SORTED_EXPERTS = Implementation(
    "experts over native groups", "cpu", _mix_experts, None, _supports, library.available
)
