"""Products in which each row has one of several matrices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax import kernels
from lampjax.core.bounds import poison
from lampjax.core.convert import widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Inexact, Tensor, Tensors, op
from lampjax.core.storage import unwrap
from lampjax.kernels.native.experts import SORTED_EXPERTS
from lampjax.kernels.reference.experts import Mixture, Weight, Weights
from lampjax.kernels.reference.integers import IntegerMatrix
from lampjax.kernels.reference.products import promoted
from lampjax.ops.activations import silu, swish1
from lampjax.ops.checks import require
from lampjax.ops.integers import integer_matrix, multiply_integers


@op
def grouped_matmul(x: Inexact, weights: Inexact, sizes: Index) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as a mixture of experts does.

    The work is proportional to the number of rows, and not to rows times groups.

    Args:
        x: The rows, of shape `(n, in)`, sorted by group.
        weights: One matrix for each group, of shape `(groups, in, out)`.
        sizes: The number of rows in each group, of shape `(groups,)`. The first `sizes[0]` rows are
            group 0, the next `sizes[1]` are group 1, and so on. A group may be empty, and the sizes
            may be traced.

    Returns:
        A tensor of shape `(n, out)`. Rows after the last group give zeros.

    Raises:
        ShapeError: If the shapes do not fit together.
        ValueError: If a size is negative, or the sizes add up to more than `n`. Plain `jax.jit`
            cannot raise, and gives NaN instead.

    Examples:
        >>> lj.grouped_matmul([[1.0], [2.0], [3.0]], [[[10.0]], [[20.0]], [[30.0]]], [2, 0, 1]).tolist()
        [[10.0], [20.0], [90.0]]
    """
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[1]:
        raise ShapeError("x must be (n, in) and weights (groups, in, out).")
    if sizes.shape != weights.shape[:1]:
        raise ShapeError(f"sizes must be ({len(weights)},), the number of rows of each group.")
    rows = x.shape[0]
    sizes = sizes.astype(int)
    ends = jnp.clip(sizes, 0, rows + 1).cumsum()
    complaint = f"sizes must not be negative, nor add up to more than the {rows} rows of x."
    is_valid = require(((sizes >= 0) & (ends <= rows)).all(), "grouped_matmul", complaint)
    sizes = jnp.where(is_valid, sizes, 0).astype(jnp.int32)
    return poison(kernels.grouped_product(None, *promoted(x, weights), sizes), is_valid)


@op(name="experts")
def router_chances(x: Floats, router: Tensors) -> Array:
    """softmax(x @ router), in float32 or better. `router` is a matrix and perhaps a LoRA's two."""
    # Logits in half precision would often tie, and send a token to the wrong expert.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    logits = Weight(*router).after(x, functools.partial(jnp.matmul, preferred_element_type=wide))
    return jax.nn.softmax(logits)


@op(name="experts")
def top_choices(chances: Floats, count: int) -> Array:
    """The places of the `count` largest along the last axis."""
    return lax.top_k(lax.stop_gradient(chances), count)[1]


@op(name="experts")
def chosen_shares(chances: Floats, chosen: Tensor, normalize: bool) -> Array:
    """The chances (..., experts) at the places that `top_choices` gave."""
    is_choice = chosen[..., None] == jnp.arange(chances.shape[-1])
    shares = jnp.where(is_choice, chances[..., None, :], 0).sum(-1)
    return shares / shares.sum(-1, keepdims=True) if normalize else shares


@op(name="experts")
def mix_experts(
    x: Floats,
    chosen: Tensor,
    shares: Floats,
    gate: Tensors,
    up: Tensors,
    down: Tensors,
    activation: Callable[[Any], Any],
) -> Array:
    """The sum over the `chosen` experts of share * (activation(x @ gate) * (x @ up)) @ down.

    x is (..., dim), and `chosen` and `shares` are (..., top_k). Each weight is a list of the
    experts' matrices, or the parts of an IntegerMatrix, and perhaps a LoRA's two factors, which
    take the dtype of the others.
    """
    given = [_split(parts) for parts in (gate, up, down)]
    x = x.astype(jnp.result_type(x, *(getattr(own, "scale", own) for own, _ in given)))

    def in_dtype(a: Any) -> Any:
        return a if isinstance(a, IntegerMatrix) else a.astype(x.dtype)

    weights = Weights(*(Weight(*map(in_dtype, (own, *factors))) for own, factors in given))
    on_arrays = jax.nn.silu if activation in (silu, swish1) else _OnArrays(activation)
    rows = (a.reshape(math.prod(x.shape[:-1]), a.shape[-1]) for a in (x, chosen, widened(shares)))
    if any(isinstance(own, IntegerMatrix) for own, _ in given):
        # Of the mixture's forms, this one leaves all that it does with the matrices to `multiply`.
        return SORTED_EXPERTS(Mixture(on_arrays, _any_groups), *rows, weights).reshape(x.shape)
    mixture = Mixture(on_arrays, kernels.grouped_product)
    return kernels.mix_experts(mixture, *rows, weights).reshape(x.shape)


def _split(parts: Sequence[Array]) -> tuple[Any, Sequence[Array]]:
    """A weight's matrices, and its LoRA's factors. Only an IntegerMatrix has an even count."""
    if len(parts) % 2:
        return parts[0], parts[1:]
    count = 2 * max(sum(x.dtype == jnp.int8 for x in parts), 1)
    return integer_matrix(parts[:count]), parts[count:]


def _any_groups(_: None, rows: Array, matrices: Any, sizes: Array) -> Array:
    if isinstance(matrices, IntegerMatrix):
        return multiply_integers(False, rows, matrices, sizes)
    return kernels.grouped_product(None, rows, matrices, sizes)


@dataclasses.dataclass(frozen=True)
class _OnArrays:
    """A function that may return a Variable, for a kernel. Two of the same function are equal."""

    function: Callable[[Any], Any]

    def __call__(self, x: Array) -> Array:
        return unwrap(self.function(x))
