"""The arithmetic of attention layers, on projections whose heads lie side by side."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.op import Floats, Index, Mask, Tensor, op
from lampjax.ops.attention import attention
from lampjax.ops.kernels.attention import by_head, weights_and_values
from lampjax.ops.kernels.products import promoted
from lampjax.ops.kernels.scores import softmax_terms, split_values
from lampjax.ops.noising import dropout


@op(name="mask_positions")
def visible(x: Floats, mask: Mask, across: int) -> Array:
    """x, with zeros at the positions that the mask hides for every head and all along `across`."""
    return jnp.where(mask.any((-3, across))[..., None], x, 0)


@op(name="attention")
def attend(
    q: Floats,
    k: Floats,
    v: Floats,
    mask: Mask | None,
    heads: int,
    causal: bool,
    rate: float,
    *,
    key: Array | None,
) -> Array:
    """Attention from q (..., T, dim) to k and v. With a key, dropout of the attention weights."""
    width = q.shape[-1] // heads
    return _attend(q, _split(k, width), _split(v, width), mask, causal, rate, key)


@op(name="update_cache")
def stored(cache: Floats, new: Floats, position: Tensor) -> Array:
    """The cache (..., heads, length, width) with `new` (..., T, heads * width) from `position`."""
    dtype = jnp.result_type(cache, new)
    new = _split(new, cache.shape[-1]).swapaxes(-2, -3).astype(dtype)
    return lax.dynamic_update_slice_in_dim(cache.astype(dtype), new, position, cache.ndim - 2)


@op(name="attention")
def attend_to_cache(
    q: Floats,
    keys: Floats,
    values: Floats,
    position: Index,
    mask: Mask | None,
    rate: float,
    *,
    key: Array | None,
) -> Array:
    """Causal `attend`, where the first query stands at `position` of the cache."""
    length, at = keys.shape[-2], position + jnp.arange(q.shape[-2])
    at, fits = check_index(at, length, "decode overflows its cache", "position")
    allowed = jnp.expand_dims(jnp.arange(length) <= at[:, None], range(q.ndim - 1))
    allowed = allowed if mask is None else allowed & mask
    if q.shape[-2] == 1 and key is None:
        y = _one_query(q, keys, values, allowed, hides=mask is not None)
    else:
        y = _attend(q, keys.swapaxes(-2, -3), values.swapaxes(-2, -3), allowed, False, rate, key)
    # A write that overflows is moved back over earlier positions, so all the rows are spoiled.
    return poison(y, fits.all())


def _one_query(q: Array, keys: Array, values: Array, allowed: Array, hides: bool) -> Array:
    """Reads the cache in its own shape: given a reshape, XLA copies all of it at every step."""
    *batch, groups, length, width = keys.shape
    grouped = (*batch, groups, q.shape[-1] // (groups * width))
    allowed = jnp.broadcast_to(allowed, (*batch, q.shape[-1] // width, 1, length))
    # Without a mask, the only hidden positions are the empty ones, which hold zeros.
    values, spoiled = split_values(values, hides)
    queries = q.reshape(*grouped, width) * width**-0.5
    terms, _, total = softmax_terms(queries, keys, spoiled, allowed.reshape(*grouped, length))
    return ((terms / total).astype(values.dtype) @ values).reshape(q.shape)


def _split(x: Array, width: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def _attend(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, rate: float, key: Array | None
) -> Array:
    shape, batch = q.shape, q.shape[:-2]

    def flat(x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])

    q, k, v = flat(_split(q, k.shape[-1])), flat(k), flat(v)
    if mask is not None and len(batch) != 1:
        mask = flat(mask)
    if key is None:
        return attention(q, k, v, mask=mask, causal=causal).value.reshape(shape)
    q, k, v = by_head(*promoted(q, k, v))
    weights, v = weights_and_values(q, k, v, mask, causal)
    return (dropout(weights, rate, key=key).value.astype(v.dtype) @ v).swapaxes(1, 2).reshape(shape)
