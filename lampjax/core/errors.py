"""The exceptions that lampjax adds to Python's own, and help with wording them."""

import difflib
from collections.abc import Iterable


class ShapeError(ValueError):
    """Raised when a tensor's shape does not suit the op or layer that it was given to.

    It is a `ValueError`. The message names the op or the layer, and the shapes that it got.
    """


class NonFiniteError(FloatingPointError):
    """Raised when a NaN or an infinity appears in a loss, a gradient or an update.

    It is a `FloatingPointError`. When the Trainer raises it, the step has not been applied.
    """


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence that suggests the name in `known` nearest to `wrong`, with a leading space.

    It is empty if no name is close.
    """
    nearest = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
