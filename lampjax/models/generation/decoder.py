"""What a model must have to generate, and the methods that it gains."""

import abc
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.tuning import is_outside_transforms
from lampjax.models.generation import programs
from lampjax.models.generation.engine import Engine, Sources
from lampjax.models.generation.options import Options, planned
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
_PATIENCE = 2.0


class Decoder(Module):
    """A model that generates. A subclass sets `vocabulary`, and has `init_cache` and `decode`."""

    vocabulary: int
    #: The most tokens, of the prompt and new, that it has positions for.
    max_length: int | None = None
    rules = Rules()
    #: False if a prompt that is read in pieces would give other logits.
    reads_in_pieces = True

    @abc.abstractmethod
    def init_cache(self, batch: int, length: int, dtype: Any) -> Any:
        """A pytree for `length` tokens. Each array is a scalar, or has the batch first."""

    @abc.abstractmethod
    def decode(self, *args: Any, **kwargs: Any) -> tuple[Variable, Any]:
        """(params, ids, cache, mask) -> (logits, cache), for the next ids (batch, time).

        The mask is false for padding, which comes before a prompt and must change no result.
        """

    def first_cache(self, batch: int, length: int, dtype: Any) -> Any:
        """The empty cache in the form that `next_logits` takes and gives."""
        return self.init_cache(batch, length, dtype)

    def next_logits(
        self, params: Params, ids: TensorLike, cache: Any, *context: Any, mask: TensorLike
    ) -> tuple[Variable, Any]:
        """`decode` for the last position alone. A model with a large output layer overrides it."""
        logits, cache = self.decode(params, ids, cache, *context, mask=mask)
        return logits[:, -1], cache

    def input_vocabulary(self) -> int | None:
        """How many ids a prompt may hold, if that is known, so that a wrong one is found early."""
        return None

    def generate(
        self,
        params: Params,
        ids: Any,
        max_new_tokens: int,
        *,
        mask: TensorLike | None = None,
        decoder_ids: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """The prompts (..., time), each followed by `max_new_tokens` new tokens.

        A list of prompts of different lengths gives a list. `mask` marks the real tokens of padded
        prompts. A text that stops early repeats its last token to the end. Without a `key` among
        the `Options`, it takes the likeliest token each time. It also works inside `jit`.

        For an encoder-decoder, `ids` and `mask` are the source. The prompts are `decoder_ids`,
        which default to its start tokens.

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
        **options: Unpack[Options],
    ) -> Iterator[Any]:
        """The new tokens of `generate` as they come: ints, or for a batch NumPy arrays.

        It ends once every prompt has stopped. It cannot search with beams.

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
        **options: Unpack[Options],
    ) -> list[Completion]:
        """`n` completions of each of the `prompts`, in order, with their log-probabilities.

        `prompts` is a list of any length, and `max_new_tokens` is one number, or one for each. At
        most `slots` texts run at once, and one that ends gives its slot to the next. A long call
        shows its `progress`. The other arguments are those of `generate`.

        After Ctrl-C or an error, the exception's `results` has what was finished, and None for the
        rest.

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
        if len(given.batch) != 1:
            raise ShapeError(
                f"complete takes a list of prompts, but got a batch of shape {given.batch}. For "
                "one prompt, pass [ids]."
            )
        engine = Engine(self, params, plan, self._samples(given, max_new_tokens, n), sources)
        return _completed(engine, slots, progress)

    def _prompts(
        self, ids: Any, mask: TensorLike | None, decoder_ids: Any
    ) -> tuple[Prompts, Sources | None]:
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
        self, params: Params, plan: Plan, prompts: Prompts, sources: Sources | None, count: int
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
    """A Decoder that also reads a source: its `decode` is (params, ids, cache, context, mask)."""

    #: The token that the decoder begins with.
    start_id: int
    reads_in_pieces = False  # Its prompts are short.

    @abc.abstractmethod
    def context(self, params: Params, source: TensorLike, mask: TensorLike | None) -> Any:
        """What `decode` needs of the source: a pytree laid out as the cache is."""

    def source_rows(self, source: Any, mask: TensorLike | None) -> tuple[Any, Any, tuple[int, ...]]:
        """The source and its mask with one batch axis, and the caller's batch axes.

        By default it is token ids, which are padded to one of a few lengths.
        """
        given = as_prompts(self, source, mask)
        if is_outside_transforms():
            given.rows(self, self.input_vocabulary())
            given = given._replace(ids=given.ids * given.mask.astype(given.ids.dtype))
        return *given.widened(power_of_two(max(given.ids.shape[1], 32))), given.batch

    def _prompts(
        self, ids: Any, mask: TensorLike | None, decoder_ids: Any
    ) -> tuple[Prompts, Sources | None]:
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
        return prompts._replace(batch=batch), Sources(source, mask, decoder_ids is None)


def _check_outside_transforms(method: str) -> None:
    if not is_outside_transforms():
        raise TypeError(
            f"{method} looks at its tokens as they come, so it cannot run inside jit, grad or "
            "vmap. It compiles by itself. Call it outside, or use generate."
        )


def _columns(engine: Engine) -> Iterator[Any]:
    """For each place, the new token of every sample, as soon as they all have one."""
    samples, given = engine.samples, 0
    with contextlib.closing(engine.run(usual_size(len(samples)), streams=True)) as news:
        while samples:
            is_over = next(news, news) is news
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
            if bar is None and shows and time.monotonic() - started > _PATIENCE:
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
