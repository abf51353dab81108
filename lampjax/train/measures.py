"""Calling the user's loss, and reading what it returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.gradients import as_loss
from lampjax.autodiff.passes import run_pass
from lampjax.core.convert import to_operand, widened
from lampjax.core.errors import ShapeError
from lampjax.params.scope import Ticket


class Measures(NamedTuple):
    """One batch's loss and metrics, and what they weigh in a mean over batches."""

    loss: Array
    weight: Array
    metrics: dict[str, Array]

    @property
    def sound(self) -> Array:
        return jnp.isfinite(self.loss) & jnp.isfinite(self.weight) & (self.weight >= 0)


def examples_in(batch: Any) -> int:
    return next((x.shape[0] for x in jax.tree.leaves(batch) if jnp.ndim(x)), 1)


def measure(
    loss: Callable[..., Any], ticket: Ticket, batch: tuple[Any, ...]
) -> tuple[Measures, dict[str, Array]]:
    """One pass of `loss` over `batch`: its measures, and the Buffers that it wrote."""
    out, written = run_pass(loss, ticket, *batch)
    extras: Any = {}
    if isinstance(out, tuple):
        if len(out) != 2 or not isinstance(out[1], Mapping):
            kinds = ", ".join(type(part).__name__ for part in out)
            raise TypeError(
                f"a loss returns a scalar, or (scalar, {{name: scalar}}), but got ({kinds})."
            )
        out, extras = out
    value = widened(as_loss(out))
    metrics = {name: _as_metric(name, x).astype(value.dtype) for name, x in extras.items()}
    weight = metrics.pop("weight", jnp.asarray(examples_in(batch), value.dtype))
    return Measures(value.astype(value.dtype), weight, metrics), written


def _as_metric(name: Any, value: Any) -> Array:
    if not isinstance(name, str) or name == "loss" or name.startswith("val_"):
        raise ValueError(
            f"a metric needs a name other than 'loss' and 'val_...', but has {name!r}."
        )
    array = jnp.asarray(to_operand(value))
    if array.size != 1:
        raise ShapeError(f"the metric {name!r} must be a scalar but has shape {array.shape}.")
    return array.reshape(())
