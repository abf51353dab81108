"""A fast path for the usual init methods, which compiles nothing for a new shape.

JAX's default generator fills an array by flat index, and each number depends only on the key and
that index. So one small program can draw any array, a fixed-size piece at a time, and NumPy scales
and joins the pieces. The values are the same as the init method's own, to the last bit.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from lampjax.core.convert import is_float
from lampjax.core.shapes import Shape
from lampjax.core.tracing.marks import compiling
from lampjax.core.types import KeyArray, NumpyArray
from lampjax.params.init import Initializer, InitMethod

_PIECE_SIZE = 2**16
#: The limit of the fast path on an accelerator, in elements. For a larger array, compiling the init
#: method is quicker than copying the pieces through the host.
_MAX_SIZE_ON_ACCELERATOR = 2**22
_F32 = np.float32
_ROOT_2 = _F32(math.sqrt(2))


class _Distribution(NamedTuple):
    """Uniform numbers on `[low, high)`, optionally turned into normal ones, times `factor`."""

    low: Any
    high: Any
    is_normal: bool = False
    is_truncated: bool = False
    factor: Any = _F32(1)

    def times(self, factor: Any) -> "_Distribution":
        return self._replace(factor=_F32(factor))


_NORMAL = _Distribution(np.nextafter(_F32(-1), _F32(0)), 1, True)
#: The standard deviation of a standard normal distribution that is truncated to [-2, 2].
_TRUNCATED_STD = _F32(0.87962566103423978)


@functools.cache
def _truncated() -> _Distribution:
    # Compute erf(2 / sqrt(2)) with XLA, so that it is rounded exactly as in JAX's own sampler.
    within_two = float(jax.jit(lambda: lax.erf(lax.div(_F32(2), _ROOT_2)))())
    return _Distribution(-within_two, within_two, True, True)


def quick_draw(
    key: KeyArray,
    name_hash: NumpyArray,
    init: InitMethod,
    stack: Shape,
    shape: Shape,
    dtype: np.dtype[Any],
) -> NumpyArray | None:
    """The array that `init` draws once `name_hash` is folded into `key`.

    The result is None where the fast path does not apply, and `init` itself must be called.
    """
    is_plain = not (compiling() or isinstance(key, jax.core.Tracer))
    if not (is_plain and len(key.devices()) == 1 and jax.sharding.get_abstract_mesh().empty):
        return None
    is_on_cpu = next(iter(key.devices())).platform == "cpu"
    if math.prod(stack + shape) >= (2**32 if is_on_cpu else _MAX_SIZE_ON_ACCELERATOR):
        return None
    # Only lampjax's initializers take the fast path. JAX's initializers round differently from one
    # JAX version to the next, so their values cannot be reproduced exactly here.
    if not (isinstance(init, Initializer) and init.is_static):
        return None
    if init.name in ("zeros", "ones"):
        return np.full(stack + shape, init.name == "ones", dtype)
    if init.name == "constant" and dtype == _F32:
        is_real = isinstance(init.args[0], int | float) and not abs(init.args[0]) > 1e38
        return np.full(stack + shape, init.args[0], dtype) if is_real else None
    is_float32 = is_float(dtype) and dtype.itemsize <= 4  # Half precision is drawn in float32 too.
    distribution = _distribution(init, shape) if is_float32 and _fills_by_index(key) else None
    if distribution is None:
        return None
    key = jax.random.fold_in(jax.random.fold_in(key, name_hash[0]), name_hash[1])
    values = np.empty((math.prod(stack), math.prod(shape)), dtype)
    for i, row in enumerate(values):
        # Folding in `i` gives the same key as `jax.random.split(key)[i]`.
        _fill(row, jax.random.fold_in(key, np.uint32(i)) if stack else key, distribution)
    return values.reshape(stack + shape)


def _fills_by_index(key: KeyArray) -> bool:
    is_threefry = str(jax.random.key_impl(key)) == "threefry2x32"
    return is_threefry and jax.config.values.get("jax_threefry_partitionable", True)


def _distribution(init: Initializer, shape: Shape) -> _Distribution | None:
    match init.name.split("_"):
        case ["uniform"]:
            return _Distribution(*init.args)
        case ["normal"]:  # XLA multiplies the two constant factors together first, so do the same.
            return _NORMAL.times(_ROOT_2 * _F32(init.args[0]))
        case ["truncated", "normal"]:
            return _truncated().times(init.args[0])
        case [("glorot" | "he" | "lecun") as rule, kind] if len(shape) > 1 and 0 not in shape:
            fan_in, fan_out = math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
            variances = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "lecun": 1 / fan_in}
            if kind == "uniform":
                return _Distribution(-1, 1).times(np.sqrt(_F32(3) * _F32(variances[rule])))
            return _truncated().times(np.sqrt(_F32(variances[rule])) / _TRUNCATED_STD)
    return None


def _fill(out: NumpyArray, key: KeyArray, distribution: _Distribution) -> None:
    low, high, is_normal, is_truncated, factor = distribution
    for start in range(0, len(out), _PIECE_SIZE):
        piece = _uniform_piece(key, np.uint32(start), _F32(low), _F32(high))
        values = np.asarray(_inverse_erf(piece) if is_normal else piece)[: len(out) - start]
        if is_truncated:
            bound = np.nextafter(_F32(2), _F32(0))
            values = np.clip(_ROOT_2 * values, -bound, bound)
        out[start : start + _PIECE_SIZE] = values * factor


@jax.jit
def _uniform_piece(key: KeyArray, start: Any, low: Any, high: Any) -> jax.Array:
    """The numbers of `jax.random.uniform` at the flat indices from `start` on."""
    places = start + lax.iota(np.uint32, _PIECE_SIZE)
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(places), places)
    # Random mantissa bits, combined with the exponent bits of 1.0, give a float in [1, 2).
    from_one = lax.bitcast_convert_type((first ^ second) >> 9 | _F32(1).view(np.uint32), _F32)
    return jnp.maximum(low, (from_one - 1) * (high - low) + low)


_inverse_erf = jax.jit(lax.erf_inv)
