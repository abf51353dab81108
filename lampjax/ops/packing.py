"""Rows that hold several texts. Their `segments` number the texts from 1, with 0 for padding."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.op import Index, Mask, op
from lampjax.kernels.reference.attention import text_spans, text_starts
from lampjax.ops.checks import require


def check_segments(segments: Array, name: str) -> Array:
    """Whether each row of `segments` (..., time) is valid, to pass to `poison`."""
    numbers = jnp.sort(jnp.where(text_starts(segments), segments, 0), -1, stable=False)
    repeats = (numbers[..., 1:] == numbers[..., :-1]) & (numbers[..., 1:] != 0)
    negative = "segments has a negative number. Number a row's texts from 1, with 0 for padding."
    scattered = (
        "segments has one number in two separate places of a row. The tokens of a text must be "
        "side by side, and each text needs its own number, as in [1, 1, 2, 2, 2, 0]."
    )
    is_positive = require((segments >= 0).all(-1), name, negative)
    return is_positive & require(~repeats.any(-1), name, scattered)


@op(name="segments")
def positions_in_texts(segments: Index, counted: Mask | None = None) -> Array:
    """Each token's position in its own text, counting only the tokens that `counted` marks.

    Padding, and any token that is not counted, gets 0.
    """
    counted = segments != 0 if counted is None else counted & (segments != 0)
    before = counted.cumsum(-1) - counted
    at_start = lax.cummax(jnp.where(text_starts(segments), before, 0), segments.ndim - 1)
    return jnp.where(counted, before - at_start, 0)


def largest_in_texts(x: Array, segments: Array) -> Array:
    """For each token, the maximum of `x` (..., time) over the token's own text."""

    def larger(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (earlier, started), (later, starts) = left, right
        return jnp.where(starts, later, jnp.maximum(earlier, later)), started | starts

    so_far, _ = lax.associative_scan(larger, (x, text_starts(segments)), axis=x.ndim - 1)
    return jnp.take_along_axis(so_far, text_spans(segments)[1] - 1, -1)
