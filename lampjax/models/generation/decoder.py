"""`Decoder` and `EncoderDecoder`: the base classes that give a model its generation methods."""

import abc
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import DTypeLike

from lampjax.core.errors import ShapeError
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.tuning import is_outside_transforms
from lampjax.core.types import PyTree
from lampjax.models.generation import programs
from lampjax.models.generation.engine import EncoderInputs, Engine
from lampjax.models.generation.options import GenerationOptions, planned
from lampjax.models.generation.plan import Plan
from lampjax.models.generation.prompts import Prompts, as_prompts, on_host
from lampjax.models.generation.rules import Rules
from lampjax.models.generation.samples import Completion, Sample
from lampjax.models.generation.sizes import power_of_two, usual_size
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.train.progress import ProgressBar, Status, progress_bar
from lampjax.variable import Variable

#: `complete` shows its progress once it has run for this many seconds.
_PROGRESS_DELAY = 2.0


class Decoder(Module):
    """The base class of models that generate tokens.

    A subclass sets `vocabulary` and defines `init_cache` and `decode`. It then gains `generate`,
    `stream` and `complete`.

    Attributes:
        vocabulary: How many tokens the logits cover.
        max_length: The most tokens that a text may have, prompt included, or None for no limit.
        rules: The checkpoint's end tokens, its forced and suppressed tokens, and its default
            options.
        reads_in_pieces: Whether a prompt may be read a piece at a time. Set it to False if that
            would give other logits than reading the prompt at once.
    """

    vocabulary: int
    max_length: int | None = None
    rules = Rules()
    reads_in_pieces = True

    @abc.abstractmethod
    def init_cache(self, batch: int, length: int, dtype: DTypeLike) -> PyTree:
        """Makes an empty cache. A subclass must define this.

        Args:
            batch: How many texts the cache is for.
            length: How many tokens of each text it has room for.
            dtype: The dtype of the model's weights.

        Returns:
            A pytree in which each array is a scalar, or has the batch as its first axis.
        """

    @abc.abstractmethod
    def decode(self, *args: Any, **kwargs: Any) -> tuple[Variable, PyTree]:
        """Reads the next tokens of each text. A subclass must define this.

        Args:
            *args: `params`, the ids `(batch, time)`, and the cache. An encoder-decoder also gets
                its context.
            **kwargs: `mask`, in the shape of the ids. It is false for padding, which comes before a
                prompt and must change no result.

        Returns:
            The logits `(batch, time, vocabulary)`, and the new cache.
        """

    def first_cache(self, batch: int, length: int, dtype: DTypeLike) -> PyTree:
        """Makes the empty cache in the form that `next_logits` takes. Generation calls this.

        Args:
            batch: How many texts the cache is for.
            length: How many tokens of each text it has room for.
            dtype: The dtype of the model's weights.

        Returns:
            By default, the result of `init_cache`.
        """
        return self.init_cache(batch, length, dtype)

    def next_logits(
        self, params: Params, ids: TensorLike, cache: PyTree, *context: PyTree, mask: TensorLike
    ) -> tuple[Variable, PyTree]:
        """Runs `decode`, and keeps the logits of the last position. Generation calls this.

        A model with a large output layer overrides it, so as not to compute the other logits.

        Args:
            params: The model's weights.
            ids: The next tokens, `(batch, time)`.
            cache: The result of `first_cache` or of an earlier call.
            *context: For an encoder-decoder, the result of its `context`.
            mask: In the shape of `ids`, false for padding.

        Returns:
            The logits `(batch, vocabulary)`, and the new cache.
        """
        logits, cache = self.decode(params, ids, cache, *context, mask=mask)
        return logits[:, -1], cache

    def input_vocabulary(self) -> int | None:
        """Says which ids a prompt may hold, so that generation can refuse a wrong one early.

        Returns:
            The number of valid ids, or None if that is not known.
        """
        return None

    def generate(
        self,
        params: Params,
        ids: Any,
        max_new_tokens: int,
        *,
        mask: TensorLike | None = None,
        decoder_ids: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> Any:
        """Continues one prompt or a batch of prompts. It also works inside `jit`.

        Args:
            params: The model's weights.
            ids: Token ids `(..., time)`, or a list of prompts of different lengths. For an
                encoder-decoder this is the source.
            max_new_tokens: How many tokens to add. A text that stops early repeats its last token
                to the end.
            mask: For padded `ids`, true or 1 for each real token. The padding may be on either
                side.
            decoder_ids: For an encoder-decoder, the first tokens of the result, in place of its
                start tokens.
            **options: Any of the
                [`GenerationOptions`][lj.models.GenerationOptions], such as `key` to sample. With
                none, the likeliest token is taken each time.

        Returns:
            The prompts followed by the new tokens, `(..., time + max_new_tokens)`. Prompts of
            different lengths give a list of Variables.

        Raises:
            ShapeError: If a prompt is empty, or would outgrow `max_length`.
            IndexError: If an id is not in the vocabulary.
            NonFiniteError: If the logits are NaN or infinite. Inside `jit`, the new tokens are
                negative instead.

        Examples:
            >>> model = lj.models.Llama(vocabulary=16, dim=8, layers=1, heads=2, hidden=8)
            >>> model.generate(model.init(jax.random.key(0)), [1, 2, 3], 4).shape
            (7,)
        """
        count = at_least("max_new_tokens", max_new_tokens, 0)
        plan = planned(self.vocabulary, self.rules, options)
        prompts, sources = self._prompts(ids, mask, decoder_ids)
        if not len(prompts.ids):
            return prompts.followed_by(np.zeros((0, count), np.int32))
        if not is_outside_transforms():
            return self._generate_in_one_program(params, plan, prompts, sources, count)
        opens = sources is not None and sources.opens  # Only the engine finds the first tokens.
        samples = self._samples(prompts, max(count, int(opens)))
        for _ in Engine(self, params, plan, samples, sources).run(usual_size(len(samples))):
            pass
        if opens:
            prompts = prompts._replace(ids=np.stack([x.prompt for x in samples]))
        return prompts.followed_by(np.stack([x.repeating_last(np.arange(count)) for x in samples]))

    def stream(
        self,
        params: Params,
        ids: Any,
        max_new_tokens: int,
        *,
        mask: TensorLike | None = None,
        decoder_ids: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[Any]:
        """Gives the new tokens of `generate` one at a time, as they are chosen.

        The iterator ends once every text has stopped. A chat can pass its whole history at each
        turn, since only what is new is read.

        Args:
            params: The model's weights.
            ids: Token ids `(..., time)`, or a list of prompts of different lengths. For an
                encoder-decoder this is the source.
            max_new_tokens: The most tokens to add.
            mask: For padded `ids`, true or 1 for each real token.
            decoder_ids: For an encoder-decoder, the first tokens of the result, in place of its
                start tokens.
            **options: Any of the
                [`GenerationOptions`][lj.models.GenerationOptions] but `beams`.

        Returns:
            An iterator of ints for one prompt. For a batch, it gives NumPy arrays with a token for
            each text.

        Raises:
            TypeError: Inside `jit`, `grad` or `vmap`. The other errors are those of `generate`.

        Examples:
            >>> model = lj.models.Llama(vocabulary=16, dim=8, layers=1, heads=2, hidden=8)
            >>> len(list(model.stream(model.init(jax.random.key(0)), [1, 2, 3], 4)))
            4
        """
        _check_outside_transforms("stream")
        if options.get("beams") not in (None, 1):
            raise TypeError("stream cannot search with beams, which choose their text at the end.")
        count = at_least("max_new_tokens", max_new_tokens, 0)
        plan = planned(self.vocabulary, self.rules, options | {"beams": 1})
        prompts, sources = self._prompts(ids, mask, decoder_ids)
        engine = Engine(self, params, plan, self._samples(prompts, count), sources)
        return (x.reshape(prompts.batch) if prompts.batch else int(x[0]) for x in _columns(engine))

    def complete(
        self,
        params: Params,
        prompts: Any,
        max_new_tokens: int | Sequence[int],
        *,
        n: int = 1,
        slots: int = 32,
        progress: bool = True,
        mask: TensorLike | None = None,
        decoder_ids: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]:
        """Completes any number of prompts, and gives the log-probabilities of the new tokens.

        A text that ends gives its slot to the next prompt. If Ctrl-C or an error ends the work, the
        exception's `results` holds what was finished, with None for the rest.

        Args:
            params: The model's weights.
            prompts: A list of prompts, each a list of token ids, or an array `(prompts, time)`. For
                an encoder-decoder these are the sources.
            max_new_tokens: The most tokens to add: one number, or one for each prompt.
            n: How many samples to draw for each prompt. More than one needs a `key`.
            slots: How many texts run at once. The cache's memory grows with it.
            progress: Whether a long call shows a progress bar.
            mask: For padded `prompts`, true or 1 for each real token.
            decoder_ids: For an encoder-decoder, the decoder's first tokens, in place of its start
                tokens.
            **options: Any of the
                [`GenerationOptions`][lj.models.GenerationOptions], such as `key` to sample.

        Returns:
            `n` results for the first prompt, then `n` for the second, and so on.

        Raises:
            ShapeError: Before any work, if a prompt is empty or would outgrow `max_length`. The
                message has the prompt's number.
            TypeError: Inside `jit`, `grad` or `vmap`. The other errors are those of `generate`.

        Examples:
            >>> model = lj.models.Llama(vocabulary=16, dim=8, layers=1, heads=2, hidden=8)
            >>> params, key = model.init(jax.random.key(0)), jax.random.key(1)
            >>> [len(x.tokens) for x in model.complete(params, [[1, 2], [3]], [4, 6], n=2, key=key)]
            [4, 4, 6, 6]
        """
        _check_outside_transforms("complete")
        n, slots = at_least("n", n, 1), at_least("slots", slots, 1)
        plan = planned(self.vocabulary, self.rules, options)
        if n > 1 and options.get("key") is None:
            raise ValueError(
                f"n={n} would give the same text {n} times. To sample, pass "
                "key=jax.random.key(...)."
            )
        if isinstance(prompts, list | tuple) and not prompts:
            return []
        given, sources = self._prompts(prompts, mask, decoder_ids)
        if not given.batch or given.batch[1:] not in ((), (1,)):
            raise ShapeError(
                f"complete takes a list of prompts, but got a batch of shape {given.batch}. For "
                "one prompt, pass [ids]."
            )
        engine = Engine(self, params, plan, self._samples(given, max_new_tokens, n), sources)
        return _completed(engine, slots, progress)

    def _prompts(
        self, ids: Any, mask: TensorLike | None, decoder_ids: Any
    ) -> tuple[Prompts, EncoderInputs | None]:
        if decoder_ids is not None:
            raise TypeError(f"{describe(self)} has no encoder, so its prompts are the ids alone.")
        return as_prompts(self, ids, mask), None

    def _samples(self, prompts: Prompts, max_new_tokens: Any, n: int = 1) -> list[Sample]:
        rows = prompts.rows(self, self.input_vocabulary())
        given = np.asarray(unwrap(max_new_tokens)).tolist()
        limits = given if isinstance(given, list) else [given] * len(rows)
        if len(limits) != len(rows):
            raise ShapeError(
                f"max_new_tokens is one number, or one for each of the {len(rows)} prompts, but "
                f"has {len(limits)}."
            )
        for number, (ids, limit) in enumerate(zip(rows, limits, strict=True)):
            self._check_fits(f"prompt {number}", len(ids), at_least("max_new_tokens", limit, 0))
        numbers = np.arange(len(rows)).repeat(n).tolist()
        return [Sample(i, x, rows[x], min(limits[x], 2**30)) for i, x in enumerate(numbers)]

    def _check_fits(self, prompt: str, length: int, new: int) -> None:
        if length + new > (self.max_length or math.inf):
            raise ShapeError(
                f"{describe(self)} has {self.max_length} positions, too few for {prompt}, of "
                f"{length} tokens and {new} new ones. Shorten one or the other."
            )

    def _generate_in_one_program(
        self,
        params: Params,
        plan: Plan,
        prompts: Prompts,
        sources: EncoderInputs | None,
        count: int,
    ) -> Any:
        context: tuple[Any, ...] = ()
        if sources is not None:
            encoded, opening = programs.encoded(self, params, *sources)
            context, prompts = (
                (encoded,),
                prompts if opening is None else prompts._replace(ids=opening),
            )
        rows, length = prompts.ids.shape
        self._check_fits("a prompt", length, count)
        if not count:
            return prompts.followed_by(np.zeros((rows, 0), np.int32))
        plan = plan.for_room(self.vocabulary, length + count, programs.logits_dtype(params))
        return prompts.followed_by(programs.whole(self, params, plan, context, *prompts[:2], count))


class EncoderDecoder(Decoder):
    """The base class of models that read a source, such as a text or a sound, and then generate.

    A subclass also sets `start_id` and defines `context`. Its `decode` takes `(params, ids, cache,
    context, mask)`.

    Attributes:
        start_id: The token that the decoder begins with.
    """

    start_id: int
    reads_in_pieces = False  # The decoder's prompts are short, so they need no chunked prefill.

    @abc.abstractmethod
    def context(self, params: Params, source: TensorLike, mask: TensorLike | None) -> PyTree:
        """Encodes the source. A subclass must define this.

        Args:
            params: The model's weights.
            source: The source, with one batch axis.
            mask: True for each real token of the source, or None if it has no padding.

        Returns:
            What `decode` needs of the source: a pytree in which each array is a scalar, or has the
            batch as its first axis.
        """

    def source_rows(self, source: Any, mask: TensorLike | None) -> tuple[Any, Any, tuple[int, ...]]:
        """Checks a source and gives it one batch axis. Generation calls this.

        By default a source is token ids, which are padded to one of a few lengths. Override this
        for another kind of source.

        Args:
            source: What the caller gave to `generate`, `stream` or `complete`.
            mask: The caller's mask, or None.

        Returns:
            The source and its mask, each with one batch axis, and the shape of the caller's batch
            axes.
        """
        given = as_prompts(self, source, mask)
        if is_outside_transforms():
            given.rows(self, self.input_vocabulary())
            given = given._replace(ids=given.ids * given.mask.astype(given.ids.dtype))
        return *given.widened(power_of_two(max(given.ids.shape[1], 32))), given.batch

    def _prompts(
        self, ids: Any, mask: TensorLike | None, decoder_ids: Any
    ) -> tuple[Prompts, EncoderInputs | None]:
        *rows, batch = self.source_rows(ids, mask)
        source, mask = jax.tree.map(on_host, unwrap(rows))
        opening = [self.start_id] * (1 + len(self.rules.opening))
        prompts = as_prompts(self, opening if decoder_ids is None else decoder_ids, None)
        if prompts.batch not in ((), batch):
            raise ShapeError(
                f"{describe(self)} takes one prompt as decoder_ids, or one for each source, but "
                f"got a batch of shape {prompts.batch} for sources of {batch}."
            )
        if not prompts.batch:
            prompts = Prompts(
                prompts.ids.repeat(len(source), 0), prompts.mask.repeat(len(source), 0), batch
            )
        return prompts._replace(batch=batch), EncoderInputs(source, mask, decoder_ids is None)


def _check_outside_transforms(method: str) -> None:
    if not is_outside_transforms():
        raise TypeError(
            f"{method} looks at its tokens as they come, so it cannot run inside jit, grad or "
            "vmap. It compiles by itself. Call it outside, or use generate."
        )


def _columns(engine: Engine) -> Iterator[Any]:
    """Yields the next new token of every sample, as soon as all the samples have that token."""
    samples, given = engine.samples, 0
    with contextlib.closing(engine.run(usual_size(len(samples)), streams=True)) as updates:
        while samples:
            is_over = next(updates, updates) is updates
            running = [len(x.tokens) for x in samples if x.result is None]
            ready = min(running, default=max(len(x.tokens) for x in samples))
            for place in range(given, ready):
                yield np.array([x.repeating_last(place) for x in samples])
            if is_over:
                return
            given = ready


def _completed(engine: Engine, slots: int, progress: bool) -> list[Completion]:
    bar: ProgressBar | None = None
    total, started = len(engine.samples), time.monotonic()
    shows = progress and total > slots and jax.process_index() == 0
    try:
        for _ in engine.run(slots):
            if bar is None and shows and time.monotonic() - started > _PROGRESS_DELAY:
                bar = progress_bar(total, engine.finished, unit="text")
            if bar is not None:
                bar.update(Status(engine.finished, "generating"))
    except BaseException as error:
        error.results = [x.result for x in engine.samples]  # type: ignore[attr-defined]
        if engine.finished:
            error.add_note(
                f"{engine.finished} of {total} texts were finished. They are in this exception's "
                ".results, with None for the rest. In a notebook that is sys.last_value.results."
            )
        raise
    finally:
        if bar is not None:
            bar.close(Status(engine.finished, "generating"))
    return [x.result for x in engine.samples if x.result is not None]
