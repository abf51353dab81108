"""An einsum or a matmul of two arrays.

XLA widens bfloat16 first, and in float32 it multiplies small matrices on one thread.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.product import multiply


def _terms(spec: str, x: Array, y: Array) -> list[str]:
    """The letters of x, of y and of the result, with digits for the axes of an ellipsis."""
    terms = spec.replace(" ", "").replace("->", ",").split(",")
    unnamed = max(
        a.ndim - len(term.replace("...", "")) for a, term in zip((x, y), terms, strict=False)
    )
    return [term.replace("...", "0123456789"[: max(unnamed, 0)]) for term in terms]


def _roles(first: str, second: str, result: str) -> tuple[str, str, str, str]:
    """The letters of the batch axes, the rows, the contracted axes (depth) and the columns."""
    return (
        "".join(c for c in result if c in first and c in second),
        "".join(c for c in result if c not in second),
        "".join(c for c in first if c not in result),
        "".join(c for c in result if c not in first),
    )


def _supports(spec: str, *arrays: Array) -> bool:
    if len(arrays) != 2 or arrays[0].dtype != arrays[1].dtype or "->" not in spec:
        return False
    terms, dtype = _terms(spec, *arrays), arrays[0].dtype
    if len(terms) != 3 or [*map(len, terms[:2])] != [x.ndim for x in arrays]:
        return False
    axes = {*zip(terms[0] + terms[1], arrays[0].shape + arrays[1].shape, strict=True)}
    lengths = dict(axes)
    return (
        len(axes) == len(lengths)  # Nothing is broadcast.
        and all(len({*term}) == len(term) for term in terms)  # There is no diagonal.
        and all(c in lengths and "".join(terms).count(c) > 1 for c in "".join(terms))
        and _gains(dtype, *(math.prod(lengths[c] for c in role) for role in _roles(*terms)))
        and mesh_of(arrays) is None
    )


def _gains(dtype: np.dtype, count: int, *sides: int) -> bool:
    """Whether the C++ is faster for `count` products with these rows, depth and columns."""
    work = math.prod(sides)
    if dtype == jnp.bfloat16:
        return min(sides) >= 8 and count * work >= 2**18 and library.multiplies_bfloat16()
    return dtype == jnp.float32 and min(sides) >= 16 and count * work >= 2**21 and work <= 2**23


def _contracted(x: Array, y: Array, first: str, second: str, result: str) -> Array:
    stack, rows, depth, columns = _roles(first, second, result)
    lengths = dict(zip(first + second, x.shape + y.shape, strict=True))

    def as_stack(a: Array, letters: str, down: str, across: str) -> tuple[Array, bool]:
        """`a` as a stack of matrices, and whether they are left transposed, which saves a copy."""
        is_turned = letters[-1] in down
        roles = (stack, across, down) if is_turned else (stack, down, across)
        moved = a.transpose([letters.index(c) for c in "".join(roles)])
        return moved.reshape([math.prod(lengths[c] for c in role) for role in roles]), is_turned

    (x, turn_x), (y, turn_y) = as_stack(x, first, rows, depth), as_stack(y, second, depth, columns)
    products = multiply(x, y, turn_x, turn_y, dtype=x.dtype, stacks=True)
    letters = stack + rows + columns
    return products.reshape([lengths[c] for c in letters]).transpose([*map(letters.index, result)])


def _forward(spec: str, x: Array, y: Array) -> tuple[Array, None]:
    return _contracted(x, y, *_terms(spec, x, y)), None


def _backward(spec: str, arrays: tuple[Array, Array], _: None, g: Array) -> tuple[Array, Array]:
    (x, y), (first, second, result) = arrays, _terms(spec, *arrays)
    return _contracted(g, y, result, second, first), _contracted(x, g, first, result, second)


NATIVE_EINSUM = OpaqueImplementation(
    "native einsum", "cpu", _forward, _backward, _supports, library.available
)


def _as_einsum(y: Array) -> str:
    return "...ik,kj->...ij" if y.ndim == 2 else "...ik,...kj->...ij"


NATIVE_MATMUL = OpaqueImplementation(
    "native matmul",
    "cpu",
    lambda _, x, y: _forward(_as_einsum(y), x, y),
    lambda _, arrays, saved, g: _backward(_as_einsum(arrays[1]), arrays, saved, g),
    lambda _, x, y: _supports(_as_einsum(y), x, y),
    library.available,
)
