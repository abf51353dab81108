"""Arrays cut into batches."""

import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.errors import ShapeError
from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Epochs, Rows
from lampjax.data.fields import check_aligned, columns_of, dataset_as_dict, naming, with_dicts


class Batches(Epochs):
    """Cuts arrays that have one row for each example into batches.

    Each batch is a tuple with one item for each field. `len` gives the number of batches in an
    epoch. Plain iteration gives epoch 0, so in a loop of your own, use `epoch(n)`.

    Args:
        arrays: A tuple or list of fields, or a single field. A field is a NumPy, JAX or
            memory-mapped array, a pandas object, or a dict of those. A Hugging Face `Dataset` is
            read into memory as the dict of its columns. Rows pair up by position.
        size: The number of examples in a batch.
        shuffle: Whether each epoch has a new order, which depends only on `seed` and the number of
            the epoch.
        seed: The seed of the shuffles.
        drop_last: Whether to leave out a last batch of fewer than `size` examples. If it is kept
            and would have only one example, that example joins the batch before it, so that
            BatchNorm never meets a batch of one.

    Raises:
        ValueError: If there are no examples, if the fields differ in length, if pandas objects have
            the same index in different orders, or if `drop_last` leaves no batch.
        TypeError: If a field does not hold numbers.

    Examples:
        >>> [x.tolist() for x, _ in lj.data.Batches((np.arange(7), np.ones(7)), size=3)]
        [[0, 1, 2], [3, 4, 5, 6]]
    """

    def __init__(
        self,
        arrays: Any,
        size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        arrays = arrays if isinstance(arrays, tuple | list) else (arrays,)
        given = with_dicts(tuple(map(dataset_as_dict, arrays)))
        fields, self.structure = jax.tree.flatten(
            given, is_leaf=lambda x: x is not given and not isinstance(x, dict)
        )
        with naming(fields, self.structure):
            self.arrays = [_as_column(field) for field in fields]
        super().__init__([len(array) for array in self.arrays], size, shuffle, seed)
        check_aligned(fields)
        self.columns = columns_of(fields)
        whole, rest = divmod(self.examples, self.size)
        if drop_last and not whole:
            raise ValueError(f"drop_last leaves no batch of {size} from {self.examples} examples.")
        self._cuts = np.arange(whole + 1) * self.size
        if rest and not drop_last:
            kept = self._cuts[:-1] if rest == 1 and whole else self._cuts
            self._cuts = np.append(kept, self.examples)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def plan(self, epoch: int) -> tuple[Rows, Rows]:
        if self.shuffle:
            return self._generator(epoch).permutation(self.examples), self._cuts
        return np.arange(self.examples), self._cuts

    def take(self, rows: Rows) -> tuple[Any, ...]:
        return jax.tree.unflatten(self.structure, [narrow(array[rows]) for array in self.arrays])

    def contents(self) -> list[NumpyArray]:
        return self.arrays

    def take_into(self, rows: Rows, targets: Sequence[NumpyArray]) -> None:
        """Writes one batch into existing arrays, which saves a copy. Only lampjax calls this.

        Args:
            rows: The indices of the batch's examples.
            targets: An array of `len(rows)` rows for each array of the data, in the order of
                `contents`.
        """
        for array, target in zip(self.arrays, targets, strict=True):
            is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype != bool
            if is_plain and array.dtype == target.dtype:
                # mode="clip" writes straight to `target`, while mode="raise" uses a temporary
                # buffer. Other arrays skip `np.take`, which copies a non-contiguous or unaligned
                # array in full.
                np.take(array, rows, axis=0, out=target, mode="clip")
            else:
                target[...] = narrow(array[rows])


def _as_column(field: Any) -> NumpyArray:
    array = to_numpy(field)
    if not array.ndim:
        raise ShapeError(f"a field needs one row per example, but got {field!r}.")
    # A mapped file may be larger than memory, so its dtype is converted one batch at a time.
    return array if _is_mapped(array) else narrow(array)


def _is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None
