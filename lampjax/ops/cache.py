"""Writing into the caches of `nn/cache.py`. These are not public."""

import jax.numpy as jnp
from jax import Array

from lampjax import kernels
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.kernels.native.cache import NATIVE_CACHE


@op
def update_cache(cache: Floats, new: Floats, position: Index, real: Mask) -> Array:
    """Writes `new` into `cache` (..., heads, length, width), with zeros where `real` is false."""
    dtype = jnp.result_type(cache, new)
    cache, new = cache.astype(dtype), jnp.where(real[..., None, :, None], new, 0).astype(dtype)
    return written_at(position, cache, new, -2)


def written_at(position: Array, slots: Array, new: Array, axis: int) -> Array:
    """Writes `new` into `slots` along `axis`, from `position` on, which may differ by row."""
    position = jnp.reshape(position, (-1, *[1] * (slots.ndim - 1)))
    return kernels.write_to_cache(axis, slots, new, position)


def cpu_skips_empty_slots() -> bool:
    """Whether the CPU's attention kernel skips empty slots, so that a long cache costs no time."""
    return NATIVE_CACHE.available()
