"""The base of Trees and Graphs, which pads the batches of `Batches` to a few shapes."""

import abc
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from lampjax.core.padded import Padded
from lampjax.core.types import NumpyArray
from lampjax.data.batches import Batches
from lampjax.data.epochs import Gather, Rows
from lampjax.data.shapes import Sizes, best_fit, few_shapes, rounded_up
from lampjax.data.values import joined

# The maximum number of padded shapes: 5 for full batches, and 2 for a last batch of another size.
_MOST_SHAPES = 5, 2
#: The shapes are chosen to suit a sample of at least this many shuffled batches.
_SAMPLES = 256


class Store(abc.ABC):
    """The trees or graphs of one field, in flat arrays.

    A shape here is a vector of the sizes that a padded batch has, such as its nodes and its edges.
    """

    #: The class of the examples.
    kind: ClassVar[type]

    @abc.abstractmethod
    def __init__(self, examples: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def needs(self, rows: Rows) -> Sizes:
        """The smallest shape that holds the examples `rows`."""

    def limits(self) -> Sizes:
        """The largest value that each size of a shape may take."""
        return np.full_like(self.needs(np.zeros(1, int)), np.iinfo(np.int32).max)

    @abc.abstractmethod
    def work(self, shapes: Sizes) -> NumpyArray:
        """The cost of one batch in each of the shapes, measured in nodes."""

    @abc.abstractmethod
    def take(self, rows: Rows, shape: Sizes, length: Callable[[int], int]) -> Padded:
        """Builds the padded batch. `length(n)` gives the padded length for an array of `n` rows."""

    @abc.abstractmethod
    def contents(self) -> list[NumpyArray]: ...


class Structures(Batches):
    """Batches in which the fields of trees or of graphs are padded. `_store` decides which kind."""

    _store: ClassVar[type[Store]]
    is_padded = True

    def __init__(
        self,
        fields: Any,
        size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        name, kind = type(self).__name__, self._store.kind
        if not isinstance(fields, tuple | list) or self.holds(fields):
            fields = (fields,)
        self._stores: dict[int, Store] = {}
        plain = []
        for i, field in enumerate(fields):
            try:
                if self.holds(field):
                    self._stores[i] = self._store(_checked(field, kind))
                    field = np.arange(len(field))
                elif isinstance(field, list) and field:
                    field = joined(field, "example {}".format, have_rows=False)
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"field {i} of {name}: {error}") from None
            plain.append(field)
        super().__init__(plain or [[]], size, shuffle, seed, drop_last)
        if not self._stores:
            raise TypeError(f"{name} needs a field that is a list of lj.data.{kind.__name__}.")
        self._gather: Gather | None = None
        self._limits = np.hstack([store.limits() for store in self._stores.values()])
        self._shapes = self._chosen_shapes()

    @classmethod
    def holds(cls, field: object) -> bool:
        """Tells a field of trees or graphs from a plain field. Only lampjax calls this.

        Args:
            field: Any object.

        Returns:
            Whether `field` is a sequence with at least one example of the kind that this class
            batches.
        """
        is_objects = isinstance(field, Sequence) or getattr(field, "dtype", None) == "O"
        items: Any = field if is_objects and not isinstance(field, Mapping) else ()
        return any(isinstance(x, cls._store.kind) for x in items)

    def among(self, gather: Gather) -> Self:
        shared = copy.copy(self)
        shared._gather, shared._limits = gather, gather(self._limits).max(0)
        shared._shapes = shared._chosen_shapes()
        return shared

    def contents(self) -> list[NumpyArray]:
        return [*self.arrays, *(x for store in self._stores.values() for x in store.contents())]

    def take(self, rows: Rows) -> tuple[Any, ...]:
        return next(self.take_each([rows]))

    def take_each(self, batches: Iterable[Rows]) -> Iterator[tuple[Any, ...]]:
        if self._gather is None:
            return (self._padded(rows, self._needs([rows])[0]) for rows in batches)
        # Exchange the batch sizes between processes now, on the calling thread. A lazy generator
        # would run that collective operation on the loader's thread.
        batches = list(batches)
        return map(self._padded, batches, self._needs(batches) if batches else ())

    def _padded(self, rows: Rows, need: Sizes) -> tuple[Any, ...]:
        shapes = self._shapes.get(len(rows), rounded_up(need[None]))
        shape = best_fit(shapes, need, self._work, self._limits)
        used = {len(rows)}

        def length(needed: int) -> int:
            """Rounds up to the next unused multiple of 8, so that the axis divides among devices.

            Examples, nodes and edges get different lengths, so that a layer can tell from an
            array's length which mask applies to it.
            """
            found = next(
                n for n in itertools.count(max(1, -(-needed // 8)) * 8, 8) if n not in used
            )
            used.add(found)
            return found

        batch = list(super().take(rows))
        for (i, store), sizes in zip(self._stores.items(), self._by_store(shape), strict=True):
            batch[i] = store.take(rows, sizes, length)
        return tuple(batch)

    def _needs(self, batches: Iterable[Rows]) -> Sizes:
        """For each batch, the smallest shape that holds it in every process."""
        own = np.array(
            [np.hstack([s.needs(rows) for s in self._stores.values()]) for rows in batches]
        )
        return own if self._gather is None else self._gather(own).max(0)

    def _by_store(self, shapes: Sizes) -> list[Sizes]:
        return np.split(shapes, len(self._stores), -1)

    def _work(self, shapes: Sizes) -> NumpyArray:
        pairs = zip(self._stores.values(), self._by_store(shapes), strict=True)
        return np.sum([store.work(part) for store, part in pairs], 0)

    def _chosen_shapes(self) -> dict[int, Sizes]:
        """Chooses the padded shapes for each number of examples that a batch can have."""
        epochs = -(-_SAMPLES // len(self)) if self.shuffle and self.examples > self.size else 1
        orders = [self.plan(epoch)[0] for epoch in range(epochs)]
        counts, chosen = np.diff(self._cuts), {}
        for count, most in zip(dict.fromkeys(counts.tolist()), _MOST_SHAPES, strict=False):
            # A shuffle may put any of the examples in a batch of this size.
            starts = self._cuts[:-1] if self.shuffle else self._cuts[:-1][counts == count]
            starts = np.minimum(starts, self.examples - count)
            needs = self._needs(order[i : i + count] for order in orders for i in starts)
            work = self._work(needs)
            ranks = np.round(32 * np.log(work))
            chosen[count] = rounded_up(few_shapes(needs, ranks, self._work, work.sum(), most))
        return chosen


def _checked(field: Iterable[Any], kind: type) -> list[Any]:
    examples = list(field)
    for i, example in enumerate(examples):
        if not isinstance(example, kind):
            raise TypeError(
                f"example {i} is {type(example).__name__}, not a {kind.__name__}. Pass a list for "
                "each field, as in (examples, labels)."
            )
    return examples
