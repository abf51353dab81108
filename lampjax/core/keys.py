"""Random keys."""

from typing import Any

import jax


def check_key(key: Any) -> jax.Array:
    """`key` as one typed JAX key."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == "uint32" and shape == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or shape != ():
        got = f"{dtype}{shape}" if dtype is not None else type(key).__name__
        raise TypeError(f"expected one random key, such as jax.random.key(0), but got {got}.")
    return key
