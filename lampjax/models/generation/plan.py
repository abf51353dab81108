"""Turns a model's logits into next tokens: penalties, forced and banned tokens, and stops."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lampjax.core.errors import ShapeError
from lampjax.core.storage import unwrap
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.outline import outline_of
from lampjax.core.tracing.visitor import replay
from lampjax.models.generation.rules import Rules
from lampjax.models.generation.search import Beams, Sampling, Texts, where_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked options. It is a pytree, so changing a number needs no new compilation."""

    search: Sampling | Beams
    stop_ids: Any
    #: The sequences of more than one token that end a text.
    stop_sequences: tuple[Any, ...]
    repetition_penalty: Array | float | None
    #: The minimum number of new tokens, and the minimum length including the prompt, before a text
    #: may stop. `min_new_tokens` takes precedence.
    min_new_tokens: int | None
    min_length: int | None
    #: The caller's logits processor. `for_room` turns it into a pytree, so `jit` can take it.
    process: Callable[[Array, Array], Any] | None
    no_repeat_ngram_size: int = dataclasses.field(metadata={"static": True})

    def for_room(self, vocabulary: int, room: int, dtype: DTypeLike) -> "Plan":
        """The plan as an argument of a `jit`: `process` is traced for `room` tokens and `dtype`."""
        if self.process is None:
            return self
        logits = jax.ShapeDtypeStruct((vocabulary,), dtype)
        tokens = jax.ShapeDtypeStruct((room,), jnp.int32)
        return dataclasses.replace(self, process=_as_pytree(self.process, logits, tokens))

    def extended(self, rules: Rules, texts: Texts, logits: Array) -> tuple[Texts, Array | None]:
        """Adds a token to each running text. For beams, also returns each row's parent row."""
        log_totals = jax.nn.logsumexp(logits, 1, keepdims=True)
        log_probs = logits - log_totals
        scores = self._adjusted(rules, texts, self.search.scores(logits, log_probs))
        stops = functools.partial(self._has_stopped, texts)
        after, parents = self.search.extended(texts, scores, log_probs, stops)
        # A text fails if its best score is not finite. The maximum is over all its beams, so one
        # beam may have only scores of -inf, provided that another beam can continue.
        tops = jnp.where(jnp.isnan(scores), jnp.inf, scores).max(1, keepdims=True)
        tops = jnp.where(jnp.isfinite(log_totals), tops, jnp.inf).reshape(len(texts.count), -1)
        has_failed = after.has_failed | ~jnp.isfinite(tops.max(1))
        after = after._replace(has_failed=has_failed, is_running=after.is_running & ~has_failed)
        return where_rows(texts.is_running, after, texts), parents

    def _adjusted(self, rules: Rules, texts: Texts, scores: Array) -> Array:
        """The scores (rows, vocabulary) after every rule, applied in the order of transformers."""
        tokens = self.search.rows(texts)

        def for_rows(x: Array) -> Array:
            return x.repeat(self.search.width)[:, None]

        if (penalty := self.repetition_penalty) is not None:
            penalised = jnp.where(scores < 0, scores * penalty, scores / penalty)
            scores = jnp.where(_marked(scores, tokens, tokens >= 0), penalised, scores)
        if 0 < self.no_repeat_ngram_size < tokens.shape[1]:
            repeats = _would_repeat(tokens, self.no_repeat_ngram_size)
            scores = jnp.where(_marked(scores, *repeats), -jnp.inf, scores)
        if (is_short := self._is_too_short(texts)) is not None:
            is_stop = jnp.isin(jnp.arange(scores.shape[1]), self.stop_ids)[None]
            scores = jnp.where(for_rows(is_short) & is_stop, -jnp.inf, scores)
        facts = texts.count, texts.count + 1 == texts.limit, texts.prompt_length == 1
        scores = rules.applied(scores, *map(for_rows, facts))
        return scores if self.process is None else jax.vmap(self.process)(scores, tokens)

    def _is_too_short(self, texts: Texts) -> Array | None:
        if self.min_new_tokens is not None:
            return texts.count < self.min_new_tokens
        if self.min_length is not None:
            return texts.prompt_length + texts.count < self.min_length
        return None

    def _has_stopped(self, before: Texts, tokens: Array) -> Array:
        """Whether each text in `tokens` (slots, ..., room) has just reached a stop.

        `before` is the state before the last token was added.
        """

        def for_slots(x: Array) -> Array:
            return jnp.expand_dims(x, range(1, tokens.ndim - 1))

        has_stopped, is_short = jnp.isin(tokens[..., -1], self.stop_ids), self._is_too_short(before)
        for sequence in self.stop_sequences:
            if len(sequence) <= tokens.shape[-1]:
                last = tokens[..., -len(sequence) :]
                matches = (last == jnp.broadcast_to(sequence, last.shape)).all(-1)
                counts = before.count + 1 >= len(sequence)  # A stop can't begin in the prompt.
                has_stopped |= matches & for_slots(
                    counts if is_short is None else counts & ~is_short
                )
        return has_stopped


def _marked(scores: Array, tokens: Array, counts: Array) -> Array:
    """A mask in the shape of `scores`, true at each row's `tokens` for which `counts` is true."""
    vocabulary = scores.shape[1]
    places = jnp.arange(len(scores))[:, None], jnp.clip(tokens, 0, vocabulary - 1)
    return jnp.zeros(scores.shape, bool).at[places].max(counts & (tokens < vocabulary))


def _would_repeat(tokens: Array, size: int) -> tuple[Array, Array]:
    """The last token of each n-gram of the text, and whether adding it would repeat the n-gram."""
    runs = tokens.shape[1] - size + 1
    matches = tokens[:, :runs] >= 0
    for i in range(size - 1):
        matches &= tokens[:, i : i + runs] == tokens[:, runs + i, None]
    return tokens[:, size - 1 :], matches


class _TracedFunction:
    """A traced function that compares equal to any other that computes the same thing."""

    def __init__(self, program: jaxprs.Program) -> None:
        self._program, self._key = program, outline_of(program).key

    def __call__(self, *args: Any) -> Any:
        return replay(self._program, jax.tree.leaves(args))[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TracedFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _as_pytree(
    process: Callable[..., Any], logits: jax.ShapeDtypeStruct, tokens: jax.ShapeDtypeStruct
) -> jax.tree_util.Partial:
    """Traces `process` now, and returns a pytree whose leaves are the arrays that it closes over.

    So a new lambda, or new values in those arrays, need no compilation, and are never stale.
    """

    def checked(logits: Array, tokens: Array) -> Array:
        result = unwrap(process(logits, tokens))
        if (shape := getattr(result, "shape", None)) != logits.shape:
            raise ShapeError(
                f"process gets one text's logits, of shape {logits.shape}, and must return new "
                f"ones of that shape, but gave {result if shape is None else shape}."
            )
        if result.dtype == bool:
            raise TypeError(
                "process must return logits, but gave booleans. To allow only some tokens, return "
                "jnp.where(allowed, logits, -jnp.inf)."
            )
        return jnp.asarray(result, logits.dtype)

    jaxpr, arrays = jaxprs.opened(jax.make_jaxpr(checked)(logits, tokens))
    program = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))(arrays, logits, tokens)
    return jax.tree_util.Partial(_TracedFunction(program), arrays)
