"""Init methods, which give a Parameter its starting value.

Pass one as `init=` to a Parameter or a layer. Any function of `(key, shape, dtype)` works there
too, but the methods here also compare by value, print and pickle. Their arguments may be traced, as
in a sweep of hyperparameters under `vmap`.

The Glorot, He and LeCun methods scale by *fan-in* and *fan-out*, and need at least two axes. They
take the last axis for the outputs and the one before it for the inputs. Any other axes, such as a
convolution's window, multiply both fans.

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
from jax.typing import DTypeLike

from lampjax.core.convert import as_number, is_traced
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.types import KeyArray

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

InitMethod: TypeAlias = Callable[[KeyArray, tuple[int, ...], Any], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Initializer:
    """An init method, held as a name and arguments so that it compares, prints and pickles.

    The functions of `lj.init` make these. There is no need to construct one yourself.

    Attributes:
        name: The name of a function in `jax.nn.initializers`, such as `"normal"`.
        args: The arguments of the function of that name in `lj.init`.

    Raises:
        ValueError: If an argument is NaN or infinite. Only `constant` allows that.
    """

    name: str
    args: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        known = [arg for arg in self.args if not is_traced(arg)]
        if self.name != "constant" and not all(map(math.isfinite, known)):
            raise ValueError(f"init.{self} needs finite arguments.")

    @property
    def is_static(self) -> bool:
        """Whether all arguments are Python numbers, and so can be static under `jax.jit`."""
        return all(isinstance(arg, int | float | complex) for arg in self.args)

    def __call__(
        self, key: KeyArray, shape: Sequence[int], dtype: DTypeLike = "float32"
    ) -> jax.Array:
        """Draws an array. Half precision is drawn in float32 and then rounded.

        Args:
            key: A random key.
            shape: The shape of the array.
            dtype: The dtype of the array. A complex constant stays complex.

        Returns:
            A JAX array of that shape and dtype.
        """
        # An empty shape may have a fan-in or fan-out of 0, which the variance would be divided by.
        if self.name in ("zeros", "ones") or 0 in shape:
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


#: The init method that fills a Parameter with zeros. Pass it as it is: `init=lj.init.zeros`.
zeros = Initializer("zeros")
#: The init method that fills a Parameter with ones. Pass it as it is: `init=lj.init.ones`.
ones = Initializer("ones")


def constant(v: TensorLike) -> Initializer:
    """Fills a Parameter with a given value.

    Args:
        v: A number, or an array that broadcasts to the Parameter's shape.

    Returns:
        The init method.

    Examples:
        >>> lj.Parameter((2,), init=lj.init.constant(0.1))
        Parameter((2,), init=constant(0.1))
    """
    value = unwrap(v)
    is_number = not is_traced(value) and not np.ndim(value)
    return Initializer("constant", (np.asarray(value).item() if is_number else value,))


def uniform(low: TensorLike, high: TensorLike) -> Initializer:
    """Draws uniformly from the interval `[low, high)`.

    Args:
        low: The lower bound, a scalar.
        high: The upper bound, a scalar.

    Returns:
        The init method.

    Raises:
        ValueError: If `low` is greater than `high`, or a bound is not finite.
    """
    bounds = as_number(low, "init.uniform: low"), as_number(high, "init.uniform: high")
    if not any(map(is_traced, bounds)) and bounds[0] > bounds[1]:
        raise ValueError(f"init.uniform needs low <= high but got {bounds[0]:g} and {bounds[1]:g}.")
    return Initializer("uniform", bounds)


def normal(std: TensorLike = 1.0) -> Initializer:
    """Draws from a normal distribution with mean 0.

    Args:
        std: The standard deviation, a scalar.

    Returns:
        The init method.
    """
    return Initializer("normal", (as_number(std, "init.normal: std"),))


def truncated_normal(std: TensorLike = 1.0) -> Initializer:
    """Draws from a normal distribution with mean 0 that is cut off at `±2 * std`.

    Args:
        std: The standard deviation before the cut, a scalar. That of the values is about
            `0.88 * std`.

    Returns:
        The init method.
    """
    return Initializer("truncated_normal", (as_number(std, "init.truncated_normal: std"),))


def glorot_uniform() -> Initializer:
    """Draws uniformly with variance `2 / (fan_in + fan_out)`. This is also called Xavier uniform.

    Returns:
        The init method, for shapes `(..., inputs, outputs)`.
    """
    return Initializer("glorot_uniform")


def glorot_normal() -> Initializer:
    """Draws from a truncated normal with variance `2 / (fan_in + fan_out)`, or Xavier normal.

    Returns:
        The init method, for shapes `(..., inputs, outputs)`.
    """
    return Initializer("glorot_normal")


def he_uniform() -> Initializer:
    """Draws uniformly with variance `2 / fan_in`. This is also called Kaiming uniform.

    Returns:
        The init method, for shapes `(..., inputs, outputs)`.
    """
    return Initializer("he_uniform")


def he_normal() -> Initializer:
    """Draws from a truncated normal with variance `2 / fan_in`, or Kaiming normal.

    Returns:
        The init method, for shapes `(..., inputs, outputs)`.
    """
    return Initializer("he_normal")


def lecun_normal() -> Initializer:
    """Draws from a truncated normal with variance `1 / fan_in`.

    Returns:
        The init method, for shapes `(..., inputs, outputs)`.
    """
    return Initializer("lecun_normal")


def orthogonal(scale: TensorLike = 1.0) -> Initializer:
    """Draws a random matrix with orthonormal columns, or orthonormal rows if it is wide.

    Args:
        scale: A scalar that the matrix is multiplied by.

    Returns:
        The init method, for shapes of at least two axes. The last axis has the columns, and the
        others together have the rows.
    """
    return Initializer("orthogonal", (as_number(scale, "init.orthogonal: scale"),))
