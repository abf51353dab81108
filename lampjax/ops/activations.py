"""Activation functions. Each is elementwise, and turns a NaN into a NaN."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.op import Floats, Inexact, op
from lampjax.kernels import activate, gated
from lampjax.kernels.reference import activations
from lampjax.kernels.reference.products import promoted


def positive_part(x: Array) -> Array:
    """`max(x, 0)` on a plain array. It keeps NaN, and its gradient at 0 is 0."""
    return jnp.where(x <= 0, 0, x)


@op
def relu(x: Floats) -> Array:
    """Computes the rectified linear unit, `max(x, 0)`, elementwise.

    The gradient at 0 is 0.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.relu([-1.0, 0.0, 2.0]).numpy()
        array([0., 0., 2.], dtype=float32)
    """
    return positive_part(x)


@op(widen="later")
def leaky_relu(x: Floats, negative_slope: float = 0.01) -> Array:
    """Keeps each entry that is at least 0, and multiplies the others by `negative_slope`.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        negative_slope: The factor for negative entries.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.leaky_relu([-2.0, 3.0], 0.25).numpy()
        array([-0.5,  3. ], dtype=float32)
    """
    return activate(activations.LeakyReLU(negative_slope), x)


def _elu(x: Array, alpha: float) -> Array:
    # The unused branch must not overflow: its gradient would be 0 * inf, which is NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x)))


@op(widen=True)
def elu(x: Floats, alpha: float = 1.0) -> Array:
    """Computes the exponential linear unit, elementwise.

    It is `x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere. The gradient at 0 is `alpha`.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        alpha: The scale of the negative side, which approaches `-alpha`.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.elu([-1000.0, 2.0]).numpy()
        array([-1.,  2.], dtype=float32)
    """
    return _elu(x, alpha)


@op(widen=True)
def selu(x: Floats) -> Array:
    """Computes the scaled exponential linear unit, `1.0507 * elu(x, 1.6733)`, elementwise.

    These constants keep activations at a mean of 0 and a variance of 1 through a deep network.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.selu([-1000.0, 1.0]).numpy().round(3)
        array([-1.758,  1.051], dtype=float32)
    """
    return 1.0507009873554805 * _elu(x, 1.6732632423543772)


@op
def gelu(x: Floats, approximate: bool = False) -> Array:
    """Computes the Gaussian error linear unit, `x * (1 + erf(x / sqrt(2))) / 2`, elementwise.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        approximate: Whether to replace the `erf` term with
            `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))`, as GPT-2 does.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.gelu([-1.0, 0.0, 1.0]).numpy().round(3)
        array([-0.159,  0.   ,  0.841], dtype=float32)
    """
    return activate(activations.tanh_gelu if approximate else activations.exact_gelu, x)


@op
def sigmoid(x: Inexact) -> Array:
    """Computes the logistic function, `1 / (1 + exp(-x))`, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.sigmoid([-1000.0, 0.0, 1000.0]).numpy()
        array([0. , 0.5, 1. ], dtype=float32)
    """
    return activate(lax.logistic, x)


@op
def silu(x: Floats) -> Array:
    """Computes the sigmoid linear unit, `x * sigmoid(x)`, elementwise.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.silu([0.0, 1.0]).numpy().round(3)
        array([0.   , 0.731], dtype=float32)
    """
    return activate(activations.silu, x)


@op
def swish1(x: Floats) -> Array:
    """The same as [`lj.silu`][lj.silu], which is also known as Swish with a slope of 1.

    Examples:
        >>> lj.swish1([0.0, 1.0]).numpy().round(3)
        array([0.   , 0.731], dtype=float32)
    """
    return activate(activations.silu, x)


@op
def swiglu(gate: Floats, up: Floats) -> Array:
    """Computes `silu(gate) * up`, for two tensors of one shape."""
    return gated(None, *promoted(gate, up))


@op
def hard_swish(x: Floats) -> Array:
    """Computes `x * clip(x + 3, 0, 6) / 6`, a cheap approximation of `silu`, elementwise.

    The gradient is 0 at -3 and 1 at 3.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.hard_swish([-4.0, 1.5, 4.0]).numpy()
        array([0.   , 1.125, 4.   ], dtype=float32)
    """
    return activate(activations.hard_swish, x)


@op(widen=True)
def softsign(x: Floats) -> Array:
    """Computes `x / (1 + abs(x))`, elementwise.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        Values from -1 to 1, with the shape of `x`.

    Examples:
        >>> lj.softsign([-1.0, 3.0]).numpy()
        array([-0.5 ,  0.75], dtype=float32)
    """
    return x / (1 + jnp.abs(x))


@op
def softplus(x: Floats, beta: float = 1.0) -> Array:
    """Computes `log(1 + exp(beta * x)) / beta`, a smooth version of `relu`, elementwise.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        beta: The sharpness. The larger it is, the closer the result is to `relu(x)`.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ValueError: If `beta` is 0.

    Examples:
        >>> lj.softplus([0.0, 1000.0]).numpy().round(3).tolist()  # doctest: +NUMBER
        [0.693, 1000.0]
    """
    if not isinstance(beta, Array) and beta == 0:
        raise ValueError("beta divides the result, so it must not be 0.")
    if not isinstance(beta, Array) and beta == 1:
        return activate(activations.softplus, x)
    return (activate(activations.softplus, beta * widened(x)) / beta).astype(x.dtype)
