"""Connectionist temporal classification: optax's loss, with its arguments checked."""

import jax.numpy as jnp
import optax
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Reals, op
from lampjax.ops.checks import as_logits, require
from lampjax.ops.regression import reduced


@op(widen=True)
def ctc_loss(
    logits: Floats,
    lengths: Reals,
    labels: Index,
    label_lengths: Reals,
    *,
    blank: int = 0,
    reduction: str = "mean",
) -> Array:
    """-log P(labels) over all alignments, for logits (B, T, classes) and labels (B, N).

    The lengths are (B,), or optax's paddings, which are 1 after the end. The result is the "mean"
    over the sequences, the "sum", or with "none" that of each. Labels that cannot fit raise.

    >>> round(lj.ctc_loss(np.zeros((1, 2, 2)), [2], [[1]], [1]).item(), 4)
    0.2877
    """
    if logits.ndim != 3 or labels.ndim != 2 or len(labels) != len(logits):
        raise ShapeError("logits must be (batch, time, classes) and labels (batch, length).")
    if not 0 <= blank < logits.shape[2]:
        raise IndexError(f"blank {blank} is not among the {logits.shape[2]} classes.")
    frames, has_frames = _real(lengths, logits.shape[:2], "lengths")
    real, has_labels = _real(label_lengths, labels.shape, "label_lengths")
    labels, known = check_index(
        jnp.where(real, labels, blank), logits.shape[2], "ctc_loss", "label"
    )
    known &= require(~real | (labels != blank), "ctc_loss", f"a label is the blank, {blank}.")
    repeats = (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    fits = require(
        real.sum(1) + repeats <= frames.sum(1),
        "ctc_loss",
        "a sequence has too few frames for its labels, and a blank between each repeated pair.",
    )
    logits = jnp.where(frames[..., None], as_logits(logits, "ctc_loss"), 0)
    paddings = [(~x).astype(logits.dtype) for x in (frames, real)]
    each = optax.ctc_loss(logits, paddings[0], labels, paddings[1], blank_id=blank)
    return reduced(poison(each, has_frames & has_labels & known.all(1) & fits), reduction)


def _real(given: Array, shape: tuple[int, ...], name: str) -> tuple[Array, Array]:
    """Which places are not padding, and which rows were given soundly."""
    if given.shape not in (shape, shape[:1]) or given.dtype == bool:
        raise ShapeError(
            f"{name} must be {shape[:1]}, or paddings {shape} of ones and zeros. Of a mask of the "
            "real places, pass mask.sum(-1)."
        )
    counts = (given == 0).sum(1) if given.ndim == 2 else given
    real = jnp.arange(shape[1])[None] < counts[:, None]
    sound = (given == ~real).all(1) if given.ndim == 2 else real.sum(1) == given
    complaint = f"{name} must be whole, from 0 to {shape[1]}; paddings are 0, and 1 after the end."
    return real, require(sound, "ctc_loss", complaint)
