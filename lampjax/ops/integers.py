"""Quantizing a matrix to integers, and computing with the result, for `nn`'s IntegerWeight."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.op import Floats, Tensors, op
from lampjax.kernels import integer_product
from lampjax.kernels.reference.integers import DIVISORS, IntegerMatrix
from lampjax.kernels.reference.integers import GROUP as GROUP
from lampjax.kernels.reference.products import add_bias

#: A group's largest weight is scaled to one of these targets, and the group is then rounded to
#: integers from -8 to 7. `_four_bits` picks the target with the least error.
_PEAK_TARGETS = (-8.0, -8.4, -7.7, -7.4, -7.0, -6.6, 7.0, 7.4)


@op(name="linear")
def integer_linear(
    x: Floats, parts: Tensors, bias: Floats | None, transposed: bool, outputs: int
) -> Array:
    """`x @ weight + bias`, where `parts` are the fields of an IntegerMatrix."""
    weight = integer_matrix(parts)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(jnp.result_type(x, weight.scale))
    y = multiply_integers(transposed, rows, weight, None)[:, :outputs]
    return add_bias(y.reshape(*x.shape[:-1], outputs), bias)


def integer_matrix(parts: Sequence[Array]) -> IntegerMatrix:
    """Builds an IntegerMatrix from its fields, and checks that the integers are still int8.

    A native kernel would silently read the bytes of any other dtype as int8.
    """
    weight = IntegerMatrix(*parts)
    for x in (weight.values, weight.multipliers):
        if x is not None and x.dtype != jnp.int8:
            raise TypeError(
                f"the integers of a quantized weight have become {x.dtype}. Convert weights with "
                "params.astype, which leaves them alone, and map only over params.trainable."
            )
    return weight


def multiply_integers(
    transposed: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None
) -> Array:
    """Calls the integer product, with `rows` zero-padded to match any padding of the weight."""
    padding = weight.shape[-1 if transposed else -2] - rows.shape[1]
    return integer_product(transposed, jnp.pad(rows, [(0, 0), (0, padding)]), weight, sizes)


@op(name="widen")
def as_floats(parts: Tensors, rows: int | None = None) -> Array:
    """Dequantizes the fields of an IntegerMatrix to the dtype of its scale.

    `rows` is the number of rows to keep, which drops the padding.
    """
    weight = integer_matrix(parts)
    floats = weight.floats().astype(weight.scale.dtype)
    return floats if rows is None else floats[..., :rows, :]


@functools.partial(jax.jit, static_argnames=("bits", "is_table"))
def rounded_to_integers(weight: Array, bits: int, is_table: bool = False) -> list[Array]:
    """Quantizes `weight` (..., rows, columns), and returns the fields of an IntegerMatrix.

    The scales have the weight's dtype but no more precision than bfloat16, so converting them to
    bfloat16 later loses nothing. A NaN or an infinity in `weight` makes its scale non-finite.
    """
    if weight.ndim > 2:
        return lax.map(lambda one: rounded_to_integers(one, bits, is_table), weight)
    if bits == 8:
        units, scale = _scaled_to_range(
            weight.astype(jnp.float32), bits, int(is_table), weight.dtype
        )
        return [jnp.clip(jnp.round(units), -127, 127).astype(jnp.int8), scale]
    row_scale = _row_scale(weight.astype(jnp.float32))
    units, scale = _scaled_to_range(weight.astype(jnp.float32) / row_scale, bits, 0, weight.dtype)
    padding = [(0, -len(weight) % GROUP), (0, 0)]
    values, multipliers = _four_bits(jnp.pad(units, padding))
    return [values, scale, multipliers, jnp.pad(row_scale, padding).astype(weight.dtype)]


def _scaled_to_range(weight: Array, bits: int, axis: int, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Returns `weight` scaled to the integers' range, unrounded, and its scale along `axis`."""
    largest = jnp.abs(weight).max(axis, keepdims=True) * (1 + 2**-6)  # The scale may round down.
    scale = lax.reduce_precision(largest, exponent_bits=8, mantissa_bits=7).astype(dtype)
    return jnp.where(scale > 0, weight / scale.astype(jnp.float32), 0) * DIVISORS[bits], scale


def _row_scale(weight: Array) -> Array:
    """Each row's mean magnitude, relative to that of the whole matrix.

    Training gives small weights to large inputs, so a rounding error in a row of small weights
    costs the most. Bringing all rows to one magnitude before rounding halves the change in a
    language model's predictions.
    """
    means = jnp.abs(weight).mean(1, keepdims=True)
    relative = jnp.where(means.mean() == 0, 1, jnp.clip(means / means.mean(), 2**-4, 2**10))
    # Keep only 4 mantissa bits, so that dequantizing is exact in float32. Dequantizing multiplies
    # this row scale by the three other fields of the IntegerMatrix.
    return lax.reduce_precision(relative, exponent_bits=8, mantissa_bits=4)


def _four_bits(units: Array) -> tuple[Array, Array]:
    """Rounds `units` to 4-bit values, packed in pairs, and an int8 multiplier for each group.

    Each group takes the candidate multiplier that gives it the least squared error.
    """
    groups = units.reshape(-1, GROUP, units.shape[1])
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    extreme = jnp.where(high > -low, high, low)

    def values_for(multiplier: Array) -> Array:
        return jnp.clip(jnp.round(groups / multiplier), -8, 7)

    def try_target(best: tuple[Array, Array], target: Array) -> tuple[tuple[Array, Array], None]:
        multiplier = jnp.clip(jnp.round(extreme / target), -128, 127)
        multiplier = jnp.where(multiplier == 0, 1, multiplier)
        error = jnp.square(values_for(multiplier) * multiplier - groups).sum(1, keepdims=True)
        return (jnp.where(error < best[1], multiplier, best[0]), jnp.minimum(error, best[1])), None

    start = jnp.ones_like(extreme), jnp.full_like(extreme, jnp.inf)
    (multiplier, _), _ = lax.scan(try_target, start, jnp.array(_PEAK_TARGETS, jnp.float32))
    pairs = values_for(multiplier).astype(jnp.int8).reshape(-1, 2, units.shape[1])
    return (pairs[:, 0] & 15) | (pairs[:, 1] << 4), multiplier[:, 0].astype(jnp.int8)
