"""Connectionist temporal classification."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Reals, op
from lampjax.kernels import log_likelihoods, scale_rows
from lampjax.kernels.reference.rowwise import RowScaling, log_probabilities
from lampjax.ops.checks import as_logits, require
from lampjax.ops.regression import reduced


@op(widen=True, rounds=False)
def ctc_loss(
    logits: Floats,
    lengths: Reals,
    labels: Index,
    label_lengths: Reals,
    *,
    blank: int = 0,
    reduction: str = "mean",
) -> Array:
    """Computes the connectionist temporal classification (CTC) loss.

    The loss of a sequence is `-log P(labels)`, where the probability is summed over every alignment
    of the labels with the frames.

    Args:
        logits: Unnormalised scores, of shape `(batch, time, classes)`. The blank is one of the
            classes.
        lengths: The number of frames of each sequence, of shape `(batch,)`. Paddings in optax's
            form also work: shape `(batch, time)`, with 0 in the sequence and 1 after its end.
        labels: Class numbers, of shape `(batch, length)`. Entries after a sequence's end are
            ignored.
        label_lengths: The number of labels of each sequence, of shape `(batch,)`, or paddings of
            shape `(batch, length)`.
        blank: The class that stands for no label.
        reduction: `"mean"` or `"sum"` over the sequences, or `"none"` for the loss of each.

    Returns:
        A scalar, or with `"none"` a tensor of shape `(batch,)`.

    Raises:
        IndexError: If a label or `blank` is not one of the classes.
        ValueError: If a length is out of range, a label is the blank, or a sequence has too few
            frames. It needs a frame for each label, and one more between equal neighbours. Plain
            `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> round(lj.ctc_loss(np.zeros((1, 2, 2)), [2], [[1]], [1]).item(), 4)
        0.2877
    """
    if logits.ndim != 3 or labels.ndim != 2 or len(labels) != len(logits):
        raise ShapeError("logits must be (batch, time, classes) and labels (batch, length).")
    if not 0 <= blank < logits.shape[2]:
        raise IndexError(f"blank {blank} is not among the {logits.shape[2]} classes.")
    frames, has_frames = _real_positions(lengths, logits.shape[:2], "lengths")
    real, has_labels = _real_positions(label_lengths, labels.shape, "label_lengths")
    labels, known = check_index(
        jnp.where(real, labels, blank), logits.shape[2], "ctc_loss", "label"
    )
    known &= require(~real | (labels != blank), "ctc_loss", f"a label is the blank, {blank}.")
    repeats = (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    fits = require(
        real.sum(1) + repeats <= frames.sum(1),
        "ctc_loss",
        "a sequence has too few frames. It needs one for each label, and one more for a blank "
        "between equal neighbours.",
    )
    logits = jnp.where(frames[..., None], as_logits(logits, "ctc_loss"), 0)
    scores = scale_rows(RowScaling(log_probabilities, (2,)), logits)
    each = -log_likelihoods(blank, scores, frames, labels, real.sum(1))
    return reduced(poison(each, has_frames & has_labels & known.all(1) & fits), reduction)


def _real_positions(given: Array, shape: tuple[int, ...], name: str) -> tuple[Array, Array]:
    """Turns lengths or paddings into a mask of the real positions, and checks each row.

    The second result says which rows are valid, to pass to `poison`.
    """
    if given.shape not in (shape, shape[:1]) or given.dtype == bool:
        raise ShapeError(
            f"{name} must be {shape[:1]}, or paddings {shape} of ones and zeros. If you have a "
            "mask of the real positions, pass mask.sum(-1)."
        )
    counts = (given == 0).sum(1) if given.ndim == 2 else given
    real = jnp.arange(shape[1])[None] < counts[:, None]
    is_valid = (given == ~real).all(1) if given.ndim == 2 else real.sum(1) == given
    complaint = (
        f"{name} must be whole numbers from 0 to {shape[1]}, or paddings that are 0 within each "
        "sequence and 1 after the end."
    )
    return real, require(is_valid, "ctc_loss", complaint)
