"""Batches whose arrays have a row for each node or edge, and then rows of padding."""

import abc
from typing import Any

import jax
import jax.numpy as jnp


class Padded(abc.ABC):
    """A pytree that holds several examples, such as a forest or a graph."""

    @property
    @abc.abstractmethod
    def examples(self) -> int:
        """How many examples it holds."""

    @abc.abstractmethod
    def row_masks(self) -> list[Any]:
        """For each kind of row that is padded, which of them are real."""

    @abc.abstractmethod
    def owners(self, rows: int) -> Any:
        """For an array of its own with so many rows, the example that each belongs to."""


def is_padded(x: object) -> bool:
    return isinstance(x, Padded)


def first_axes(batch: Any) -> list[int]:
    """For each field of a batch that has rows, how many examples it may hold."""
    fields = jax.tree.leaves(batch, is_leaf=is_padded)
    return [x.examples if is_padded(x) else x.shape[0] for x in fields if _has_rows(x)]


def _has_rows(x: Any) -> bool:
    return is_padded(x) or jnp.ndim(x) > 0
