"""The ops behind a mixture of experts, in which each row is multiplied by its expert's matrix."""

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
from lampjax.core.storage import TensorLike, unwrap
from lampjax.kernels.native.experts import SORTED_EXPERTS
from lampjax.kernels.reference.experts import ExpertWeight, ExpertWeights, Mixture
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
        >>> weights = [[[10.0]], [[20.0]], [[30.0]]]
        >>> lj.grouped_matmul([[1.0], [2.0], [3.0]], weights, [2, 0, 1]).tolist()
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
def router_probabilities(x: Floats, router: Tensors) -> Array:
    """`softmax(x @ router)`, in float32 or wider.

    `router` is a list of the matrix and, if it has a LoRA adapter, the adapter's two factors.
    """
    # Logits in half precision would often tie, and send a token to the wrong expert.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    logits = ExpertWeight(*router).after(
        x, functools.partial(jnp.matmul, preferred_element_type=wide)
    )
    return jax.nn.softmax(logits)


@op(name="experts")
def top_choices(probabilities: Floats, count: int) -> Array:
    """The indices of the `count` most probable experts for each token."""
    return lax.top_k(lax.stop_gradient(probabilities), count)[1]


@op(name="experts")
def chosen_shares(probabilities: Floats, chosen: Tensor, normalize: bool) -> Array:
    """The probabilities of the `chosen` experts, which with `normalize` are scaled to sum to 1."""
    is_choice = chosen[..., None] == jnp.arange(probabilities.shape[-1])
    shares = jnp.where(is_choice, probabilities[..., None, :], 0).sum(-1)
    return shares / shares.sum(-1, keepdims=True) if normalize else shares


@op(name="experts")
def mix_experts(
    x: Floats,
    chosen: Tensor,
    shares: Floats,
    gate: Tensors,
    up: Tensors,
    down: Tensors,
    activation: Callable[[Array], TensorLike],
) -> Array:
    """Sums `share * (activation(x @ gate) * (x @ up)) @ down` over each token's `chosen` experts.

    `x` is (..., dim), and `chosen` and `shares` are (..., top_k). `gate`, `up` and `down` are each
    a list. It begins with the experts' stacked matrices, or with the fields of an IntegerMatrix if
    they are quantized. With a LoRA adapter it ends in the adapter's two factors, which are
    converted to the dtype of the computation.
    """
    given = [_matrices_and_factors(parts) for parts in (gate, up, down)]
    x = x.astype(jnp.result_type(x, *(getattr(w, "scale", w) for w, _ in given)))

    def in_dtype(a: Any) -> Any:
        return a if isinstance(a, IntegerMatrix) else a.astype(x.dtype)

    weights = ExpertWeights(*(ExpertWeight(*map(in_dtype, (w, *factors))) for w, factors in given))
    on_arrays = jax.nn.silu if activation in (silu, swish1) else _ArrayActivation(activation)
    rows = (a.reshape(math.prod(x.shape[:-1]), a.shape[-1]) for a in (x, chosen, widened(shares)))
    if any(isinstance(w, IntegerMatrix) for w, _ in given):
        # SORTED_EXPERTS reads the matrices only through the grouped product passed to it, so it
        # also works with quantized matrices.
        return SORTED_EXPERTS(Mixture(on_arrays, _grouped_product), *rows, weights).reshape(x.shape)
    mixture = Mixture(on_arrays, kernels.grouped_product)
    return kernels.mix_experts(mixture, *rows, weights).reshape(x.shape)


def _matrices_and_factors(parts: Sequence[Array]) -> tuple[Any, Sequence[Array]]:
    """Splits one of the lists that `mix_experts` takes into its matrices and its LoRA factors.

    Float matrices are one array, an IntegerMatrix is two or four, and an adapter adds two. So the
    list has an even length only if it is quantized.
    """
    if len(parts) % 2:
        return parts[0], parts[1:]
    count = 2 * max(sum(x.dtype == jnp.int8 for x in parts), 1)
    return integer_matrix(parts[:count]), parts[count:]


def _grouped_product(_: None, rows: Array, matrices: Array | IntegerMatrix, sizes: Array) -> Array:
    """A grouped product whose matrices may be floats or an IntegerMatrix."""
    if isinstance(matrices, IntegerMatrix):
        return multiply_integers(False, rows, matrices, sizes)
    return kernels.grouped_product(None, rows, matrices, sizes)


@dataclasses.dataclass(frozen=True)
class _ArrayActivation:
    """Wraps an activation so that it returns a plain array, as a kernel needs.

    Unlike closures, two wrappers of the same function are equal, so compiled code is reused.
    """

    function: Callable[[Array], TensorLike]

    def __call__(self, x: Array) -> Array:
        return unwrap(self.function(x))
