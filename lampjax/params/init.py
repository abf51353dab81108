"""Init methods: values that compare, print and pickle. Any `(key, shape, dtype)` callable works.

Those that scale by fan take the last axis for the outputs and the one before it for the inputs.
Arguments may be traced, as in a sweep under `vmap`.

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
import numpy as np
from jax.nn import initializers

from lampjax.core.convert import as_number, is_traced
from lampjax.core.storage import TensorLike, unwrap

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
    args: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        known = [arg for arg in self.args if not is_traced(arg)]
        if self.name != "constant" and not all(map(math.isfinite, known)):
            raise ValueError(f"init.{self} needs finite arguments.")

    @property
    def is_static(self) -> bool:
        """Whether its arguments are plain numbers, so that it can key compiled code."""
        return all(isinstance(arg, int | float | complex) for arg in self.args)

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: Any = "float32") -> jax.Array:
        if self.name in ("zeros", "ones") or 0 in shape:  # An empty shape has no fan to divide by.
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
        shown = ("..." if is_traced(arg) or np.ndim(arg) else f"{arg:.4g}" for arg in self.args)
        return f"{self.name}({', '.join(shown)})"


zeros = Initializer("zeros")
ones = Initializer("ones")


def constant(v: TensorLike) -> Initializer:
    """Every entry is `v`."""
    value = unwrap(v)
    is_number = not is_traced(value) and not np.ndim(value)
    return Initializer("constant", (np.asarray(value).item() if is_number else value,))


def uniform(low: TensorLike, high: TensorLike) -> Initializer:
    """Uniform on [low, high)."""
    bounds = as_number(low, "init.uniform: low"), as_number(high, "init.uniform: high")
    if not any(map(is_traced, bounds)) and bounds[0] > bounds[1]:
        raise ValueError(f"init.uniform needs low <= high but got {bounds[0]:g} and {bounds[1]:g}.")
    return Initializer("uniform", bounds)


def normal(std: TensorLike = 1.0) -> Initializer:
    """Normal, with mean 0."""
    return Initializer("normal", (as_number(std, "init.normal: std"),))


def truncated_normal(std: TensorLike = 1.0) -> Initializer:
    """A normal of deviation `std`, cut off at two deviations."""
    return Initializer("truncated_normal", (as_number(std, "init.truncated_normal: std"),))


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


def orthogonal(scale: TensorLike = 1.0) -> Initializer:
    """`scale` times a random matrix whose rows or columns are orthonormal."""
    return Initializer("orthogonal", (as_number(scale, "init.orthogonal: scale"),))
