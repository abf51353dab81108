"""Batches whose arrays have a row for each node or edge, and then rows of padding."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from lampjax.core.convert import is_traced
from lampjax.core.tracing.marks import Tag, mark
from lampjax.core.types import PyTree


class Padded(abc.ABC):
    """A pytree that holds several examples, such as a forest or a graph."""

    @property
    @abc.abstractmethod
    def examples(self) -> int:
        """How many examples it holds."""

    @abc.abstractmethod
    def row_masks(self) -> list[Any]:
        """For each kind of padded row, such as nodes or edges, a mask of the real rows."""

    @abc.abstractmethod
    def owners(self, rows: int) -> Any:
        """The example that each row belongs to, for this batch's arrays that have `rows` rows."""


@dataclasses.dataclass(frozen=True)
class PaddedRows(Tag):
    """Marks an array whose first axis has rows of padding, for `autodiff/audit/padding.py`."""

    is_outlined: ClassVar[bool] = False
    ndim: int
    #: True if the array holds features. False if it holds the node indices at the ends of edges.
    are_values: bool


@dataclasses.dataclass(frozen=True)
class LayerNodes(Tag):
    """Marks the input nodes of a graph layer, and then its output nodes.

    The audit gives the output the padding of the input, since masking edges does not mask any node.
    """

    is_outlined: ClassVar[bool] = False
    is_result: bool


def with_padding_marked(arrays: PyTree, *, are_values: bool = True) -> PyTree:
    """The pytree `arrays`, with a `PaddedRows` mark on each traced array."""

    def marked(x: Any) -> Any:
        return mark(x, PaddedRows(x.ndim, are_values)) if is_traced(x) and x.ndim else x

    return jax.tree.map(marked, arrays) if any(map(is_traced, jax.tree.leaves(arrays))) else arrays


def is_padded(x: object) -> bool:
    return isinstance(x, Padded)


def first_axes(batch: PyTree) -> list[int]:
    """The batch size that each field of `batch` implies. Scalar fields are left out."""
    fields = jax.tree.leaves(batch, is_leaf=is_padded)
    return [x.examples if is_padded(x) else x.shape[0] for x in fields if _has_rows(x)]


def _has_rows(x: Any) -> bool:
    return is_padded(x) or jnp.ndim(x) > 0
