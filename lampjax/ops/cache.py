"""Writing into the caches of `nn/cache.py`. These are not public."""

import jax.numpy as jnp
from jax import Array

from lampjax import kernels
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.kernels.native.cache import NATIVE_CACHE


@op
def update_cache(cache: Floats, new: Floats, position: Index, real: Mask) -> Array:
    """`cache` (..., heads, length, width) with the `new` rows, or zeros for those not `real`."""
    dtype = jnp.result_type(cache, new)
    cache, new = cache.astype(dtype), jnp.where(real[..., None, :, None], new, 0).astype(dtype)
    return written_at(position, cache, new, -2)


def written_at(position: Array, slots: Array, new: Array, axis: int) -> Array:
    """`slots` with `new` from `position` on along `axis`. Each row may have its own position."""
    position = jnp.reshape(position, (-1, *[1] * (slots.ndim - 1)))
    return kernels.write_to_cache(axis, slots, new, position)


def cpu_skips_empty_slots() -> bool:
    """Whether a token on a CPU takes no longer when its cache has more empty slots."""
    return NATIVE_CACHE.available()
