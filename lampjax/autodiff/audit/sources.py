"""The equations in which JAX may silently give a wrong number, for the check in `values.py`.

There are three kinds:

    x[i]                       # An index out of range is clamped.
    pixels - 128               # Arithmetic on 8-bit and 16-bit integers wraps round.
    counts * bfloat16_weights  # An integer above 256 is rounded to half precision.

An equation on plain arrays counts only if the user's own code made it implicitly, which its
traceback shows. `x.at[i].get(mode="clip")` and `counts.astype("bfloat16")` say what they mean, and
lampjax's ops check their own arguments. The subscript of a Variable is found by its
`SubscriptBounds` mark.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import Bounds, SubscriptBounds
from lampjax.core.convert import is_half
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.lines import call_into_jax
from lampjax.core.tracing.marks import is_mark
from lampjax.ops.checks import Requirement

_ARITHMETIC = {"add", "sub", "mul", "neg", "square", "integer_pow"}


class ErrorSource(NamedTuple):
    """How to check one equation that may give wrong numbers."""

    #: The check that raises if a wrong entry is used.
    check: Bounds
    #: Computes the mask of the result's wrong entries, from the equation and its operands.
    wrong: Callable[[Equation, Sequence[Any]], Array]

    def find(self, eqn: Equation, operands: Sequence[Any]) -> tuple[Array, Array]:
        """Gives the mask of wrong entries, and an unsigned number to pass to `check`.

        The number fails `check` if any entry is wrong.
        """
        mask = self.wrong(eqn, operands)
        if is_mark(eqn, SubscriptBounds):
            return mask, self.check.collected(jnp.asarray(operands[0]), None)
        return mask, mask.any().astype(jax.dtypes.canonicalize_dtype("uint64"))


def source_of(eqn: Equation) -> ErrorSource | None:
    """How to check `eqn`, or None if it is not one of the equations that may go wrong."""
    name = eqn.primitive.name
    if is_mark(eqn, SubscriptBounds):
        tag = eqn.params["tag"]
        check = Bounds(tag.op, tag.noun, tag.low, tag.size)
        return ErrorSource(
            check, lambda _, xs: jnp.asarray((xs[0] < tag.low) | (xs[0] >= tag.size))
        )
    if name not in (*_ARITHMETIC, "gather", "dynamic_slice", "convert_element_type"):
        return None
    given: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    if name in ("gather", "dynamic_slice"):
        # Check only `x[index]`. With `.at[].get`, the user can choose the out-of-range mode.
        wrong, entry = _outside, "getitem"
        complaint = (
            f"an index is out of range for shape {given.shape}, and JAX would read the nearest "
            'entry. If that is meant, say so: x.at[index].get(mode="clip").'
        )
    elif not jnp.issubdtype(given.dtype, jnp.integer):
        return None
    elif name in _ARITHMETIC and given.dtype.itemsize < 4:
        wrong, entry = _wrapped, ""
        complaint = f'the result wraps round in {given.dtype}. Convert first: x.astype("float32").'
    elif is_half(result.dtype) and given.dtype.itemsize > 1 and not given.weak_type:
        wrong, entry = _rounded, "_operator_"
        complaint = f'an integer is rounded to {result.dtype}. Convert it: x.astype("float32").'
    else:
        return None
    # Check the equation only if the user's line called a JAX function whose name contains `entry`.
    # Skip equations that JAX made while tracing its own jitted functions, since the user did not
    # write them.
    line, entered = call_into_jax(eqn) or (None, [])
    is_direct = not any(function.startswith("trace_to_jaxpr") for function in entered)
    if line and is_direct and any(entry in function for function in entered[:2]):
        return ErrorSource(Requirement(f"{line}, `{line.text}`", complaint, 0, 1), wrong)
    return None


def _outside(eqn: Equation, operands: Sequence[Any]) -> Array:
    """The mask of the entries that a gather or a dynamic slice reads from out of range."""
    shape, sizes = jaxprs.shape_of(eqn.invars[0]), eqn.params["slice_sizes"]
    if eqn.primitive.name == "dynamic_slice":
        spans = zip(operands[1:], shape, sizes, strict=True)
        each = [(i < 0) | (jnp.int32(i) > n - size) for i, n, size in spans]
        return functools.reduce(operator.or_, each).reshape((1,) * len(shape))
    numbers, starts = eqn.params["dimension_numbers"], jnp.asarray(operands[1])
    starts = starts.astype(int) if starts.dtype.itemsize < 4 else starts
    outside = jnp.zeros(starts.shape[:-1], bool)
    for i, axis in enumerate(numbers.start_index_map):
        outside |= (starts[..., i] < 0) | (starts[..., i] > shape[axis] - sizes[axis])
    return jnp.expand_dims(outside, numbers.offset_dims)


def _wrapped(eqn: Equation, operands: Sequence[Any]) -> Array:
    """The mask of the entries whose exact result does not fit in the integer dtype."""
    limits = jnp.iinfo(jnp.result_type(operands[0]))
    exact = eqn.primitive.bind(*(jnp.float32(x) for x in operands), **eqn.params)
    return (exact < limits.min) | (exact > limits.max)


def _rounded(eqn: Equation, operands: Sequence[Any]) -> Array:
    """The mask of the integers that a conversion to half precision changes."""
    x, half = jnp.float32(operands[0]), jnp.finfo(eqn.params["new_dtype"])
    return lax.reduce_precision(x, half.nexp, half.nmant) != x
