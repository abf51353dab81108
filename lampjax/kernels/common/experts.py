"""Grouped products as batched products of equal blocks of rows, whatever the groups' sizes.

Each group has one block of its own, which reads the group's matrix in place. Its other rows fill
*spare* blocks, whose matrices are gathered. There are as many spare blocks as the worst case needs,
so no row is dropped, and no shape or branch depends on the data.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.kernels.backward import with_backward
from lampjax.kernels.common.routing import Route, from_slots, rows_or, sorted_by_group, to_slots
from lampjax.kernels.cuda.helpers import recomputing
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.experts import ExpertWeights, Mixture, hidden_units

#: On an accelerator, gathering a matrix takes about as long as multiplying this many rows by it.
_ROWS_A_GATHER = 360
#: Tensor cores work on this many rows at once.
_TILE = 64

HIDDEN_UNITS = recomputing("experts' hidden units", hidden_units)


class _Blocks(NamedTuple):
    #: Maps the rows, sorted by group, to slots in arrays of shape (blocks, height).
    route: Route
    #: For each array of slots, the group of each block. It is None for the groups' own blocks.
    owners: tuple[Array | None, ...]


def _height(rows: int, groups: int, largest: int) -> int:
    """The number of rows in a block.

    Tall blocks hold more padding. Short blocks are more numerous, so more matrices are gathered.
    """
    if rows <= groups:
        return 1
    best = math.sqrt(_ROWS_A_GATHER * rows / groups)
    return largest if largest <= 2 * best else _TILE * math.ceil(best / _TILE)


def _blocks(sizes: Array, rows: int, largest: int) -> _Blocks:
    """Assigns `rows` rows to blocks, for groups with these `sizes`, none above `largest`."""
    groups, ends = len(sizes), sizes.cumsum()
    height, starts = _height(rows, groups, largest), ends - sizes
    # With few rows, as in decoding, groups get no block of their own. All blocks are spare blocks,
    # so only the matrices that the rows need are read.
    own = height if rows > groups else 0
    spares = 0 if own >= largest else -(-(rows - own) // height)
    needed = (jnp.maximum(sizes - own, 0) + height - 1) // height
    first_spares = needed.cumsum() - needed

    def filled(first: Array, end: Array) -> Array:
        places = first[:, None] + jnp.arange(height)[None]
        return jnp.where(places < end[:, None], places, rows)

    parts: list[tuple[Array, Array | None]] = [(filled(starts, ends), None)] if own else []
    if spares:
        owners = jnp.minimum(_count_passed(first_spares + needed, spares), groups - 1)
        earlier = jnp.arange(spares) - first_spares[owners]
        parts.append((filled(starts[owners] + own + earlier * height, ends[owners]), owners))
    group = jnp.minimum(_count_passed(ends, rows), groups - 1)
    rank = jnp.arange(rows) - starts[group]
    slots = jnp.where(rank < own, group * own, (groups - 1) * own + first_spares[group] * height)
    slots = jnp.where(jnp.arange(rows) < ends[-1], slots + rank, groups * own + spares * height)
    return _Blocks(Route(tuple(x for x, _ in parts), slots[:, None]), tuple(x for _, x in parts))


def _count_passed(ends: Array, count: int) -> Array:
    """For each `i` in `range(count)`, the number of `ends` that are at most `i`."""
    return (ends[None] <= jnp.arange(count)[:, None]).sum(1)


def _multiply(blocks: Array, weights: Array, owners: Array | None) -> Array:
    if owners is None:
        return blocks @ weights
    return with_backward(_spare_forward, _spare_backward, None, (blocks, weights, owners))


def _spare_forward(_: None, blocks: Array, weights: Array, owners: Array) -> tuple[Array, Array]:
    matrices = jnp.take(weights, owners, 0, mode="clip")
    if blocks.shape[1] > 1:
        return blocks @ matrices, matrices
    # XLA fuses the gather into this sum, and makes no copy of the matrices.
    sums = (widened(blocks).mT * widened(matrices)).sum(1, keepdims=True)
    return sums.astype(blocks.dtype), matrices


def _spare_backward(
    _: None, arrays: tuple[Array, Array, Array], matrices: Array, g: Array
) -> tuple[Array, Array, None]:
    """Sums the weight gradients of each group's blocks with a matrix product.

    A scatter-add would be slower, and would round at each addition.
    """
    blocks, weights, owners = arrays
    is_owner = (jnp.arange(len(weights))[:, None] == owners[None]).astype(g.dtype)
    return g @ matrices.mT, jnp.tensordot(is_owner, blocks.mT @ g, 1), None


def _grouped_product(_: None, rows: Array, weights: Array, sizes: Array) -> Array:
    route, owners = _blocks(sizes, len(rows), len(rows))
    parts = zip(to_slots(rows, route), owners, strict=True)
    return from_slots(tuple(_multiply(x, weights, groups) for x, groups in parts), route)


def _mix_experts(
    mixture: Mixture, x: Array, chosen: Array, shares: Array, w: ExpertWeights
) -> Array:
    """Runs the experts, keeping the rows in their blocks from the first product to the last."""
    ((order,), places), sizes = sorted_by_group(chosen.ravel(), w.experts)
    blocks = _blocks(sizes, chosen.size, largest=len(x))
    in_slots = tuple(rows_or(order, rows, chosen.size) for rows in blocks.route.rows)
    choices = Route(in_slots, blocks.route.slots[places[:, 0]])
    tokens = choices.of_tokens(chosen.shape[1])

    def experts(rows: Array, share: Array, owners: Array | None) -> Array:
        multiply = functools.partial(_multiply, owners=owners)
        gate, up = w.gate.after(rows, multiply), w.up.after(rows, multiply)
        return w.down.after(HIDDEN_UNITS(mixture.activation, gate, up, share), multiply)

    inputs = to_slots(x, tokens), to_slots(shares.reshape(-1, 1), choices), blocks.owners
    return from_slots(tuple(map(experts, *inputs)), tokens)


GROUPS_IN_BLOCKS = Implementation("groups in blocks", None, _grouped_product)
EXPERTS_IN_BLOCKS = Implementation("experts in blocks", None, _mix_experts)
