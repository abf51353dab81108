"""The fields of a batch or a data set: Mappings as dicts, and the checks on pandas objects."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from lampjax.params import Registry

#: For each field that is a table, by its place among the fields, the names of its columns.
Columns: TypeAlias = dict[int, tuple[Hashable, ...]]


def with_dicts(fields: Any) -> Any:
    """With a dict for each Mapping that JAX does not know, such as a tokenizer's output."""
    if isinstance(fields, Mapping) and not isinstance(fields, Registry):
        is_known = not isinstance(fields, dict) and not jax.tree_util.all_leaves([fields])
        return fields if is_known else {name: with_dicts(x) for name, x in fields.items()}
    return tuple(map(with_dicts, fields)) if type(fields) is tuple else fields


def check_aligned(fields: Sequence[Any]) -> None:
    """Rows pair up by position, which a pandas user who sorted one field would not expect."""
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
    """Raises if a column of `new` is not where it was in the tables `seen`, and adds to those."""
    for i, columns in new.items():
        earlier = seen.setdefault(i, columns)
        for place, column in enumerate(columns if columns != earlier else ()):
            if column in earlier and earlier[place : place + 1] != (column,):
                raise ValueError(
                    f"{column!r} is column {place} of a table in {name}, but was column "
                    f"{earlier.index(column)} in the batches before, and columns are read by "
                    "position. Put them in one order: table[train.columns]."
                )
