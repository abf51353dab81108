"""Finds the weight that a batch's scalar has in a mean over batches, by reading its program.

The weight is the first of these that exists:

1. the metric "weight", if the loss returns it;
2. the denominators of the means that the scalar is made of, which may be lampjax's losses, plain
means, or the user's own `x.sum() / mask.sum()`;
3. the lengths of the first axes of the batch's arrays.

The last two may give several *candidates*. Those must be proportional from batch to batch, so that
the mean is the same whichever is used.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.padded import first_axes
from lampjax.core.tracing.jaxprs import Equation, Program, bind, shape_of
from lampjax.core.tracing.marks import is_mark
from lampjax.core.tracing.visitor import Analysis, Path, Visitor
from lampjax.core.types import PyTree
from lampjax.ops.means import Denominator

RATIO_TOLERANCE = 2e-5


class WeightedScalar(NamedTuple):
    """One batch's value of a scalar, and its weight in a mean over batches."""

    value: Array
    weight: Array
    #: A hash of the ratios between the candidate weights, as a sum of their logarithms, or 0 for a
    #: single candidate. If all batches have the same `ratio`, every candidate gives the same mean.
    ratio: Array


def ambiguous_weight_error(name: str) -> ValueError:
    return ValueError(
        f"it is unclear what each batch weighs in the mean of {name!r}, and it matters: its means "
        "are over different counts, or the batch's arrays differ in their first axes. No single "
        "weight for each batch can then reproduce the mean of one large batch. Return the count to "
        'weight by as a metric: return loss, {"weight": count}.'
    )


def weighted_scalar(value: Array, candidates: Sequence[Array | float]) -> WeightedScalar:
    """Weights `value` by the average of the candidates."""
    counts = [jnp.asarray(count, value.dtype) for count in candidates]
    ratio = jnp.zeros_like(value)
    for i, count in enumerate(counts[1:], 1):
        ratio += jnp.log((count + 1e-9) / (counts[0] + 1e-9)) / math.sqrt(i + 0.1)
    return WeightedScalar(value, sum(counts[1:], counts[0]) / len(counts), ratio)


#: Identifies one use of an equation: the ids of the enclosing calls and branches, followed by the
#: id of the equation itself.
_Site: TypeAlias = tuple[tuple[int, int | None], ...]


def _site(path: Path, eqn: Equation) -> _Site:
    return (*((id(outer), branch) for outer, branch in path), (id(eqn), None))


class _Count(NamedTuple):
    """A denominator that depends on the data, such as `mask.sum()`."""

    #: The equation that computes the count, or the count's index among the batch's arrays.
    source: _Site | int
    #: Where the loss divides by the count, or by a number made from it such as `maximum(count, 1)`.
    division: _Site | None = None
    #: Whether the divisor was a mean, as in `mask / mask.mean()`. A plain mean is then expected to
    #: follow, and adds no candidate of its own.
    is_mean: bool = False


class _Mean(NamedTuple):
    """A sum over the batch, divided by a constant."""

    source: _Site | int
    size: float
    #: Whether `size` is the number of terms in the sum, as in `x.mean()`.
    is_plain: bool


def run_with_counts(
    program: Program, batch: PyTree, scalars: int
) -> tuple[list[Array], list[Sequence[Array | float]]]:
    """Runs `program(*batch)`, and finds the candidate weights of its first `scalars` results.

    It returns all the results, and a list of candidates for each of those scalars.
    """
    arrays, axes = jax.tree.leaves(batch), first_axes(batch) or [1]
    inputs = [
        _ValueInfo(from_batch=True, has_rows=True, total=None if np.ndim(x) else _Total(i))
        for i, x in enumerate(arrays)
    ]
    infos = _MeanFinder().run(program, inputs)[:scalars] if scalars else []
    sites = (
        site for info in infos for count in info.counts for site in (count.source, count.division)
    )
    reader = _CountReader({site for site in sites if isinstance(site, tuple)})
    results = reader.run(program, arrays)

    def value_of(source: _Site | int, division: _Site | None) -> Array:
        count = jnp.abs(arrays[source] if isinstance(source, int) else reader.values[source])
        return count if division is None else jnp.where(count == 0, reader.values[division], count)

    def candidates(info: _ValueInfo) -> Sequence[Array | float]:
        if info.counts:
            return [
                *(value_of(x.source, x.division) for x in info.counts),
                *(x.size for x in info.means),
            ]
        if len(info.means) == 1 and info.means[0].is_plain:
            return [info.means[0].size]
        return axes if info.from_batch else axes[:1]

    return results, [*map(candidates, infos)]


class _CountReader(Visitor[Any]):
    """Runs a program, and records the values of the equations at the given sites."""

    def __init__(self, sites: set[_Site]) -> None:
        self._sites = sites
        self.values: dict[_Site, Array] = {}

    def _at_or_inside(self, eqn: Equation) -> list[_Site]:
        outer, depth = _site(self.path, eqn)[:-1], len(self.path)
        return [s for s in self._sites if s[:depth] == outer and s[depth][0] == id(eqn)]

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return super().visit(eqn, operands) if self._at_or_inside(eqn) else bind(eqn, operands)

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        results = bind(eqn, operands)
        value = results[0]
        if eqn.primitive.name == "div":
            # If the count is 0 but the numerator is not, the batch's weight is the actual divisor.
            value = jnp.abs(jnp.where(jnp.any(operands[0]), operands[1], 0))
        self.values[_site(self.path, eqn)] = jnp.reshape(value, ()).astype(float)
        return results

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        results = self.run_inside(eqn, program, operands)
        # Inlining a call other than a jit would lose its custom derivative or its gradient
        # checkpointing. So bind the original call too, and return that call's results.
        return results if eqn.primitive.name == "jit" else bind(eqn, operands)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Any, args: list[Any]
    ) -> Sequence[Any]:
        sites = self._at_or_inside(eqn)

        def branch(i: int) -> tuple[list[Any], list[Array]]:
            results = self.run_inside(eqn, branches[i], args, i)
            return results, [self.values.pop(site, jnp.zeros((), float)) for site in sites]

        results, values = lax.switch(index, [partial(branch, i) for i in range(len(branches))])
        self.values.update(zip(sites, values, strict=True))
        return results


class _Total(NamedTuple):
    """A sum, or a scalar input in the batch. Either could be the denominator of a mean."""

    source: _Site | int
    #: The number of terms, if the total is the sum of a whole array.
    terms: int | None = None
    #: Whether the total grows with the batch size, as a sum over the batch's rows does.
    of_rows: bool = False


class _ValueInfo(NamedTuple):
    """What is known of a value in the loss's program."""

    from_batch: bool = False
    #: Whether the value derives from the batch, and has not been summed over a first axis.
    has_rows: bool = False
    has_gradient: bool = False
    #: The denominators of the outermost means that the value is computed from.
    counts: tuple[_Count, ...] = ()
    means: tuple[_Mean, ...] = ()
    #: The total that this value equals, perhaps after scaling or clamping away from 0.
    total: _Total | None = None
    #: The value itself, if it is a constant scalar.
    number: float | None = None


def _merged(infos: Sequence[_ValueInfo]) -> _ValueInfo:
    return _ValueInfo(
        any(x.from_batch for x in infos),
        any(x.has_rows for x in infos),
        any(x.has_gradient for x in infos),
        tuple(dict.fromkeys(count for x in infos for count in x.counts)),
        tuple(dict.fromkeys(mean for x in infos for mean in x.means)),
    )


#: Primitives that only scale a total or keep it away from 0, so that it remains a total.
_KEEP_A_TOTAL = ("neg", "mul", "add", "sub", "max", "min", "clamp", "select_n", "broadcast_in_dim")


class _MeanFinder(Analysis[_ValueInfo]):
    """Finds the means in a loss's program, by computing a `_ValueInfo` for each value."""

    def is_reusable(self, value: _ValueInfo) -> bool:
        has_sites = value.counts or value.means or value.total
        return not has_sites and isinstance(value.number, Hashable)

    def constant(self, value: Any) -> _ValueInfo:
        if isinstance(value, jax.core.Tracer):
            # The model's weights reach the program as traced constants.
            return _ValueInfo(has_gradient=_is_inexact(value))
        is_number = np.ndim(value) == 0 and not isinstance(value, jax.Array)
        return _ValueInfo(number=value if is_number else None)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _ValueInfo, args: list[_ValueInfo]
    ) -> Sequence[_ValueInfo]:
        results = (self.run_inside(eqn, branch, args, i) for i, branch in enumerate(branches))
        return [*map(_merged, zip(*results, strict=True))]

    def primitive(self, eqn: Equation, operands: list[_ValueInfo]) -> Sequence[_ValueInfo]:
        name, info = eqn.primitive.name, _merged(operands)
        if name in ("convert_element_type", "stage", "stop_gradient"):
            info = operands[0]
        if name == "stop_gradient" or not any(_is_inexact(var.aval) for var in eqn.outvars):
            info = info._replace(has_gradient=False)
        is_scalar = not any(map(shape_of, eqn.outvars))
        site = _site(self.path, eqn)
        if is_mark(eqn, Denominator):
            info = info._replace(counts=(_Count(site),) * is_scalar)
        elif name == "reduce_sum" or (name == "dot_general" and is_scalar):
            of_rows = info.has_rows or any(x.total and x.total.of_rows for x in operands)
            # A sum of partial sums has more terms than its operand has elements.
            is_whole = is_scalar and (info.has_rows or not of_rows)
            total = _Total(site, math.prod(shape_of(eqn.invars[0])) if is_whole else None, of_rows)
            has_rows = info.has_rows and 0 not in eqn.params.get("axes", [0])
            means = () if info.has_rows else info.means  # Only the outermost means matter.
            info = info._replace(has_rows=has_rows, total=total, means=means)
        elif name == "div":
            info = _quotient(eqn, operands[0], operands[1], info, site)
        elif name == "integer_pow" and eqn.params["y"] == -1:
            info = _quotient(eqn, _ValueInfo(), operands[0], info, None)
        elif name in _KEEP_A_TOTAL and _is_scalar(eqn.outvars[0]):
            totals = [x.total for x in operands if x.total]
            totals = [*{x for x in totals if x.of_rows}] or totals
            if len(totals) > 1 and name == "add":
                totals = [_Total(site, None, totals[0].of_rows)]
            info = info._replace(total=totals[0] if len(totals) == 1 else None)
        return [info] * len(eqn.outvars)


def _quotient(
    eqn: Equation, top: _ValueInfo, bottom: _ValueInfo, info: _ValueInfo, site: _Site | None
) -> _ValueInfo:
    """The `_ValueInfo` of `top / bottom`, which says whether the division makes a mean.

    `info` is the merged information of the two operands.
    """
    is_scalar, count = not shape_of(eqn.outvars[0]), bottom.total
    summed = top.total if is_scalar and top.total and top.total.of_rows else None
    if set(bottom.counts) - set(top.counts):
        # The divisor is the marked denominator of one of lampjax's losses.
        counts = bottom.counts if is_scalar and info.from_batch else ()
        return info._replace(counts=counts, means=())
    if summed and bottom.number:
        earlier = math.prod(x.size for x in top.means if x.source == summed.source)
        is_plain = summed.terms == bottom.number or any(
            x.is_plain and x.source == summed.source for x in top.means
        )
        mean = _Mean(summed.source, earlier * abs(bottom.number), is_plain)
        if any(x.is_mean for x in top.counts):
            return info._replace(means=())
        # If this is a plain mean, an earlier division by a count only normalised the terms. So drop
        # that count as a candidate for the batch's weight.
        counts = tuple(x for x in info.counts if not (is_plain and x.division))
        return info._replace(total=summed._replace(terms=None), counts=counts, means=(mean,))
    if count is None or bottom.has_gradient or not _is_scalar(eqn.invars[-1]):
        return info
    # A count may also be a number in the batch, or the sum of a mask that was drawn at random.
    is_given = summed and isinstance(count.source, int) and not top.means
    is_drawn = summed and count.terms and count.terms == summed.terms
    if count.of_rows or is_given or is_drawn:
        own = _Count(count.source, site, bool(bottom.means) and not is_scalar)
        return info._replace(counts=(own,), means=())
    return info


def _is_scalar(var: Any) -> bool:
    return math.prod(shape_of(var)) == 1


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)
