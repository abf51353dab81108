"""What all sources of batches share: an epoch is a list of row numbers for each batch."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from lampjax.core.shapes import at_least
from lampjax.data.fields import Columns

Rows = npt.NDArray[np.intp]
#: From each process's array to all of them, stacked. All processes must call it together.
Gather = Callable[[npt.ArrayLike], npt.NDArray[Any]]


class Epochs(abc.ABC):
    """Batches whose order depends on a seed and the epoch's number, and on nothing else."""

    #: Whether its batches take turns among several padded shapes.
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
        """The examples in order, and the cuts: batch i is `order[cuts[i]:cuts[i + 1]]`."""

    @abc.abstractmethod
    def take(self, rows: Rows) -> tuple[Any, ...]:
        """The batch of those examples."""

    @abc.abstractmethod
    def contents(self) -> list[npt.NDArray[Any]]:
        """Arrays that hold all of the examples, by which a checkpoint knows its data."""

    def take_each(self, batches: Iterable[Rows]) -> Iterator[tuple[Any, ...]]:
        return map(self.take, batches)

    def among(self, gather: Gather) -> Self:
        """These batches, in the same shapes as those of the other processes, which have as many."""
        return self

    def _generator(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, epoch])

    def epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, ...]]:
        """The batches of one epoch, as `Trainer.fit` takes them, from batch `start` on."""
        order, cuts = self.plan(epoch)
        return self.take_each(order[i:j] for i, j in itertools.pairwise(cuts[start:]))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Epoch 0. In a loop of your own, `epoch(n)` gives a new shuffle for each n."""
        return self.epoch(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.examples} examples in {len(self)} batches)"
