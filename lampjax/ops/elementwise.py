"""Mathematical functions of one tensor. Each result has the shape of its input."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import is_float
from lampjax.core.op import Floats, Inexact, Reals, Tensor, op
from lampjax.ops.arithmetic import promote_small_int
from lampjax.ops.lifting import with_array_fallback


def magnitude(x: Array) -> Array:
    """The absolute value, with a gradient of 0 at 0, where that of `jnp.abs` is 1."""
    return x * jnp.sign(x) if is_float(x.dtype) else jnp.abs(x)


def squared_magnitude(x: Array) -> Array:
    """`abs(x) ** 2`, which is real for complex `x` too."""
    return jnp.square(x.real) + jnp.square(x.imag) if x.dtype.kind == "c" else jnp.square(x)


@op
def abs(x: Tensor) -> Array:
    """Computes the absolute value, elementwise.

    The gradient at 0 is 0.

    Args:
        x: Real or complex numbers of any shape.

    Returns:
        A real tensor with the shape of `x`.

    Examples:
        >>> lj.abs([-2.0, 3.0]).tolist()
        [2.0, 3.0]
    """
    return magnitude(promote_small_int(x) if x.dtype.kind == "i" else x)


@op
def sign(x: Tensor) -> Array:
    """Gives -1, 0 or 1 by the sign of each entry.

    The gradient is 0.

    Args:
        x: Numbers of any shape.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.sign([-2.0, 0.0, 3.0]).tolist()
        [-1.0, 0.0, 1.0]
    """
    return jnp.sign(x)


@op
def floor(x: Reals) -> Array:
    """Rounds each entry down to a whole number.

    The gradient is 0.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.floor([-1.5, 1.5]).tolist()
        [-2.0, 1.0]
    """
    return jnp.floor(x)


@op
def square(x: Inexact) -> Array:
    """Computes `x ** 2`, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.square([-2.0, 3.0]).tolist()
        [4.0, 9.0]
    """
    return jnp.square(x)


@op(widen=True)
def cube(x: Inexact) -> Array:
    """Computes `x ** 3`, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.cube([-2.0, 3.0]).tolist()
        [-8.0, 27.0]
    """
    return x**3


@op
def sqrt(x: Inexact) -> Array:
    """Computes the square root, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`. A negative real number gives NaN.

    Examples:
        >>> lj.sqrt([4.0, 9.0]).tolist()
        [2.0, 3.0]
    """
    return jnp.sqrt(x)


@op
def exp(x: Inexact) -> Array:
    """Computes the exponential, `e ** x`, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.exp([0.0, 1.0]).numpy().round(3))
        [1.    2.718]
    """
    return jnp.exp(x)


@op
def log(x: Inexact) -> Array:
    """Computes the natural logarithm, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`. Zero gives `-inf`, and a negative real number NaN.

    Examples:
        >>> print(lj.log([1.0, 2.0]).numpy().round(3))
        [0.    0.693]
    """
    return jnp.log(x)


@op
def log1p(x: Inexact) -> Array:
    """Computes `log(1 + x)`, elementwise, in a way that is accurate near 0.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.log1p([0.0, 1.0]).numpy().round(3))
        [0.    0.693]
    """
    return jnp.log1p(x)


@op
def sin(x: Inexact) -> Array:
    """Computes the sine of angles in radians, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.sin([0.0, 1.0]).numpy().round(3))
        [0.    0.841]
    """
    return jnp.sin(x)


@op
def cos(x: Inexact) -> Array:
    """Computes the cosine of angles in radians, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.cos([0.0, 1.0]).numpy().round(3))
        [1.   0.54]
    """
    return jnp.cos(x)


@op
def tan(x: Inexact) -> Array:
    """Computes the tangent, `sin(x) / cos(x)`, of angles in radians, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.tan([0.0, 1.0]).numpy().round(3))
        [0.    1.557]
    """
    return jnp.tan(x)


@op
def atan(x: Inexact) -> Array:
    """Computes the inverse tangent, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        Angles in radians, with the shape of `x`. For real `x` they lie between `-pi / 2` and
        `pi / 2`.

    Examples:
        >>> print(lj.atan([0.0, 1.0]).numpy().round(3))
        [0.    0.785]
    """
    return jnp.arctan(x)


@op
def tanh(x: Inexact) -> Array:
    """Computes the hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`, elementwise.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.tanh([0.0, 1.0]).numpy().round(3))
        [0.    0.762]
    """
    return jnp.tanh(x)


@op
def erf(x: Floats) -> Array:
    """Computes the error function, elementwise.

    It is `2 / sqrt(pi)` times the integral of `exp(-t**2)` from 0 to `x`.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        Values from -1 to 1, with the shape of `x`.

    Examples:
        >>> print(lj.erf([0.0, 1.0]).numpy().round(3))
        [0.    0.843]
    """
    return lax.erf(x)


@op(widen=True)
def lgamma(x: Floats) -> Array:
    """Computes the natural logarithm of the absolute value of the gamma function, elementwise.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> print(lj.lgamma([3.0, 4.0]).numpy().round(3))
        [0.693 1.792]
    """
    return lax.lgamma(x)


@op
def isnan(x: Tensor) -> Array:
    """Tests whether each entry is NaN.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        Booleans with the shape of `x`.

    Examples:
        >>> lj.isnan([1.0, np.nan]).tolist()
        [False, True]
    """
    return jnp.isnan(x)


@op
def isfinite(x: Tensor) -> Array:
    """Tests whether each entry is neither NaN nor infinite.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        Booleans with the shape of `x`.

    Examples:
        >>> lj.isfinite([1.0, np.inf]).tolist()
        [True, False]
    """
    return jnp.isfinite(x)


@with_array_fallback("round", lambda args: len(args) < 2)
@op(widen=True)
def round(x: Tensor, decimals: int = 0) -> Array:
    """Rounds each entry to a number of decimal places.

    A value exactly halfway goes to the even neighbour. The gradient is 0.

    Args:
        x: Numbers of any shape.
        decimals: The number of decimal places to keep. The default rounds to whole numbers.

    Returns:
        A tensor with the shape of `x`.

    Examples:
        >>> lj.round([0.5, 1.5, 1.7]).tolist()
        [0.0, 2.0, 2.0]
    """
    return jnp.round(x, decimals)
