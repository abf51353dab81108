"""The forward algorithm of connectionist temporal classification, by Graves et al. (2006)."""

import functools

import jax.numpy as jnp
from jax import Array, lax

#: A finite substitute for log(0). A true -inf would make the gradients NaN.
_LOG_ZERO = -1e30


def log_likelihoods(
    blank: int, scores: Array, frames: Array, labels: Array, counts: Array
) -> Array:
    """The log-probability of each sequence's labels, summed over all alignments.

    An alignment is a path through the states blank, first label, blank, second label, and so on. It
    may skip a blank only between labels that differ, and it ends in the last label or in the blank
    after that. `frames` masks the padding of `scores`, and `counts` has each sequence's number of
    labels.
    """
    states = jnp.full((len(labels), 2 * labels.shape[1] + 1), blank).at[:, 1::2].set(labels)
    emitted = jnp.take_along_axis(scores, states[:, None], 2, mode="promise_in_bounds")

    def shifted(x: Array, steps: int, fill: float) -> Array:
        return lax.pad(x, jnp.array(fill, x.dtype), ((0, 0, 0), (steps, -steps, 0)))

    skips = states != shifted(states, 2, blank)

    def step(log_probs: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        skipping = jnp.where(skips, shifted(log_probs, 2, _LOG_ZERO), _LOG_ZERO)
        reached = _logsumexp(log_probs, shifted(log_probs, 1, _LOG_ZERO), skipping) + now[0]
        return jnp.where(now[1][:, None], jnp.maximum(reached, _LOG_ZERO), log_probs), None

    state_numbers = jnp.arange(states.shape[1])[None]
    start = jnp.full_like(scores, _LOG_ZERO, shape=states.shape).at[:, 0].set(0)
    end = lax.scan(step, start, (emitted.swapaxes(0, 1), frames.T))[0]
    is_last = state_numbers == 2 * counts[:, None]
    total = jnp.where(is_last, _logsumexp(end, shifted(end, 1, _LOG_ZERO)), 0).sum(1)
    return jnp.where(total < _LOG_ZERO / 2, -jnp.inf, total)


def _logsumexp(*logs: Array) -> Array:
    top = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
    return top + jnp.log(sum(jnp.exp(x - top) for x in logs))
