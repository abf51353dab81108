"""Checksums of arrays, computed where they are and the same however they are sharded."""

import hashlib
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def checksum(x: Any) -> int:
    return zlib.crc32(x.tobytes()) if isinstance(x, np.ndarray) else int(_on_device(x))


def digest(checksums: Mapping[str, Any]) -> str:
    return hashlib.sha256(ascii(sorted(checksums.items())).encode()).hexdigest()


@jax.jit
def _on_device(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}"))
    place = jnp.uint32(1)
    for axis, length in enumerate(x.shape):
        place = place * jnp.uint32(length) + lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    # Each word goes through a bijection of its own, so that one changed word always shows.
    mixed = x.astype(jnp.uint32) ^ (place * jnp.uint32(0x9E3779B1))
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(factor)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)
