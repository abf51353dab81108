"""Init methods: values that compare, print and pickle. Any `(key, shape, dtype)` callable works.

Those that scale by fan take the last axis for the outputs and the one before it for the inputs.

>>> lj.init.normal(0.02)
normal(0.02)
>>> lj.init.constant(3)(jax.random.key(0), (2,), "float32")
Array([3., 3.], dtype=float32)
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.nn import initializers

__all__ = [
    "Initializer",
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "zeros",
]

InitMethod: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Initializer:
    """An initializer of `jax.nn.initializers`, by name and arguments."""

    name: str
    args: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.name != "constant" and not all(map(math.isfinite, self.args)):
            raise ValueError(f"init.{self} needs finite arguments.")

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: Any = "float32") -> jax.Array:
        if self.name in ("zeros", "ones"):
            return jnp.full(shape, self.name == "ones", dtype)
        if self.name == "constant":
            value = self.args[0]
            return jnp.full(
                shape, value, jnp.result_type(dtype, 1j) if jnp.iscomplexobj(value) else dtype
            )
        drawn = jnp.promote_types(dtype, jnp.float32)
        if drawn.kind == "c" and self.name in ("uniform", "truncated_normal"):
            parts = (self(k, shape, jnp.finfo(drawn).dtype) for k in jax.random.split(key))
            return jax.lax.complex(*parts)
        if self.name == "uniform":
            return jax.random.uniform(key, shape, drawn, *self.args).astype(dtype)
        return getattr(initializers, self.name)(*self.args)(key, shape, drawn).astype(dtype)

    def __repr__(self) -> str:
        if self.name in ("zeros", "ones"):
            return self.name
        return f"{self.name}({', '.join(f'{arg:.4g}' for arg in self.args)})"


zeros = Initializer("zeros")
ones = Initializer("ones")


def constant(v: float) -> Initializer:
    """Every entry is `v`."""
    return Initializer("constant", (v,))


def uniform(low: float, high: float) -> Initializer:
    """Uniform on [low, high)."""
    if low > high:
        raise ValueError(f"init.uniform needs low <= high but got {low} and {high}.")
    return Initializer("uniform", (float(low), float(high)))


def normal(std: float = 1.0) -> Initializer:
    """Normal, with mean 0."""
    return Initializer("normal", (float(std),))


def truncated_normal(std: float = 1.0) -> Initializer:
    """A normal of deviation `std`, cut off at two deviations."""
    return Initializer("truncated_normal", (float(std),))


def glorot_uniform() -> Initializer:
    """Uniform, with variance 2 / (fan in + fan out)."""
    return Initializer("glorot_uniform")


def glorot_normal() -> Initializer:
    """Truncated normal, with variance 2 / (fan in + fan out)."""
    return Initializer("glorot_normal")


def he_uniform() -> Initializer:
    """Uniform, with variance 2 / fan in."""
    return Initializer("he_uniform")


def he_normal() -> Initializer:
    """Truncated normal, with variance 2 / fan in."""
    return Initializer("he_normal")


def lecun_normal() -> Initializer:
    """Truncated normal, with variance 1 / fan in."""
    return Initializer("lecun_normal")


def orthogonal(scale: float = 1.0) -> Initializer:
    """`scale` times a random matrix whose rows or columns are orthonormal."""
    return Initializer("orthogonal", (float(scale),))
