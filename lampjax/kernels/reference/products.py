"""Matrix products and biases."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened

#: A function with the signature of `product`.
Product: TypeAlias = Callable[[bool, Array, Array], Array]


class Projection(NamedTuple):
    #: Whether the weight is (out, in).
    transposed: bool = False
    #: Whether half-precision inputs give a float32 result.
    widens: bool = False


def as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def promoted(*arrays: Array) -> list[Array]:
    """`arrays` in their common dtype."""
    dtype = jnp.result_type(*arrays)
    return [x.astype(dtype) for x in arrays]


def product(transposed: bool, rows: Array, weight: Array) -> Array:
    """rows (N, in) times weight (in, out), or (out, in) if `transposed`."""
    return jnp.einsum("ni,oi->no", rows, weight) if transposed else rows @ weight


def affine(product: Product, how: Projection, x: Array, weight: Array, bias: Array | None) -> Array:
    """x (..., in) times a weight of its dtype, as one `product`, plus a bias."""
    if how.widens:
        x, weight = widened(x), widened(weight)
    y = product(how.transposed, as_rows(x), weight)
    return add_bias(y.reshape(*x.shape[:-1], y.shape[1]), bias)


def matmul(_: None, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y)


def einsum(spec: str, *arrays: Array) -> Array:
    """`jnp.einsum`, computed in float32 or better."""
    return jnp.einsum(spec, *map(widened, arrays)).astype(jnp.result_type(*arrays))


def wide_product(transposed: bool, rows: Array, weight: Array) -> Array:
    """`product`, with its result in float32 or better."""
    formula, wide = "ni,oi->no" if transposed else "ni,io->no", jnp.promote_types(rows.dtype, "f4")
    return jnp.einsum(formula, rows, weight, preferred_element_type=wide)


def pass_on(_: None, x: Array) -> Array:
    """The identity, placed between products that read the same `x`.

    On a GPU, it changes how their gradients are summed.
    """
    return x


def add_bias(x: Array, bias: Array | None) -> Array:
    """x (..., features) plus bias (features,). The bias's gradient is summed in float32."""
    if bias is None:
        return x
    dtype = jnp.result_type(x, bias)
    # If the bias is added in the product's own dtype, XLA fuses it into cuBLAS's kernel.
    return x.astype(dtype) + jnp.broadcast_to(widened(bias), x.shape).astype(dtype)
