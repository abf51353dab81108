"""The exceptions that lampjax adds to Python's own, and help with wording them."""

import difflib
from collections.abc import Iterable


class ShapeError(ValueError):
    """A tensor's shape does not suit the op or layer that it was given to."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity spoiled a loss or a gradient."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest of `known`; empty if none is."""
    nearest = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
