"""Batches whose arrays have a row for each node or edge, and then rows of padding."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from lampjax.core.convert import is_traced
from lampjax.core.tracing.marks import Tag, mark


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


@dataclasses.dataclass(frozen=True)
class PaddedRows(Tag):
    """Marks an array whose first axis has rows of padding, so that a sum over it can be refused."""

    is_outlined: ClassVar[bool] = False
    ndim: int
    #: False for the ends of edges, which are numbers of nodes.
    are_values: bool


@dataclasses.dataclass(frozen=True)
class LayerNodes(Tag):
    """Marks the nodes that a graph layer takes, and then those that it gives.

    The result has the padding of the input: a mask on the edges hides no node.
    """

    is_outlined: ClassVar[bool] = False
    is_result: bool


def with_padding_marked(arrays: Any, *, are_values: bool = True) -> Any:
    """The pytree `arrays`, with that mark on each array that is traced."""

    def marked(x: Any) -> Any:
        return mark(x, PaddedRows(x.ndim, are_values)) if is_traced(x) and x.ndim else x

    return jax.tree.map(marked, arrays) if any(map(is_traced, jax.tree.leaves(arrays))) else arrays


def is_padded(x: object) -> bool:
    return isinstance(x, Padded)


def first_axes(batch: Any) -> list[int]:
    """For each field of a batch that has rows, how many examples it may hold."""
    fields = jax.tree.leaves(batch, is_leaf=is_padded)
    return [x.examples if is_padded(x) else x.shape[0] for x in fields if _has_rows(x)]


def _has_rows(x: Any) -> bool:
    return is_padded(x) or jnp.ndim(x) > 0
