"""Calling a phase's loss, and reading what it returns."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.audit import audited
from lampjax.autodiff.gradients import as_loss
from lampjax.autodiff.passes import run_pass
from lampjax.autodiff.wide_sums import with_wide_sums
from lampjax.core import context
from lampjax.core.convert import to_operand, widened
from lampjax.core.errors import ShapeError
from lampjax.core.padded import first_axes
from lampjax.core.tracing.visitor import Replayed
from lampjax.core.types import PyTree
from lampjax.metrics import Metric
from lampjax.params.scope import PassState
from lampjax.train.phase import Phase
from lampjax.train.step.batch_weights import WeightedScalar, run_with_counts, weighted_scalar

#: The arguments of a loss after the params.
Batch: TypeAlias = tuple[PyTree, ...]
Buffers: TypeAlias = dict[str, Array]


class LossOutput(NamedTuple):
    """The validated result of a loss function, and the Buffers that it wrote."""

    #: The loss, under the phase's name, and the metrics that are plain scalars.
    scalars: dict[str, Array]
    metrics: dict[str, Metric]
    weight: Array | None
    written: Buffers


def with_trace_cache(phase: Phase) -> Phase:
    """A copy of `phase` that traces its loss once for each shape, for one call of the Trainer."""
    new = copy.copy(phase)
    new.optimizer = phase.optimizer.with_fresh_traces()
    new.traced_loss = Replayed(functools.partial(call_loss, phase))
    return new


def call_loss(phase: Phase, state: PassState, batch: Batch) -> LossOutput:
    """Runs the phase's loss as one pass, and validates what it returns."""
    if phase.traced_loss is not None:
        return phase.traced_loss(state, batch)
    with context.changed(audited=True):  # `measure` audits the program.
        out, written = run_pass(phase.loss, state, *batch)
    extras: Mapping[Any, Any] = {}
    if isinstance(out, tuple):
        if len(out) != 2 or not isinstance(out[1], Mapping):
            kinds = ", ".join(type(part).__name__ for part in out)
            raise TypeError(
                f"a loss returns a scalar, or (scalar, {{name: scalar}}), but got ({kinds})."
            )
        out, extras = out
    value = widened(as_loss(out))
    scalars, metrics = {phase.name: value.astype(value.dtype)}, {}
    for name, x in extras.items():
        if not isinstance(name, str) or name == phase.name or name.startswith("val_"):
            raise ValueError(
                f"a metric needs a name other than {phase.name!r} and 'val_...', but has {name!r}."
            )
        if isinstance(x, Metric) and name != "weight":
            metrics[name] = x
        else:
            scalars[name] = _as_scalar(name, x).astype(value.dtype)
    weight = scalars.pop("weight", None)
    return LossOutput(scalars, metrics, weight, written)


def _as_scalar(name: str, value: Any) -> Array:
    array = jnp.asarray(to_operand(value))
    if array.size != 1:
        raise ShapeError(
            f"the metric {name!r} must be a scalar or from lj.metrics, but has shape {array.shape}."
        )
    return array.reshape(())


class Measures(NamedTuple):
    """What one batch adds to the History."""

    scalars: dict[str, WeightedScalar]
    #: For each Metric, whether its phase ran, and the leaves of its sums.
    sums: dict[str, tuple[Array, list[Array]]]
    #: The number of examples: the metric "weight" if the loss returns it, and otherwise the length
    #: of the batch's first array.
    examples: Array

    def is_ok(self, loss: str) -> Array:
        value, weight, _ = self.scalars[loss]
        return jnp.isfinite(value) & jnp.isfinite(weight) & (weight >= 0)

    def skipped(self) -> "Measures":
        """Measures with the same structure, for a phase that did not run: NaN with weight 0."""
        zeros: Measures = jax.tree.map(jnp.zeros_like, self)
        blank = {name: x._replace(value=x.value + jnp.nan) for name, x in zeros.scalars.items()}
        return zeros._replace(scalars=blank)

    @staticmethod
    def joined(parts: Iterable["Measures"]) -> "Measures":
        first, *others = parts
        for other in others:
            first = Measures(first.scalars | other.scalars, first.sums | other.sums, first.examples)
        return first


def measure(phase: Phase, state: PassState, batch: Batch) -> tuple[Measures, Buffers]:
    """Runs and audits the loss on `batch`. Returns its weighted metrics and written Buffers."""
    traced, shapes = jax.make_jaxpr(
        lambda batch: call_loss(phase, state, batch), return_shape=True
    )(batch)
    program = with_wide_sums(audited(traced))
    to_weigh = len(shapes.scalars) if shapes.weight is None else 0
    results, candidates = run_with_counts(program, batch, to_weigh)
    out: LossOutput = jax.tree.unflatten(jax.tree.structure(shapes), results)
    # The scalars are the program's first results, in the order of their names.
    scalars = {
        name: weighted_scalar(
            out.scalars[name], candidates[i] if out.weight is None else [out.weight]
        )
        for i, name in enumerate(sorted(out.scalars))
    }
    sums = {name: (jnp.asarray(True), jax.tree.leaves(x)) for name, x in out.metrics.items()}
    rows = [*first_axes(batch), 1][0]
    examples = jnp.asarray(
        rows if out.weight is None else out.weight, out.scalars[phase.name].dtype
    )
    return Measures(scalars, sums, examples), out.written
