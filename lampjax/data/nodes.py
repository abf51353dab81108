"""What forests and graphs share: nodes that belong to examples, and pooling over them."""

import abc
import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from lampjax.core.padded import Padded
from lampjax.core.storage import TensorLike
from lampjax.data.epochs import Rows
from lampjax.data.values import padded_to
from lampjax.ops.scattering import pool_nodes
from lampjax.variable import Variable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Which example each row of nodes belongs to.

    With several processes, their batches are concatenated array by array. Each process counts its
    own nodes and examples from 0, so every index must be read through `shifted`.
    """

    #: The index of each node's example, or -1 for padding. The shape is (nodes,).
    owners: Any
    #: The number of nodes in each example.
    counts: Any
    #: A dummy array with one element per process. After the processes' batches are concatenated,
    #: its length is the number of processes.
    parts: Any

    @staticmethod
    def of(counts: Rows, nodes: int) -> "Layout":
        owners = padded_to(np.repeat(np.arange(len(counts), dtype=np.int32), counts), nodes, -1)
        return Layout(owners, counts.astype(np.int32), np.zeros(1, np.int32))

    def shifted(self, numbers: Any, total: int) -> Any:
        """Converts indices within each process's part into indices into all `total` rows."""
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
    """The base of Forest and Graph, in which the nodes of each example follow one another."""

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    @property
    def examples(self) -> int:
        """The number of trees or graphs in the batch."""
        return self._layout().counts.shape[0]

    def owners(self, rows: int) -> Any:
        """Finds the example that each node belongs to. Only lampjax calls this.

        Args:
            rows: The number of rows of nodes, padding included.

        Returns:
            The index of each row's example, or -1 for padding, in the shape `(rows,)`.
        """
        return self._layout().shifted(self._layout().owners, self.examples)

    @property
    def node_mask(self) -> Any:
        """Booleans of shape `(nodes,)`, true for a real node and false for padding."""
        return self._layout().owners >= 0

    @property
    def node_counts(self) -> Any:
        """The number of nodes in each example, of shape `(examples,)`."""
        return self._layout().counts

    def pool(self, x: TensorLike, kind: Literal["mean", "sum", "max"] = "mean") -> Variable:
        """Reduces `x` over the nodes of each example, and leaves out the padding.

        Args:
            x: An array with a row for each node, of shape `(nodes, ...)`.
            kind: The reduction: `"mean"`, `"sum"` or `"max"`.

        Returns:
            A row for each example, of shape `(examples, ...)`. An example with no nodes gets 0.
        """
        return pool_nodes(x, self.owners(len(self.node_mask)), self.node_counts, kind)
