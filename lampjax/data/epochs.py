"""The base of all sources of batches, which describes an epoch by the indices of its examples."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from lampjax.core.shapes import at_least
from lampjax.core.types import NumpyArray
from lampjax.data.fields import Columns

Rows = npt.NDArray[np.intp]
#: Takes one array from each process, and returns all of them stacked. Every process must call it at
#: the same point.
Gather = Callable[[npt.ArrayLike], NumpyArray]


class Epochs(abc.ABC):
    """A source of batches whose order depends only on a seed and on the number of the epoch."""

    #: Whether the batches are padded to several shapes, which may alternate within an epoch.
    is_padded: ClassVar[bool] = False

    def __init__(self, lengths: Sequence[int], size: int, shuffle: bool, seed: int) -> None:
        name = type(self).__name__
        if not lengths:
            raise ValueError(f"{name} needs at least one field of data.")
        if len(set(lengths)) > 1:
            raise ValueError(
                f"{name} needs one entry per example in every field, but their lengths are "
                f"{', '.join(map(str, lengths))}."
            )
        if not lengths[0]:
            raise ValueError(f"{name} got no examples.")
        self.examples = lengths[0]
        self.columns: Columns = {}
        self.size = at_least("size", size, 1)
        self.shuffle, self.seed = shuffle, at_least("seed", seed, 0)

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of batches in an epoch."""

    @abc.abstractmethod
    def plan(self, epoch: int) -> tuple[Rows, Rows]:
        """Decides which examples form each batch of an epoch. The Trainer and `epoch` call this.

        Args:
            epoch: The number of the epoch, from 0.

        Returns:
            Two vectors `(order, cuts)`. Batch `i` has the examples `order[cuts[i]:cuts[i + 1]]`.
        """

    @abc.abstractmethod
    def take(self, rows: Rows) -> tuple[Any, ...]:
        """Builds one batch. The Trainer and `epoch` call this.

        Args:
            rows: The indices of the batch's examples, as `plan` groups them.

        Returns:
            The batch, as a tuple of fields.
        """

    @abc.abstractmethod
    def contents(self) -> list[NumpyArray]:
        """Exposes the data, so that a checkpoint can recognise it. Only lampjax calls this.

        Returns:
            NumPy arrays that together hold all the examples.
        """

    def take_each(self, batches: Iterable[Rows]) -> Iterator[tuple[Any, ...]]:
        """Builds several batches, one at a time. The Trainer and `epoch` call this.

        Args:
            batches: For each batch, the indices of its examples.

        Returns:
            An iterator over the batches.
        """
        return map(self.take, batches)

    def among(self, gather: Gather) -> Self:
        """Agrees with the other processes of a run on the batches' shapes. Only lampjax calls this.

        Args:
            gather: A function that takes an array from each process and returns all of them,
                stacked.

        Returns:
            A source of the same examples, whose batches have the same shapes in every process.
        """
        return self

    def _generator(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, epoch])

    def epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, ...]]:
        """Iterates over one epoch, in the order that `Trainer.fit` uses.

        Use it in a loop of your own, since plain iteration always gives epoch 0.

        Args:
            epoch: The number of the epoch, from 0. With `shuffle`, each number gives another order.
            start: The index of the first batch to yield, for resuming within an epoch.

        Returns:
            An iterator over the batches, each a tuple of fields.

        Examples:
            >>> batches = lj.data.Batches(np.arange(6), size=2)
            >>> [x.tolist() for (x,) in batches.epoch(0, start=1)]
            [[2, 3], [4, 5]]
        """
        order, cuts = self.plan(epoch)
        return self.take_each(order[i:j] for i, j in itertools.pairwise(cuts[start:]))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Iterates over epoch 0. For a new shuffle in each epoch, use `epoch(n)`."""
        return self.epoch(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.examples} examples in {len(self)} batches)"
