"""Refuses `prediction - targets` for shapes `(N, 1)` and `(N,)`, outside `lj.jit`.

Shapes alone cannot tell that mistake from `t[:, None] - centres`. So a Variable can have a *role*:
"prediction" if it comes from a matrix product with one output, or "data" if the user wrapped it.
Only a column with a role is refused. Where the whole program is traced, `autodiff/audit/pairs.py`
makes a better check.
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
    """Gives `column`, the result of `op`, the role "prediction" if it is one or comes from one."""
    if op in _PRODUCTS or any(_role(x) == "prediction" for x in args):
        note_role(column, "prediction")


def check_difference(*operands: Any) -> None:
    """Raises if one of the two operands is a column with a role, and the other a vector of data."""
    for column, vector in (operands, operands[::-1]):
        role = _role(column)
        # If the audit will read this program, let the audit check predictions, because it can
        # recognise an intended all-pairs broadcast.
        is_suspect = role == "data" or (role == "prediction" and not context.current().audited)
        if is_suspect and _role(vector) == "data":
            shapes = np.shape(column), np.shape(vector)
            if makes_all_pairs(*shapes):
                raise ShapeError(all_pairs_complaint(*shapes))
