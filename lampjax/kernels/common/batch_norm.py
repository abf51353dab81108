"""Batch norm's gradients, as two sums over the rows and then one elementwise pass."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened

#: (x, mean, g) -> for each feature, the sums of g and of g * (x - mean).
Sums = Callable[[Array, Array, Array], Array | tuple[Array, Array]]
Arrays = tuple[Array, Array, Array, Array | None, Array | None]


def over(x: Array, vector: Array) -> Array:
    """`vector`, which has a value for each feature, broadcast to the shape of `x`."""
    return jnp.broadcast_to(vector, x.shape)


def moments_backward(_: None, arrays: tuple[Array], mean: Array, g: Array) -> tuple[Array]:
    (x,), count = arrays, arrays[0].size / len(mean)
    of_x = over(x, g[0] / count) + over(x, 2 * g[1] / count) * (widened(x) - over(x, mean))
    return (of_x.astype(x.dtype),)


def rescale_backward(
    sums: Sums, eps: float, arrays: Arrays, _: None, g: Array
) -> tuple[Array | None, ...]:
    x, mean, var, gain, _bias = arrays
    scale, (total, aligned) = lax.rsqrt(widened(var) + eps), sums(x, mean, g)
    slope = scale if gain is None else scale * gain
    of_var = -0.5 * (aligned * scale) * slope * scale
    grads = widened(g) * over(x, slope), -total * slope, of_var, aligned * scale, total
    pairs = zip(arrays, grads, strict=True)
    return tuple(None if given is None else grad.astype(given.dtype) for given, grad in pairs)
