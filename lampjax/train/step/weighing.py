"""What a batch's scalar weighs in a mean over batches, read off the program that computed it.

The first of these that applies: the metric "weight"; the denominators of the means that it is made
of, which are the library's losses, plain means, and the user's own `x.sum() / mask.sum()`; the
first axes of the batch's arrays. Several candidates must agree on each batch's share.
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
        "are over different counts, or the batch's arrays differ in their first axes. No one "
        "weight then gives just what one large batch would. Return the count that matters most as "
        'a metric: return loss, {"weight": count}.'
    )


def weighed(value: Array, candidates: Sequence[Any]) -> Weighed:
    counts = [jnp.asarray(count, value.dtype) for count in candidates]
    ratio = jnp.zeros_like(value)
    for i, count in enumerate(counts[1:], 1):
        ratio += jnp.log((count + 1e-9) / (counts[0] + 1e-9)) / math.sqrt(i + 0.1)
    return Weighed(value, sum(counts[1:], counts[0]) / len(counts), ratio)


#: Names one use of an equation: the ids of the calls and branches round it, and then its own.
_Site: TypeAlias = tuple[tuple[int, int | None], ...]


def _site(path: Path, eqn: Equation) -> _Site:
    return (*((id(outer), branch) for outer, branch in path), (id(eqn), None))


class _Count(NamedTuple):
    """Where to find what a mean is over."""

    #: The equation that computes it, or its position among the batch's arrays.
    source: _Site | int
    #: The user's division by it, which may guard against a count of 0.
    division: _Site | None = None
    #: Whether that was by its mean, as in `mask / mask.mean()`, so that a plain mean is to follow.
    is_mean: bool = False


class _Mean(NamedTuple):
    """A sum over the batch, divided by a constant."""

    source: _Site | int
    size: float
    #: Whether that is the number of its terms.
    is_plain: bool


def run_with_counts(
    program: Program, batch: Any, scalars: int
) -> tuple[list[Any], list[list[Any]]]:
    """The results of `program(*batch)`, and what each of the first `scalars` may be a mean over."""
    arrays, axes = jax.tree.leaves(batch), first_axes(batch) or [1]
    inputs = [
        _Origin(from_batch=True, has_rows=True, total=None if np.ndim(x) else _Total(i))
        for i, x in enumerate(arrays)
    ]
    origins = _Origins().run(program, inputs)[:scalars] if scalars else []
    sites = (
        site
        for origin in origins
        for count in origin.counts
        for site in (count.source, count.division)
    )
    reader = _Reader({site for site in sites if isinstance(site, tuple)})
    results = reader.run(program, arrays)

    def value_of(source: _Site | int, division: _Site | None) -> Array:
        count = jnp.abs(arrays[source] if isinstance(source, int) else reader.values[source])
        return count if division is None else jnp.where(count == 0, reader.values[division], count)

    def candidates(origin: _Origin) -> list[Any]:
        if origin.counts:
            return [
                *(value_of(x.source, x.division) for x in origin.counts),
                *(x.size for x in origin.means),
            ]
        if len(origin.means) == 1 and origin.means[0].is_plain:
            return [origin.means[0].size]
        return axes if origin.from_batch else axes[:1]

    return results, [*map(candidates, origins)]


class _Reader(Visitor[Any]):
    """Runs a program, and keeps the values at some sites in it."""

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
            # With a count of 0, a batch still weighs what it was divided by, if it adds anything.
            value = jnp.abs(jnp.where(jnp.any(operands[0]), operands[1], 0))
        self.values[_site(self.path, eqn)] = jnp.reshape(value, ()).astype(float)
        return results

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        results = self.run_inside(eqn, program, operands)
        # Any call but a jit stays, for its derivative rule or its remat.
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
    """A sum, or a number in the batch. Either may be what a mean is divided by."""

    source: _Site | int
    #: The number of terms, if it is the sum of a whole array.
    terms: int | None = None
    #: Whether it grows with the batch, as a sum over its rows does.
    of_rows: bool = False


class _Origin(NamedTuple):
    """What is known of a value in the loss's program."""

    from_batch: bool = False
    #: Whether it comes from the batch by a way on which no first axis was summed.
    has_rows: bool = False
    has_gradient: bool = False
    #: The denominators of the outermost means in it.
    counts: tuple[_Count, ...] = ()
    means: tuple[_Mean, ...] = ()
    #: The total that it is, perhaps scaled or kept from 0 since.
    total: _Total | None = None
    #: If it is a constant number, that number.
    number: float | None = None


def _merged(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(
        any(x.from_batch for x in origins),
        any(x.has_rows for x in origins),
        any(x.has_gradient for x in origins),
        tuple(dict.fromkeys(count for x in origins for count in x.counts)),
        tuple(dict.fromkeys(mean for x in origins for mean in x.means)),
    )


#: A sum stays a sum through these, which scale it or keep it from 0.
_KEEP_A_TOTAL = ("neg", "mul", "add", "sub", "max", "min", "clamp", "select_n", "broadcast_in_dim")


class _Origins(Analysis[_Origin]):
    def is_reusable(self, value: _Origin) -> bool:
        has_sites = value.counts or value.means or value.total
        return not has_sites and isinstance(value.number, Hashable)

    def constant(self, value: Any) -> _Origin:
        if isinstance(value, jax.core.Tracer):  # The weights are among these.
            return _Origin(has_gradient=_is_inexact(value))
        is_number = np.ndim(value) == 0 and not isinstance(value, jax.Array)
        return _Origin(number=value if is_number else None)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Origin, args: list[_Origin]
    ) -> Sequence[_Origin]:
        results = (self.run_inside(eqn, branch, args, i) for i, branch in enumerate(branches))
        return [*map(_merged, zip(*results, strict=True))]

    def primitive(self, eqn: Equation, operands: list[_Origin]) -> Sequence[_Origin]:
        name, origin = eqn.primitive.name, _merged(operands)
        if name in ("convert_element_type", "stage", "stop_gradient"):
            origin = operands[0]
        if name == "stop_gradient" or not any(_is_inexact(var.aval) for var in eqn.outvars):
            origin = origin._replace(has_gradient=False)
        is_scalar = not any(map(shape_of, eqn.outvars))
        site = _site(self.path, eqn)
        if is_mark(eqn, Denominator):
            origin = origin._replace(counts=(_Count(site),) * is_scalar)
        elif name == "reduce_sum" or (name == "dot_general" and is_scalar):
            of_rows = origin.has_rows or any(x.total and x.total.of_rows for x in operands)
            # A sum of partial sums has more terms than it shows.
            is_whole = is_scalar and (origin.has_rows or not of_rows)
            total = _Total(site, math.prod(shape_of(eqn.invars[0])) if is_whole else None, of_rows)
            has_rows = origin.has_rows and 0 not in eqn.params.get("axes", [0])
            means = () if origin.has_rows else origin.means  # Only the outermost count.
            origin = origin._replace(has_rows=has_rows, total=total, means=means)
        elif name == "div":
            origin = _quotient(eqn, operands[0], operands[1], origin, site)
        elif name == "integer_pow" and eqn.params["y"] == -1:
            origin = _quotient(eqn, _Origin(), operands[0], origin, None)
        elif name in _KEEP_A_TOTAL and _is_scalar(eqn.outvars[0]):
            totals = [x.total for x in operands if x.total]
            totals = [*{x for x in totals if x.of_rows}] or totals
            if len(totals) > 1 and name == "add":
                totals = [_Total(site, None, totals[0].of_rows)]
            origin = origin._replace(total=totals[0] if len(totals) == 1 else None)
        return [origin] * len(eqn.outvars)


def _quotient(
    eqn: Equation, top: _Origin, bottom: _Origin, origin: _Origin, site: _Site | None
) -> _Origin:
    is_scalar, count = not shape_of(eqn.outvars[0]), bottom.total
    summed = top.total if is_scalar and top.total and top.total.of_rows else None
    if set(bottom.counts) - set(top.counts):  # It is one of the library's losses.
        counts = bottom.counts if is_scalar and origin.from_batch else ()
        return origin._replace(counts=counts, means=())
    if summed and bottom.number:
        earlier = math.prod(x.size for x in top.means if x.source == summed.source)
        is_plain = summed.terms == bottom.number or any(
            x.is_plain and x.source == summed.source for x in top.means
        )
        mean = _Mean(summed.source, earlier * abs(bottom.number), is_plain)
        if any(x.is_mean for x in top.counts):
            return origin._replace(means=())
        # What was divided by a count before this sum was only being normalised.
        counts = tuple(x for x in origin.counts if not (is_plain and x.division))
        return origin._replace(total=summed._replace(terms=None), counts=counts, means=(mean,))
    if count is None or bottom.has_gradient or not _is_scalar(eqn.invars[-1]):
        return origin
    # A count may also be a number in the batch, or the sum of a mask that was drawn at random.
    is_given = summed and isinstance(count.source, int) and not top.means
    is_drawn = summed and count.terms and count.terms == summed.terms
    if count.of_rows or is_given or is_drawn:
        own = _Count(count.source, site, bool(bottom.means) and not is_scalar)
        return origin._replace(counts=(own,), means=())
    return origin


def _is_scalar(var: Any) -> bool:
    return math.prod(shape_of(var)) == 1


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)
