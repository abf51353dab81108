"""Refuses `prediction - targets` for shapes (N, 1) and (N,), where no whole program is at hand.

Shapes alone cannot tell that from `t[:, None] - centres`. So a Variable notes whether it is
a product's one output, or data that the user has wrapped. The audit's `pairs.py` knows more.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from lampjax.core import context
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import all_pairs_complaint, makes_all_pairs
from lampjax.core.storage import Storage

DIFFERENCES = frozenset({"subtract", "equal", "not_equal", "make_boolean_mask"})
_PRODUCTS = frozenset({"linear", "matmul", "mm", "affine_transform"})


def note_role(x: Storage, role: Literal["data", "prediction"]) -> None:
    object.__setattr__(x, "_role", role)


def _role(x: Any) -> str | None:
    return getattr(x, "_role", None) if isinstance(x, Storage) else "data"


def note_prediction(column: Storage, op: str, args: Sequence[Any]) -> None:
    """For the result of `op`, whose last axis has length 1."""
    if op in _PRODUCTS or any(_role(x) == "prediction" for x in args):
        note_role(column, "prediction")


def check_difference(*operands: Any) -> None:
    for column, vector in (operands, operands[::-1]):
        role = _role(column)
        # The audit finds a prediction's pairs, and accepts those that are used as a table.
        is_suspect = role == "data" or (role == "prediction" and not context.current().audited)
        if is_suspect and _role(vector) == "data":
            shapes = np.shape(column), np.shape(vector)
            if makes_all_pairs(*shapes):
                raise ShapeError(all_pairs_complaint(*shapes))
