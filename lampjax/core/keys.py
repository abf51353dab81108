"""Random keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.core.types import KeyArray


def is_key(x: object) -> bool:
    """Whether `x` is an array of typed JAX keys."""
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_key(key: Any) -> KeyArray:
    """Checks that `key` is one random key, and converts a raw `uint32` key to a typed one."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == "uint32" and shape in ((2,), (4,)):
        # A raw key does not record its generator, so infer the generator from the length: two words
        # mean threefry, and four mean JAX's default if that is an rbg variant, or else rbg.
        default = jax.config.values["jax_default_prng_impl"]
        of_four = default if "rbg" in default else "rbg"
        return jax.random.wrap_key_data(key, impl="threefry2x32" if shape == (2,) else of_four)
    if not is_key(key) or shape != ():
        got = f"{dtype}{shape}" if dtype is not None else type(key).__name__
        raise TypeError(f"key must be one random key, such as jax.random.key(0), but got {got}.")
    return key


def on_data(fn: Callable[[Any], jax.Array], x: Any) -> jax.Array:
    """Applies `fn` to an array, or to the raw bits of random keys, which NumPy cannot hold."""
    if not is_key(x):
        return fn(x)
    return jax.random.wrap_key_data(fn(jax.random.key_data(x)), impl=jax.random.key_impl(x))
