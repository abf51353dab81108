"""The texts that are being generated, and two ways to extend them: `Sampling` and `Beams`.

Both are pytrees of their options, so changing a number needs no new compilation.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.types import PyTree

#: Takes texts (..., room), and says whether each has just reached a stop token or sequence.
Stops: TypeAlias = Callable[[Array], Array]


class Texts(NamedTuple):
    """The state of generation on the device. The first axis of every array is the slots."""

    #: The sample's index within the call. It is folded into the key for the sample's random draws.
    number: Any
    #: (slots, room): the prompt and the new tokens, ending at the last column, with -1 before them.
    tokens: Any
    #: The model's log-probability of each new token, laid out like `tokens`.
    log_probs: Any
    #: The length of the prompt, the number of new tokens, and the limit on new tokens.
    prompt_length: Any
    count: Any
    limit: Any
    #: The `count` at which the cache is full. The text must then move to a larger cache.
    capacity: Any
    is_running: Any
    #: Whether the text reached a stop token or sequence, and whether no token could be chosen.
    has_stopped: Any
    has_failed: Any
    #: The live beams of a beam search. `tokens` is then the best text that has ended.
    beams: "BeamState | None" = None


class BeamState(NamedTuple):
    #: (slots, beams, room), laid out as in `Texts`.
    tokens: Any
    log_probs: Any
    #: (slots, beams): the summed scores of the live beams, and the scores of the best ended texts.
    sums: Any
    ended: Any
    #: The number of new tokens in the best ended text.
    best_count: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """Chooses one token for each text: a random draw with the key, or without one the likeliest."""

    key: Array | None = None
    temperature: Array | float = 1.0
    top_p: Array | float | None = None
    min_p: Array | float | None = None
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})
    #: How many rows of the cache a text takes.
    width = 1

    def started(self, texts: Texts) -> Texts:
        return texts

    def rows(self, texts: Texts) -> Array:
        """The tokens of each row of the cache."""
        return texts.tokens

    def scores(self, logits: Array, log_probs: Array) -> Array:
        return logits

    def extended(
        self, texts: Texts, scores: Array, log_probs: Array, stops: Stops
    ) -> tuple[Texts, Array | None]:
        """The texts with one more token, and each row's parent row, or None if no rows move."""
        token = jax.vmap(_likeliest)(scores)
        if self.key is not None:
            drawn = jax.vmap(self._drawn)(scores, texts.number, texts.count)
            token = jnp.where(self.temperature == 0, token, drawn)
        tokens, count = _appended(texts.tokens, token), texts.count + 1
        has_stopped = stops(tokens)
        return texts._replace(
            tokens=tokens,
            log_probs=_appended(texts.log_probs, _taken(log_probs, token[:, None])[:, 0]),
            count=count,
            is_running=~has_stopped & (count < texts.capacity),
            has_stopped=has_stopped,
        ), None

    def _drawn(self, scores: Array, number: Array, count: Array) -> Array:
        assert self.key is not None
        scores, tokens = (scores, None) if self.top_k is None else lax.top_k(scores, self.top_k)
        scores = (scores - scores.max()) / jnp.maximum(self.temperature, 1e-30)
        if self.top_p is not None:
            probs = jax.nn.softmax(scores).astype("float32")
            scores = jnp.where(_in_nucleus(probs, self.top_p), scores, -jnp.inf)
        if self.min_p is not None:
            scores = jnp.where(jnp.exp(scores) >= self.min_p, scores, -jnp.inf)
        drawn = _categorical(
            jax.random.fold_in(jax.random.fold_in(self.key, number), count), scores
        )
        return drawn if tokens is None else tokens[drawn]


def _in_blocks(scores: Array) -> Array:
    """Reshapes a vector into a roughly square matrix, padding the end with -inf."""
    size = 1 << math.ceil(math.log2(len(scores)) / 2)
    return jnp.pad(scores, (0, -len(scores) % size), constant_values=-jnp.inf).reshape(-1, size)


def _likeliest(scores: Array) -> Array:
    """`argmax`, in two stages. On a CPU, `max` is vectorised and `argmax` is not."""
    blocks = _in_blocks(scores)
    block = blocks.max(1).argmax()
    return block * blocks.shape[1] + blocks[block].argmax()


def _categorical(key: Array, scores: Array) -> Array:
    """Draws from `softmax(scores)`, where the top score is 0: first a block, then a token in it.

    That takes a few hundred random numbers, instead of one for each token. Unlike a search through
    the cumulative sum, it seldom picks another token when the scores are rounded differently.
    """
    blocks = _in_blocks(scores)
    size = blocks.shape[1]
    noise = jax.random.gumbel(key, (len(blocks) + size,), scores.dtype)
    block = (jnp.log(jnp.exp(blocks).sum(1)) + noise[size:]).argmax()
    return block * size + (blocks[block] + noise[:size]).argmax()


def _in_nucleus(probs: Array, share: Array | float) -> Array:
    """Top-p: a mask of the fewest, likeliest tokens that hold `share` of the probability.

    Positive floats sort in the same order as their bits. So the smallest probability to keep is
    found one bit at a time, which is several times faster than a sort.
    """
    bits = probs.view(jnp.int32)

    def raised(i: Array, least: Array) -> Array:
        higher = least | (1 << (29 - i)).astype(jnp.int32)
        return jnp.where(jnp.where(bits >= higher, probs, 0).sum() >= share, higher, least)

    return bits >= lax.fori_loop(0, 30, raised, jnp.int32(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Beams:
    """Beam search: keeps the `width` likeliest continuations, and ranks ended texts by score.

    It has the same methods as `Sampling`.
    """

    #: An ended text's score is its summed log-probability divided by `length ** length_penalty`.
    length_penalty: Array | float
    width: int = dataclasses.field(metadata={"static": True})
    #: How many stop tokens and stop sequences there are.
    stop_count: int = dataclasses.field(metadata={"static": True})
    #: When the search ends, as in transformers.
    #: - False: when the best live beam, if it ended now, would beat none of the `width` best ended
    #:   texts.
    #: - "never": when that beam could not beat them at any length.
    #: - True: as for False, or as soon as `width` texts have ended.
    early_stopping: bool | str = dataclasses.field(metadata={"static": True})

    def started(self, texts: Texts) -> Texts:
        none = jnp.full((len(texts.tokens), self.width), -jnp.inf, texts.log_probs.dtype)
        tokens, log_probs = (
            x[:, None].repeat(self.width, 1) for x in (texts.tokens, texts.log_probs)
        )
        return texts._replace(
            beams=BeamState(tokens, log_probs, none.at[:, 0].set(0), none, texts.count)
        )

    def rows(self, texts: Texts) -> Array:
        assert texts.beams is not None
        return lax.collapse(texts.beams.tokens, 0, 2)

    def scores(self, logits: Array, log_probs: Array) -> Array:
        return log_probs

    def extended(
        self, texts: Texts, scores: Array, log_probs: Array, stops: Stops
    ) -> tuple[Texts, Array | None]:
        assert texts.beams is not None
        beams, (slots, vocabulary) = texts.beams, (len(texts.tokens), scores.shape[1])
        every = (scores + beams.sums.reshape(-1, 1)).reshape(slots, -1)
        # Take enough candidates that `width` beams remain even if every beam's stop tokens are
        # among the candidates.
        sums, places = lax.top_k(every, min(1 + self.stop_count, vocabulary) * self.width)
        parents, token = jnp.divmod(places, vocabulary)
        tokens = _appended(_taken(beams.tokens, parents), token)
        own = _taken(log_probs.reshape(slots, -1), places)
        log_probs, count = _appended(_taken(beams.log_probs, parents), own), texts.count + 1
        has_stopped = stops(tokens)
        ends = has_stopped | (count == texts.limit)[:, None]

        ending = jnp.where(ends, self._ranking(sums, count), -jnp.inf)[:, : self.width]
        best, is_better = ending.argmax(1, keepdims=True), ending.max(1) > beams.ended[:, 0]
        result = where_rows(
            is_better,
            (*(_taken(x, best)[:, 0] for x in (tokens, log_probs, has_stopped)), count),
            (texts.tokens, texts.log_probs, texts.has_stopped, beams.best_count),
        )
        ended = lax.top_k(jnp.concatenate([beams.ended, ending], 1), self.width)[0]

        sums, kept = lax.top_k(jnp.where(ends, -jnp.inf, sums), self.width)
        is_running = self._may_improve(sums, ended, count, texts.limit)
        rows = _taken(parents, kept) + self.width * jnp.arange(slots)[:, None]
        return texts._replace(
            tokens=result[0],
            log_probs=result[1],
            has_stopped=result[2],
            count=jnp.where(is_running, count, result[3]),
            is_running=is_running,
            has_failed=~is_running & (result[3] == 0),
            beams=BeamState(_taken(tokens, kept), _taken(log_probs, kept), sums, ended, result[3]),
        ), rows.ravel()

    def _ranking(self, sums: Array, count: Array) -> Array:
        return sums / count[:, None].astype(sums.dtype) ** self.length_penalty

    def _may_improve(self, sums: Array, ended: Array, count: Array, limit: Array) -> Array:
        if self.early_stopping == "never":
            count = jnp.where(self.length_penalty > 0, limit, count)
        may_improve = self._ranking(sums, count)[:, 0] > ended[:, -1]
        return (
            may_improve & (ended[:, -1] == -jnp.inf) if self.early_stopping is True else may_improve
        )


def where_rows(chosen: Array, first: PyTree, second: PyTree) -> PyTree:
    """For two pytrees, the `chosen` rows of the first and the other rows of the second."""

    def either(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(chosen, range(1, a.ndim)), a, b)

    return jax.tree.map(either, first, second)


def _appended(x: Array, new: Array) -> Array:
    return jnp.concatenate([x[..., 1:], new[..., None].astype(x.dtype)], -1)


def _taken(x: Array, places: Array) -> Array:
    """x[row, places[row]] for each row."""
    return jnp.take_along_axis(x, jnp.expand_dims(places, range(2, x.ndim)), 1)
