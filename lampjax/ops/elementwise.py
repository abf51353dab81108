"""Mathematical functions of one tensor. Each result has the shape of its input."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import is_float
from lampjax.core.op import Floats, Inexact, Reals, Tensor, op
from lampjax.ops.arithmetic import roomy
from lampjax.ops.lifting import or_as_array_does


def magnitude(x: Array) -> Array:
    """|x|, with slope 0 at 0 where JAX's has slope 1."""
    return x * jnp.sign(x) if is_float(x.dtype) else jnp.abs(x)


def squared_magnitude(x: Array) -> Array:
    """|x|², which is real."""
    return jnp.square(x.real) + jnp.square(x.imag) if x.dtype.kind == "c" else jnp.square(x)


@op
def abs(x: Tensor) -> Array:
    """|x|, elementwise. The gradient at 0 is 0.

    >>> lj.abs([-2.0, 3.0]).tolist()
    [2.0, 3.0]
    """
    return magnitude(roomy(x) if x.dtype.kind == "i" else x)


@op
def sign(x: Tensor) -> Array:
    """-1, 0 or 1 by the sign of x, elementwise. The gradient is 0.

    >>> lj.sign([-2.0, 0.0, 3.0]).tolist()
    [-1.0, 0.0, 1.0]
    """
    return jnp.sign(x)


@op
def floor(x: Reals) -> Array:
    """The largest whole number not above x, elementwise. The gradient is 0.

    >>> lj.floor([-1.5, 1.5]).tolist()
    [-2.0, 1.0]
    """
    return jnp.floor(x)


@op
def square(x: Inexact) -> Array:
    """x², elementwise.

    >>> lj.square([-2.0, 3.0]).tolist()
    [4.0, 9.0]
    """
    return jnp.square(x)


@op(widen=True)
def cube(x: Inexact) -> Array:
    """x³, elementwise.

    >>> lj.cube([-2.0, 3.0]).tolist()
    [-8.0, 27.0]
    """
    return x**3


@op
def sqrt(x: Inexact) -> Array:
    """√x, elementwise.

    >>> lj.sqrt([4.0, 9.0]).tolist()
    [2.0, 3.0]
    """
    return jnp.sqrt(x)


@op
def exp(x: Inexact) -> Array:
    """eˣ, elementwise.

    >>> print(lj.exp([0.0, 1.0]).numpy().round(3))
    [1.    2.718]
    """
    return jnp.exp(x)


@op
def log(x: Inexact) -> Array:
    """ln x, elementwise.

    >>> print(lj.log([1.0, 2.0]).numpy().round(3))
    [0.    0.693]
    """
    return jnp.log(x)


@op
def log1p(x: Inexact) -> Array:
    """ln(1 + x), elementwise, and accurate near 0.

    >>> print(lj.log1p([0.0, 1.0]).numpy().round(3))
    [0.    0.693]
    """
    return jnp.log1p(x)


@op
def sin(x: Inexact) -> Array:
    """The sine of x in radians, elementwise.

    >>> print(lj.sin([0.0, 1.0]).numpy().round(3))
    [0.    0.841]
    """
    return jnp.sin(x)


@op
def cos(x: Inexact) -> Array:
    """The cosine of x in radians, elementwise.

    >>> print(lj.cos([0.0, 1.0]).numpy().round(3))
    [1.   0.54]
    """
    return jnp.cos(x)


@op
def tan(x: Inexact) -> Array:
    """sin x / cos x, elementwise.

    >>> print(lj.tan([0.0, 1.0]).numpy().round(3))
    [0.    1.557]
    """
    return jnp.tan(x)


@op
def atan(x: Inexact) -> Array:
    """The angle in (-π/2, π/2) whose tangent is x, elementwise.

    >>> print(lj.atan([0.0, 1.0]).numpy().round(3))
    [0.    0.785]
    """
    return jnp.arctan(x)


@op
def tanh(x: Inexact) -> Array:
    """(eˣ - e⁻ˣ) / (eˣ + e⁻ˣ), elementwise.

    >>> print(lj.tanh([0.0, 1.0]).numpy().round(3))
    [0.    0.762]
    """
    return jnp.tanh(x)


@op
def erf(x: Floats) -> Array:
    """The error function, 2/√π times the integral of exp(-t²) from 0 to x, elementwise.

    >>> print(lj.erf([0.0, 1.0]).numpy().round(3))
    [0.    0.843]
    """
    return lax.erf(x)


@op(widen=True)
def lgamma(x: Floats) -> Array:
    """ln |Γ(x)|, elementwise.

    >>> print(lj.lgamma([3.0, 4.0]).numpy().round(3))
    [0.693 1.792]
    """
    return lax.lgamma(x)


@op
def isnan(x: Tensor) -> Array:
    """A mask of where x is NaN, elementwise.

    >>> lj.isnan([1.0, np.nan]).tolist()
    [False, True]
    """
    return jnp.isnan(x)


@op
def isfinite(x: Tensor) -> Array:
    """A mask of where x is neither NaN nor infinite, elementwise.

    >>> lj.isfinite([1.0, np.inf]).tolist()
    [True, False]
    """
    return jnp.isfinite(x)


@or_as_array_does("round", lambda args: len(args) < 2)
@op(widen=True)
def round(x: Tensor, decimals: int = 0) -> Array:
    """x to that many decimals, elementwise; a half goes to the even side. The gradient is 0.

    >>> lj.round([0.5, 1.5, 1.7]).tolist()
    [0.0, 2.0, 2.0]
    """
    return jnp.round(x, decimals)
