"""What a batch's scalar weighs in a mean over batches, read off the program that computed it.

The first of these that applies: the metric "weight"; the denominators of the library's losses that
it is made of; the size of its one plain mean; the first axes of the batch's arrays.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.padded import first_axes
from lampjax.core.tracing.jaxprs import Equation, Program, opened
from lampjax.core.tracing.marks import is_mark, marks_inside
from lampjax.core.tracing.visitor import Visitor
from lampjax.ops.means import Denominator

RATIO_TOLERANCE = 2e-5


class Weighed(NamedTuple):
    value: Array
    weight: Array
    #: Where there are several candidates for the weight, a mix of the logarithms of their ratios.
    #: Batches with one `ratio` have the same shares by any of the candidates.
    ratio: Array


def uneven(name: str) -> ValueError:
    return ValueError(
        f"it is unclear what each batch weighs in the mean of {name!r}, and it matters: its means "
        "are over different counts, or the batch's arrays differ in their first axes. Return the "
        'count to weigh by as a metric: return loss, {"weight": count}.'
    )


def weighed(value: Array, candidates: Sequence[Any]) -> Weighed:
    counts = [jnp.asarray(count, value.dtype) for count in candidates]
    ratio = jnp.zeros_like(value)
    for i, count in enumerate(counts[1:], 1):
        ratio += jnp.log((count + 1e-9) / (counts[0] + 1e-9)) / math.sqrt(i + 0.1)
    return Weighed(value, sum(counts[1:], counts[0]) / len(counts), ratio)


def candidates_of(program: Program, marked: list[Any], batch: Any) -> list[list[Any]]:
    """For each result of `program(*batch)`, what it may be a mean over.

    `marked` has the values of the program's Denominators.
    """
    axes = first_axes(batch) or [1]
    inputs = [_Origin(from_batch=True, has_rows=True)] * len(opened(program)[0].invars)

    def candidates(origin: _Origin) -> list[Any]:
        if counts := [marked[i] for i in sorted(origin.marks) if np.ndim(marked[i]) == 0]:
            return counts
        if len(origin.means) == 1:
            return [size for _, size in origin.means]
        return axes if origin.from_batch else axes[:1]

    return [*map(candidates, _Origins().run(program, inputs))]


class _Origin(NamedTuple):
    from_batch: bool = False
    #: Whether it comes from the batch by a way on which no first axis was summed.
    has_rows: bool = False
    #: The Denominators of the outermost losses in it, by their place among the marks.
    marks: frozenset[int] = frozenset()
    #: Its outermost plain means, each with a serial number and its size.
    means: frozenset[tuple[int, int]] = frozenset()
    #: If it is the sum of a whole array with rows, the number of terms.
    terms: int | None = None
    #: If it is a constant number, that number.
    number: float | None = None


def _merged(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(
        any(x.from_batch for x in origins),
        any(x.has_rows for x in origins),
        frozenset().union(*(x.marks for x in origins)),
        frozenset().union(*(x.means for x in origins)),
    )


class _Origins(Visitor[_Origin]):
    _marks = _means = 0

    def constant(self, value: Any) -> _Origin:
        is_number = np.ndim(value) == 0 and not isinstance(value, jax.Array)
        return _Origin(number=value if is_number else None)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Origin, args: list[_Origin]
    ) -> Sequence[_Origin]:
        return [*map(_merged, zip(*(self.run(branch, args) for branch in branches), strict=True))]

    def primitive(self, eqn: Equation, operands: list[_Origin]) -> Sequence[_Origin]:
        name, origin = eqn.primitive.name, _merged(operands)
        if is_mark(eqn, Denominator):
            self._marks += 1
            return [origin._replace(marks=frozenset([self._marks - 1]))]
        self._marks += marks_inside(eqn, Denominator)
        if name in ("convert_element_type", "stage"):
            return operands[:1]
        is_scalar = all(not getattr(var.aval, "shape", ()) for var in eqn.outvars)
        if name == "reduce_sum":
            shape = getattr(eqn.invars[0].aval, "shape", ())
            terms = math.prod(shape) if is_scalar and origin.has_rows else None
            has_rows = origin.has_rows and 0 not in eqn.params["axes"]
            return [origin._replace(has_rows=has_rows, terms=terms)]
        if name == "div" and operands[1].marks - operands[0].marks:
            is_loss = is_scalar and origin.from_batch
            return [origin._replace(marks=operands[1].marks if is_loss else frozenset())]
        if name == "div" and operands[0].terms and operands[0].terms == operands[1].number:
            self._means += 1
            return [origin._replace(means=frozenset([(self._means, operands[0].terms)]))]
        return [origin] * len(eqn.outvars)
