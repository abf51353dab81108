"""Two ways to choose tokens. Each is a pytree of its options, so new numbers compile nothing."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Progress(NamedTuple):
    #: (batch, room): each prompt's result so far, whose last token is repeated to the end.
    tokens: Array
    done: Array
    #: For beams: the tokens (batch, beams, room) and summed log-probabilities of those that go on,
    #: and the scores of the best that have ended.
    beams: tuple[Array, Array, Array] | None = None


class Choice(NamedTuple):
    progress: Progress
    #: For each row of the next step, its token, and the row that it continues if not its own.
    tokens: Array
    parents: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """One token for each prompt: drawn with the key, or without one the likeliest."""

    stop_ids: Array
    key: Array | None
    temperature: Array | float
    top_p: Array | float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    width = 1

    def start(self, batch: int, room: int, dtype: jnp.dtype) -> Progress:
        return Progress(jnp.zeros((batch, room), int), jnp.zeros(batch, bool))

    def scores(self, logits: Array) -> Array:
        return logits

    def choose(self, progress: Progress, scores: Array, step: Array, is_last: Array) -> Choice:
        token = scores.argmax(-1) if self.key is None else self._drawn(scores, self.key, step)
        token = jnp.where(progress.done, progress.tokens[:, -1], token)
        done = jnp.isin(token, self.stop_ids)
        return Choice(Progress(_written(progress.tokens, token, step), done), token)

    def _drawn(self, logits: Array, key: Array, step: Array) -> Array:
        logits, tokens = (logits, None) if self.top_k is None else lax.top_k(logits, self.top_k)
        if self.top_p is not None:
            gaps = logits - logits.max(-1, keepdims=True)
            chances = jax.nn.softmax(gaps / jnp.maximum(self.temperature, 1e-30)).astype("float32")
            logits = jnp.where(_in_nucleus(chances, self.top_p), logits, -jnp.inf)
        noise = jax.random.gumbel(jax.random.fold_in(key, step), logits.shape, logits.dtype)
        # Scaling the noise rather than dividing the logits keeps a temperature of 0 well defined.
        drawn = (logits + self.temperature * noise).argmax(-1)
        return drawn if tokens is None else _taken(tokens, drawn[:, None])[:, 0].astype(int)


def _in_nucleus(chances: Array, share: Array | float) -> Array:
    """Whether each is among the fewest, likeliest tokens that hold `share` of the probability.

    Positive floats are ordered as their bits are, so the least of them is found a bit at a time,
    which is several times faster than a sort.
    """
    bits = chances.view(jnp.int32)

    def raised(i: Array, least: Array) -> Array:
        higher = least | (1 << (29 - i)).astype(jnp.int32)
        held = jnp.where(bits >= higher, chances, 0).sum(-1, keepdims=True)
        return jnp.where(held >= share, higher, least)

    return bits >= lax.fori_loop(0, 30, raised, jnp.zeros((len(bits), 1), jnp.int32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Beams:
    """The `width` likeliest continuations go on, and ended ones are ranked by mean log-probability.

    A search is over when the best that goes on would, if it ended now, beat none of the `width`
    best that have ended.
    """

    stop_ids: Array
    #: The power of the length that a sum is divided by.
    length_penalty: Array | float
    width: int = dataclasses.field(metadata={"static": True})

    def start(self, batch: int, room: int, dtype: jnp.dtype) -> Progress:
        none = jnp.full((batch, self.width), -jnp.inf, dtype)
        beams = jnp.zeros((batch, self.width, room), int), none.at[:, 0].set(0), none
        return Progress(jnp.zeros((batch, room), int), jnp.zeros(batch, bool), beams)

    def scores(self, logits: Array) -> Array:
        return jax.nn.log_softmax(logits)

    def choose(self, progress: Progress, scores: Array, step: Array, is_last: Array) -> Choice:
        assert progress.beams is not None
        (running, sums, ended), vocabulary = progress.beams, scores.shape[1]
        batch, divisor = len(sums), (step + 1).astype(sums.dtype) ** self.length_penalty
        every = (scores + sums.reshape(-1, 1)).reshape(batch, -1)
        # So many that `width` go on even if every stop token of every beam is among them.
        sums, places = lax.top_k(every, min(1 + len(self.stop_ids), vocabulary) * self.width)
        parents, tokens = jnp.divmod(places.astype(int), vocabulary)
        candidates = _written(_taken(running, parents), tokens, step)
        ends = jnp.isin(tokens, self.stop_ids) | is_last

        counts = ends & ~progress.done[:, None]
        ending = jnp.where(counts, sums / divisor, -jnp.inf)[:, : self.width]
        is_best = ending.max(1) > ended[:, 0]
        best = _taken(candidates, ending.argmax(1, keepdims=True))[:, 0]
        result = jnp.where(is_best[:, None], best, progress.tokens)
        ended = lax.top_k(jnp.concatenate([ended, ending], 1), self.width)[0]

        sums, kept = lax.top_k(jnp.where(ends, -jnp.inf, sums), self.width)
        done = progress.done | ~(sums[:, 0] / divisor > ended[:, -1])
        rows = _taken(parents, kept) + self.width * jnp.arange(batch)[:, None]
        progress = Progress(result, done, (_taken(candidates, kept), sums, ended))
        return Choice(progress, _taken(tokens, kept).ravel(), rows.ravel())


def _written(tokens: Array, new: Array, step: Array) -> Array:
    places = lax.broadcasted_iota(int, tokens.shape, tokens.ndim - 1)
    return jnp.where(places >= step, new[..., None], tokens)


def _taken(x: Array, places: Array) -> Array:
    """x[row, places[row]] for each row."""
    return jnp.take_along_axis(x, jnp.expand_dims(places, range(2, x.ndim)), 1)
