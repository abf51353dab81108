"""Converting and checking the fields of a data set: Mappings, Datasets and pandas objects."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from lampjax.core.convert import narrow, to_numpy
from lampjax.params import Registry

#: The column names of each field that is a table, by the index of the field.
Columns: TypeAlias = dict[int, tuple[Hashable, ...]]


def with_dicts(fields: Any) -> Any:
    """Replaces each Mapping that is not a pytree, such as a tokenizer's output, with a dict."""
    if isinstance(fields, Mapping) and not isinstance(fields, Registry):
        is_known = not isinstance(fields, dict) and not jax.tree_util.all_leaves([fields])
        return fields if is_known else {name: with_dicts(x) for name, x in fields.items()}
    return tuple(map(with_dicts, fields)) if type(fields) is tuple else fields


def dataset_as_dict(field: Any) -> Any:
    """A Hugging Face `Dataset` as a dict of the columns that its format selects."""
    if not hasattr(field, "with_format"):
        return field
    if not hasattr(field, "__len__"):
        raise TypeError(
            "an IterableDataset is a stream, which Batches cannot index. Pass its batches to fit: "
            '((batch,) for batch in dataset.with_format("numpy").iter(size)).'
        )
    if isinstance(field, Mapping):
        raise TypeError(f"a DatasetDict holds the splits {list(field)}. Pass one of them.")
    if field.format["type"] == "custom":
        raise TypeError(
            "Batches reads a Dataset once, so its transform would not run for each batch. Apply "
            "the transform with dataset.map, or pass a DataLoader over the Dataset to fit."
        )
    columns = None if field.format["output_all_columns"] else field.format["columns"]
    # Without dtype=None, the Dataset would convert float64 to float32 without our checks.
    return dict(field.with_format("numpy", columns=columns, dtype=None)[:])


@contextlib.contextmanager
def naming(fields: Sequence[Any], structure: Any) -> Iterator[None]:
    """Adds the name of the field at fault to an error from converting `fields` to arrays.

    `structure` is the pytree structure whose leaves are the `fields`.
    """
    try:
        yield
    except (TypeError, ValueError):
        paths = jax.tree.leaves_with_path(structure.unflatten(range(len(fields))))
        for path, i in paths:
            name = f"field {path[0].idx}{jax.tree_util.keystr(path[1:])}"
            _check_numbers(name, fields[i])
        raise


def described(name: str, field: Any) -> str:
    column = getattr(field, "name", None)
    return name if column is None else f"{name}, column {column!r}"


def _check_numbers(name: str, field: Any) -> None:
    if hasattr(field, "columns") and hasattr(field, "items"):
        for _, column in field.items():
            _check_numbers(name, column)
    try:
        if not isinstance(field, jax.Array):
            narrow(to_numpy(field))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{described(name, field)}: {error}") from None


def check_aligned(fields: Sequence[Any]) -> None:
    """Raises if pandas objects have the same index in different orders.

    Rows are paired by position, whereas a user of pandas would expect them to be paired by index.
    """
    indexes = [field.index for field in fields if hasattr(field, "iloc")]
    for index in indexes[1:]:
        same_rows = len(index) == len(indexes[0]) and index.isin(indexes[0]).all()
        if same_rows and not index.equals(indexes[0]):
            raise ValueError(
                "the pandas objects have the same index in different orders, and their rows are "
                "paired by position. Align them (y.loc[x.index]), or pass .to_numpy()."
            )


def columns_of(fields: Sequence[Any]) -> Columns:
    return {i: tuple(x.columns) for i, x in enumerate(fields) if hasattr(x, "columns")}


def check_columns(seen: Columns, new: Columns, name: str) -> None:
    """Raises if a table in `new` has moved a column since `seen`. Adds new tables to `seen`."""
    for i, columns in new.items():
        earlier = seen.setdefault(i, columns)
        for place, column in enumerate(columns if columns != earlier else ()):
            if column in earlier and earlier[place : place + 1] != (column,):
                raise ValueError(
                    f"{column!r} is column {place} of a table in {name}, but was column "
                    f"{earlier.index(column)} in the batches before, and columns are read by "
                    "position. Put them in one order: table[train.columns]."
                )
