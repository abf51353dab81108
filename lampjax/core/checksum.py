"""A checksum of an array, which is computed on its devices and does not depend on its sharding."""

import jax
import jax.numpy as jnp
from jax import lax


@jax.jit
def checksum_of(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}"))
    place = jnp.uint32(1)
    for axis, length in enumerate(x.shape):
        place = place * jnp.uint32(length) + lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    # Each word is mixed with its position by a bijection, so changing any one word changes the sum.
    mixed = x.astype(jnp.uint32) ^ (place * jnp.uint32(0x9E3779B1))
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(factor)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)
