"""Grouped products, where each row uses one of several matrices, and mixtures of experts.

The references here multiply every row by every matrix, and mask the results. The implementations
multiply each row only by its own matrix.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened


class Mixture(NamedTuple):
    #: The activation of the experts' gates.
    activation: Callable[[Array], Array]
    #: The kernel `grouped_product`.
    multiply: Callable[..., Array]


class ExpertWeight(NamedTuple):
    """The experts' matrices (experts, in, out), to which a LoRA may add a @ b."""

    #: An array, or an IntegerMatrix if the `multiply` passed to `after` accepts integer weights.
    matrices: Any
    a: Array | None = None
    b: Array | None = None

    def after(self, rows: Array, multiply: Callable[[Array, Array], Array]) -> Array:
        """The rows times this weight, given how to `multiply` rows by their experts' matrices."""
        y = multiply(rows, self.matrices)
        return (
            y if self.a is None or self.b is None else y + multiply(multiply(rows, self.a), self.b)
        )


class ExpertWeights(NamedTuple):
    gate: ExpertWeight
    up: ExpertWeight
    down: ExpertWeight

    @property
    def experts(self) -> int:
        return self.gate.matrices.shape[0]


def grouped_product(_: None, rows: Array, weights: Array, sizes: Array) -> Array:
    """rows (N, in) times weights (G, in, out). Matrix g takes the next sizes[g] rows.

    Rows that are left over give zeros.
    """
    ends, places = sizes.cumsum()[:, None], jnp.arange(rows.shape[0])[None]
    is_member = (places >= ends - sizes[:, None]) & (places < ends)
    return _own_products(is_member, rows[None], weights).sum(0)


def mix_experts(
    mixture: Mixture, x: Array, chosen: Array, shares: Array, w: ExpertWeights
) -> Array:
    """For each row of x (T, dim), the sum over its `chosen` (T, K) experts of share * expert(row).

    No row chooses an expert twice. The shares are in float32 or better.
    """
    is_choice = chosen[None] == jnp.arange(w.experts)[:, None, None]
    is_member, share = is_choice.any(2), jnp.where(is_choice, shares[None], 0).sum(2)
    multiply = functools.partial(_own_products, is_member)
    gate, up = w.gate.after(x[None], multiply), w.up.after(x[None], multiply)
    hidden = hidden_units(mixture.activation, gate, up, share[..., None])
    return widened(w.down.after(hidden, multiply)).sum(0).astype(x.dtype)


def hidden_units(
    activation: Callable[[Array], Array], gate: Array, up: Array, share: Array
) -> Array:
    """The experts' hidden units, times the router's share: they are narrower than the result."""
    return (activation(widened(gate)) * widened(up) * share).astype(up.dtype)


def _own_products(is_member: Array, rows: Array, weights: Array) -> Array:
    """(G, N, out), with zeros where row n is no member of group g."""
    rows = jnp.where(is_member[..., None], rows, 0)
    return jnp.where(is_member[..., None], rows @ weights, 0)
