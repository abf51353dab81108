"""Activation functions. Each is elementwise, and turns a NaN into a NaN."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.op import Floats, Inexact, op
from lampjax.kernels import activate, gated
from lampjax.kernels.reference import activations
from lampjax.kernels.reference.products import promoted


def positive_part(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


@op
def relu(x: Floats) -> Array:
    """max(x, 0), with gradient 0 at 0.

    >>> lj.relu([-1.0, 0.0, 2.0]).numpy()
    array([0., 0., 2.], dtype=float32)
    """
    return positive_part(x)


@op
def leaky_relu(x: Floats, negative_slope: float = 0.01) -> Array:
    """x where x >= 0, and `negative_slope` * x elsewhere.

    >>> lj.leaky_relu([-2.0, 3.0], 0.25).numpy()
    array([-0.5,  3. ], dtype=float32)
    """
    return jnp.where(x >= 0, x, negative_slope * x).astype(x.dtype)


def _elu(x: Array, alpha: float) -> Array:
    # The unused side must not overflow, or its zero cotangent would meet an infinity.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x)))


@op(widen=True)
def elu(x: Floats, alpha: float = 1.0) -> Array:
    """x where x > 0, and alpha * (exp(x) - 1) elsewhere. The gradient at 0 is alpha.

    >>> lj.elu([-1000.0, 2.0]).numpy()
    array([-1.,  2.], dtype=float32)
    """
    return _elu(x, alpha)


@op(widen=True)
def selu(x: Floats) -> Array:
    """1.0507 * elu(x, 1.6733), which keeps a mean of 0 and a variance of 1 through a deep net.

    >>> lj.selu([-1000.0, 1.0]).numpy().round(3)
    array([-1.758,  1.051], dtype=float32)
    """
    return 1.0507009873554805 * _elu(x, 1.6732632423543772)


@op
def gelu(x: Floats, approximate: bool = False) -> Array:
    """x * (1 + erf(x / sqrt(2))) / 2.

    `approximate` puts tanh(sqrt(2 / pi) * (x + 0.044715 x**3)) in place of the erf, as GPT-2 does.

    >>> lj.gelu([-1.0, 0.0, 1.0]).numpy().round(3)
    array([-0.159,  0.   ,  0.841], dtype=float32)
    """
    return activate(activations.tanh_gelu if approximate else activations.exact_gelu, x)


@op
def sigmoid(x: Inexact) -> Array:
    """1 / (1 + exp(-x)).

    >>> lj.sigmoid([-1000.0, 0.0, 1000.0]).numpy()
    array([0. , 0.5, 1. ], dtype=float32)
    """
    return activate(lax.logistic, x)


@op
def silu(x: Floats) -> Array:
    """x * sigmoid(x).

    >>> lj.silu([0.0, 1.0]).numpy().round(3)
    array([0.   , 0.731], dtype=float32)
    """
    return activate(activations.silu, x)


@op
def swish1(x: Floats) -> Array:
    """`silu`, by the name of Swish with a slope of 1.

    >>> lj.swish1([0.0, 1.0]).numpy().round(3)
    array([0.   , 0.731], dtype=float32)
    """
    return activate(activations.silu, x)


@op
def swiglu(gate: Floats, up: Floats) -> Array:
    """swish1(gate) * up, for two tensors of one shape."""
    return gated(None, *promoted(gate, up))


@op
def hard_swish(x: Floats) -> Array:
    """x * clip(x + 3, 0, 6) / 6. The gradient is 0 at -3 and 1 at 3.

    >>> lj.hard_swish([-4.0, 1.5, 4.0]).numpy()
    array([0.   , 1.125, 4.   ], dtype=float32)
    """
    return activate(activations.hard_swish, x)


@op(widen=True)
def softsign(x: Floats) -> Array:
    """x / (1 + abs(x)).

    >>> lj.softsign([-1.0, 3.0]).numpy()
    array([-0.5 ,  0.75], dtype=float32)
    """
    return x / (1 + jnp.abs(x))


@op
def softplus(x: Floats, beta: float = 1.0) -> Array:
    """log(1 + exp(beta * x)) / beta: a smooth relu, sharper as beta grows.

    >>> lj.softplus([0.0, 1000.0]).numpy().round(3).tolist()  # doctest: +NUMBER
    [0.693, 1000.0]
    """
    if not isinstance(beta, Array) and beta == 0:
        raise ValueError("beta divides the result, so it must not be 0.")
    if not isinstance(beta, Array) and beta == 1:
        return activate(activations.softplus, x)
    return (activate(activations.softplus, beta * widened(x)) / beta).astype(x.dtype)
