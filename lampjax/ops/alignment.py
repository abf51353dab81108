"""Connectionist temporal classification, by the forward algorithm of Graves et al. (2006)."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Reals, op
from lampjax.kernels.reference.rowwise import log_probabilities
from lampjax.ops.checks import as_logits, require
from lampjax.ops.regression import reduced

#: The log of the chance of what cannot happen. At -inf, gradients would be NaN.
_NEVER = -1e30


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
    each = -_log_likelihoods(log_probabilities(logits, (2,)), frames, labels, real.sum(1), blank)
    return reduced(poison(each, has_frames & has_labels & known.all(1) & fits), reduction)


def _log_likelihoods(
    scores: Array, frames: Array, labels: Array, counts: Array, blank: int
) -> Array:
    """A path's states are a blank, the first label, a blank and so on. It skips a blank only
    between labels that differ, and ends in the last label or the blank after it."""
    states = jnp.full((len(labels), 2 * labels.shape[1] + 1), blank).at[:, 1::2].set(labels)
    emitted = jnp.take_along_axis(scores, states[:, None], 2, mode="promise_in_bounds")

    def before(x: Array, steps: int, fill: float) -> Array:
        return lax.pad(x, jnp.array(fill, x.dtype), ((0, 0, 0), (steps, -steps, 0)))

    skips = states != before(states, 2, blank)

    def step(chances: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        skipping = jnp.where(skips, before(chances, 2, _NEVER), _NEVER)
        reached = _log_of_sum(chances, before(chances, 1, _NEVER), skipping) + now[0]
        return jnp.where(now[1][:, None], jnp.maximum(reached, _NEVER), chances), None

    places = jnp.arange(states.shape[1])[None]
    start = jnp.full_like(scores, _NEVER, shape=states.shape).at[:, 0].set(0)
    end = lax.scan(step, start, (emitted.swapaxes(0, 1), frames.T))[0]
    is_last = places == 2 * counts[:, None]
    total = jnp.where(is_last, _log_of_sum(end, before(end, 1, _NEVER)), 0).sum(1)
    return jnp.where(total < _NEVER / 2, -jnp.inf, total)


def _log_of_sum(*logs: Array) -> Array:
    top = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
    return top + jnp.log(sum(jnp.exp(x - top) for x in logs))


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
