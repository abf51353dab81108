"""What forests and graphs share: nodes that belong to examples, and pooling over them."""

import abc
import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from lampjax.core.padded import Padded
from lampjax.core.storage import TensorLike
from lampjax.data.epochs import Rows
from lampjax.data.values import filled
from lampjax.ops.scattering import pool_nodes
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Which example each row of nodes belongs to.

    Several processes join their batches array by array, along the first axis. Each numbers its own
    nodes and examples from 0, so every number is read through `shifted`.
    """

    #: (nodes,): the example, or -1 for padding.
    owners: Any
    #: (examples,): how many nodes each has.
    counts: Any
    #: (processes,): only its length matters.
    parts: Any

    @staticmethod
    def of(counts: Rows, nodes: int) -> "Layout":
        owners = filled(np.repeat(np.arange(len(counts), dtype=np.int32), counts), nodes, -1)
        return Layout(owners, counts.astype(np.int32), np.zeros(1, np.int32))

    def shifted(self, numbers: Any, total: int) -> Any:
        """`numbers`, each below one process's share of `total`, as numbers in the whole batch."""
        parts = len(self.parts)
        if parts == 1:
            return numbers
        shifts = np.repeat(np.arange(parts, dtype=np.int32), len(numbers) // parts) * (
            total // parts
        )
        return numbers + shifts.reshape(-1, *[1] * (numbers.ndim - 1)) * (numbers >= 0)

    def nodes(self, numbers: Any) -> Any:
        return self.shifted(numbers, len(self.owners))


class Nodes(Padded):
    """The nodes of each example follow one another, in the order of the examples."""

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    @property
    def examples(self) -> int:
        return self._layout().counts.shape[0]

    def owners(self, rows: int) -> Any:
        return self._layout().shifted(self._layout().owners, self.examples)

    @property
    def node_mask(self) -> Any:
        """(nodes,): false for padding."""
        return self._layout().owners >= 0

    @property
    def node_counts(self) -> Any:
        """(examples,): how many nodes each has."""
        return self._layout().counts

    def pool(self, x: TensorLike, kind: Literal["mean", "sum", "max"] = "mean") -> Variable:
        """x (nodes, ...) reduced over each example's nodes: (examples, ...). No nodes give 0."""
        return pool_nodes(x, self.owners(len(self.node_mask)), self.node_counts, kind)
