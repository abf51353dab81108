"""Writing new tokens into a cache."""

import functools

import jax
from jax import Array, lax


def written_at(axis: int, slots: Array, new: Array, position: Array) -> Array:
    """`slots` with `new` from `position` on along `axis`, which counts from the end.

    There is one position, or one for each row. A write that would overflow is moved back.
    """
    if position.size == 1:
        return lax.dynamic_update_slice_in_dim(slots, new, position.reshape(()), slots.ndim + axis)
    return jax.vmap(functools.partial(written_at, axis))(slots, new, position)
