"""Elementwise functions, computed in float32 or better."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened


def activate(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of arrays of one shape and dtype, rounded to that dtype."""
    return function(*map(widened, arrays)).astype(arrays[0].dtype)


def _normal_cdf(x: Array, approximate: bool) -> tuple[Array, Array]:
    """Returns the odd function `2 * Phi(x) - 1` and its derivative. Phi is the normal CDF."""
    if not approximate:
        return lax.erf(x * math.sqrt(0.5)), math.sqrt(2 / math.pi) * jnp.exp(-0.5 * x * x)
    x = jnp.clip(x, -10, 10)  # The cube must not overflow.
    step = jnp.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    return step, math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x) * (1 - step * step)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gelu(x: Array, approximate: bool) -> Array:
    return x * (0.5 + 0.5 * _normal_cdf(x, approximate)[0])


@_gelu.defjvp
def _gelu_jvp(
    approximate: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    # Evaluated at -x so that XLA does not save the forward pass's erf: recomputing is cheaper.
    step, slope = _normal_cdf(-x, approximate)
    return _gelu(x, approximate), tangent * (0.5 * (1 - step + x * slope))


def exact_gelu(x: Array) -> Array:
    return _gelu(x, False)


def tanh_gelu(x: Array) -> Array:
    return _gelu(x, True)


class LeakyReLU(NamedTuple):
    negative_slope: float

    def __call__(self, x: Array) -> Array:
        return jnp.where(x >= 0, x, self.negative_slope * x)


def silu(x: Array) -> Array:
    return x * lax.logistic(x)


def softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


def hard_swish(x: Array) -> Array:
    inside = jnp.where(jnp.abs(x) >= 3, 0, x)
    return jnp.where(x >= 3, x, inside * (inside + 3) / 6)
