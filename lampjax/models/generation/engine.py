"""The loop on the host that drives generation, with continuous batching.

Prompts are *read* (prefilled) a few at a time into a small cache. Each then moves to a free *slot*
of the large cache, where all slots decode together. A finished text frees its slot for the next
prompt. `programs.py` has the compiled code for each of those stages.
"""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from lampjax.autodiff.passes import state_of
from lampjax.core.bounds import Faults
from lampjax.core.convert import is_half
from lampjax.core.errors import NonFiniteError
from lampjax.core.types import NumpyArray, PyTree
from lampjax.models.generation import chat, programs
from lampjax.models.generation.layout import CacheLayout
from lampjax.models.generation.plan import Plan
from lampjax.models.generation.samples import Sample
from lampjax.models.generation.search import BeamState, Texts
from lampjax.models.generation.sizes import Sizer, Sizes, padded_length
from lampjax.nn.cache import with_position
from lampjax.params import Params
from lampjax.params.module import describe
from lampjax.params.sharding import in_place_of_ambient

if TYPE_CHECKING:
    from lampjax.models.generation.decoder import Decoder

#: A compiled loop returns after this many tokens, so that Ctrl-C does not wait long.
_MOST_STEPS = 64
#: The user-defined decoders that most recently passed the check that they ignore padding.
_ignore_padding: collections.deque[Any] = collections.deque(maxlen=8)


class EncoderInputs(NamedTuple):
    """What an encoder reads, with a row for each prompt."""

    rows: Any
    mask: Any
    #: Whether the decoder's prompts are placeholders, to be overwritten with the start tokens that
    #: `programs.encode` computes.
    opens: bool


class Engine:
    """Generates the `samples` of one call, and stores the new tokens in them as it goes."""

    def __init__(
        self,
        model: "Decoder",
        params: Params,
        plan: Plan,
        samples: Sequence[Sample],
        sources: EncoderInputs | None,
    ) -> None:
        self.given_params = state_of(params, "generate", own_keys=False).registry.freeze("*")
        self.layout = CacheLayout.of(self.given_params)
        self.params = self.layout.put(self.given_params)
        self.model, self.plan, self.samples, self.sources = model, plan, samples, sources
        self.sizer = Sizer(model, self.params, self.layout.is_gpu)
        #: How many samples are finished.
        self.finished = 0

    def run(self, slots: int, streams: bool = False) -> Generator[None, None, None]:
        """Generates, and yields after each result that it reads. With `streams`, after every token.

        A text that outgrows the cache continues in a further round, with a larger cache.
        """
        for sample in self.samples:
            if not sample.limit:
                sample.finish(stopped=False)
                self.finished += 1
        while samples := [x for x in self.samples if x.result is None]:
            batch = _Round(self, samples, slots, streams)
            try:
                yield from batch.run()
            finally:
                batch.keep_for_the_next_turn()


@dataclasses.dataclass
class _Staged:
    """Prompts that have been read, and wait in the small cache for slots."""

    #: Each sample with its row of the small cache. Samples of the same prompt share a row.
    samples: collections.deque[tuple[Sample, int]] = dataclasses.field(
        default_factory=collections.deque
    )
    cache: PyTree = None
    context: PyTree = ()
    logits: Any = None


class _Round:
    """Runs samples in a cache of one size, until each is finished or has filled its row."""

    def __init__(self, engine: Engine, samples: list[Sample], slots: int, streams: bool) -> None:
        self._engine, self._streams, self._samples = engine, streams, samples
        model, sizer, width = engine.model, engine.sizer, engine.plan.search.width
        self._setup = programs.Setup(model, engine.layout)
        can_resume = sizer.cache.is_by_row and model.reads_in_pieces and engine.sources is None
        self._is_chat = can_resume and len(samples) == width == 1
        # Always take the last chat turn's cache. A call that is not a chat drops that cache,
        # because the call may need the memory.
        kept = chat.take(self._setup, engine.given_params)
        kept = kept if self._is_chat else None
        self._already_read = 0 if kept is None else kept.shared_with(samples[0].text)
        source_length = 0 if engine.sources is None else engine.sources.rows.shape[1]
        facts = {"source_length": source_length, "already_read": self._already_read}
        self._sizes = sizes = sizer.sizes(samples, slots, width, is_chat=self._is_chat, **facts)
        self._staged = _Staged()
        if kept is not None and kept.room >= sizes.room:
            self._sizes, self._staged.cache = sizes._replace(room=kept.room), kept.cache
        else:
            self._already_read = 0
        self._longest = sizer.room_taken(max(len(x.text) for x in samples), sizes.piece)
        self._dtype = programs.logits_dtype(engine.params)
        plan = engine.plan.for_room(model.vocabulary, self._sizes.room, self._dtype)
        self._plan = engine.layout.put(plan)

        by_length = sorted(samples, key=_queue_order)
        alike = itertools.groupby(by_length, lambda x: x if len(x.tokens) else x.prompt_number)
        self._waiting = collections.deque(list(group) for _, group in alike)
        #: The sample in each occupied slot. `_steps_left` is how many more steps each slot may
        #: take.
        self._occupants: dict[int, Sample] = {}
        self._steps_left = np.zeros(sizes.slots, int)
        self._texts = _placed_idle_texts(engine.layout, self._sizes, width, self._dtype)
        #: The large cache and its encoder context. If only one row is needed, the small cache
        #: serves as the large cache, unless further samples still need the prompt it holds.
        self._slots: PyTree = None
        self._has_one_row = sizes.slots * width == 1 and len(self._waiting) == len(samples)
        #: The results of calls that the host has not read yet, with their index checks.
        self._pending: collections.deque[tuple[Texts, list[Faults]]] = collections.deque()
        self._faults: list[Faults] = []
        self._has_read_all = False

    def run(self) -> Iterator[None]:
        # How many extra compiled calls may be dispatched before the host reads the oldest result.
        # The count starts at 0, so that the first token does not wait for `step` to compile.
        ahead = 0
        while self._waiting or self._staged.samples or self._occupants:
            with in_place_of_ambient(self._engine.layout.mesh):
                while len(self._occupants) < self._sizes.slots and (
                    self._waiting or self._staged.samples
                ):
                    if not self._staged.samples:
                        self._read()
                    self._admit()
                while not self._pending or (
                    len(self._pending) <= ahead and self._steps_left.max() > 0
                ):
                    self._step()
            self._collect(*self._pending.popleft())
            if self._engine.sizer.calls_for_each_token:
                ahead = 2 if self._engine.layout.is_gpu else 1
            if len(self._engine.samples) > self._engine.finished:
                yield

    def keep_for_the_next_turn(self) -> None:
        # An unfinished stream may be closed while Python exits, when JAX is already gone.
        if self._is_chat and self._has_read_all and not sys.is_finalizing():
            kept = chat.KeptCache(self._slots[0], self._sizes.room, self._samples[0].text[:-1])
            chat.keep(kept, self._setup, self._engine.given_params)

    def _call(self, program: Any, *args: Any) -> Any:
        result, faults = program(self._setup, *args)
        if faults is not None:
            self._faults.append(faults)
        return result

    def _read(self) -> None:
        """Reads the next few prompts into the small cache."""
        engine, staged, sizes = self._engine, self._staged, self._sizes
        readers, piece = sizes.readers, sizes.piece
        groups = [self._waiting.popleft() for _ in range(min(readers, len(self._waiting)))]
        staged.samples.extend((x, row) for row, group in enumerate(groups) for x in group)
        rows = [groups[min(row, len(groups) - 1)][0] for row in range(readers)]
        if engine.sources is not None:
            self._encode(engine.sources, rows)
        if not engine.sizer.cache.is_by_row and engine.model not in _ignore_padding:
            self._check_that_padding_is_ignored(rows)
        # The first piece is written with its padding, so the cache must have room for all of it.
        start = min(self._already_read, sizes.room - piece)
        texts = [x.text[start:] for x in rows]
        self._read_texts(texts, padded_length(max(map(len, texts)), piece), start)

    def _read_texts(self, texts: Sequence[NumpyArray], width: int, start: int = 0) -> None:
        """Reads texts, padded to `width`, after the first `start` tokens of the small cache."""
        staged = self._staged
        self._clear_small_cache(start)
        ids = _left_padded(texts, width, -1, np.int32)
        for part in np.split(ids, width // self._sizes.piece, 1):
            arrays = staged.cache, staged.context, np.maximum(part, 0), part >= 0
            staged.logits, staged.cache = self._call(programs.read, self._engine.params, *arrays)

    def _check_that_padding_is_ignored(self, rows: list[Sample]) -> None:
        """Reads the same tokens with padding and without, which must give the same logits."""
        model, piece = self._engine.model, self._sizes.piece
        if not model.reads_in_pieces or self._sizes.room < 2 * piece:
            return
        logits = []
        for width in (piece, 2 * piece):
            self._read_texts([np.resize(x.text, piece) for x in rows], width)
            logits.append(np.asarray(self._staged.logits))
        finite = np.isfinite(logits[0])
        first, second = (x[finite] for x in logits)
        share = 0.2 if is_half(programs.weights_dtype(self._engine.params)) else 0.005
        if first.size and not np.abs(first - second).max() <= share * np.ptp(first) + 1e-5:
            raise ValueError(
                f"{describe(model)}.decode gives other logits when a prompt has padding "
                "before it, and generation pads even a single prompt. Pass the mask on to every "
                "layer that mixes tokens, and count positions from the real tokens alone: "
                "cache.positions(mask) does that for a KeyValueCache."
            )
        _ignore_padding.append(model)

    def _encode(self, sources: EncoderInputs, rows: list[Sample]) -> None:
        numbers = np.array([x.prompt_number for x in rows])
        given = jax.tree.map(lambda x: x[numbers], (sources.rows, sources.mask))
        opens = () if sources.opens else None
        context, opening = self._call(programs.encode, self._engine.params, *given, opens)
        self._staged.context = (context,)
        if opening is not None:
            for sample, ids in zip(rows, np.asarray(opening), strict=True):
                sample.prompt[:] = ids

    def _clear_small_cache(self, start: int) -> None:
        """Truncates the small cache to `start` tokens. The first call also creates both caches."""
        engine, staged, (slots, room, readers, *_) = self._engine, self._staged, self._sizes
        facts = engine.sizer.cache
        if self._has_one_row and self._slots is not None:
            staged.cache = self._slots[0]
        if facts.is_by_row and staged.cache is not None:
            position = engine.layout.put(np.full(readers, start, np.int32))
            staged.cache = with_position(staged.cache, position)
            return
        rows = 0 if self._has_one_row or self._slots else slots * self._plan.search.width
        if rows and not facts.is_by_row:
            has_scalars = facts.has_scalars or any(
                not x.ndim for x in jax.tree.leaves(staged.context)
            )
            self._setup = self._setup._replace(maps_rows=has_scalars)
        # lampjax's own caches begin as zeros, which on a CPU need no compiled program.
        is_plain = facts.is_by_row and not staged.context and engine.layout.is_one_cpu
        empty = programs.empty_on_host if is_plain else programs.empty
        shapes = programs.weights_dtype(engine.params), room, readers, rows
        staged.cache, large = engine.layout.put(empty(self._setup, *shapes, staged.context))
        self._slots = large or self._slots

    def _admit(self) -> None:
        """Moves samples from the small cache to free slots, at most `sizes.moves` in one call."""
        staged, sizes = self._staged, self._sizes
        free = [slot for slot in range(sizes.slots) if slot not in self._occupants]
        targets = free[: min(sizes.moves, len(staged.samples))]
        moves = [(*staged.samples.popleft(), slot) for slot in targets]
        # A call makes a fixed number of moves, so the last move is repeated as padding.
        samples, sources, slots = zip(*moves, *moves[-1:] * (sizes.moves - len(moves)), strict=True)
        texts = self._texts_of(samples)
        self._occupants.update(zip(slots, samples, strict=True))
        self._steps_left[list(slots)] = texts.capacity - texts.count - 1
        move = programs.Move(texts, np.array(sources, np.int32), np.array(slots, np.int32))
        small = staged.cache, staged.context
        large, copied = (None, None) if self._has_one_row else (self._slots, small)
        arrays = large, self._texts, copied, staged.logits, move
        large, self._texts = self._call(programs.admit, self._plan, *arrays)
        self._slots = large or small
        self._queue_results()

    def _texts_of(self, samples: Sequence[Sample]) -> Texts:
        room = self._sizes.room
        facts = [(x.number, len(x.prompt), len(x.tokens), x.limit) for x in samples]
        numbers, lengths, counts, limits = np.array(facts, np.int32).T
        no = np.zeros(len(samples), bool)
        return Texts(
            number=numbers,
            tokens=_left_padded([x.text for x in samples], room, -1, np.int32),
            log_probs=_left_padded([x.log_probs for x in samples], room, 0, self._dtype),
            prompt_length=lengths,
            count=counts,
            limit=limits,
            capacity=np.minimum(limits, counts + room - self._longest),
            is_running=~no,
            has_stopped=no,
            has_failed=no,
        )

    def _step(self) -> None:
        cache, context = self._slots
        arrays = self._engine.params, self._plan, context, cache, self._texts
        if self._engine.sizer.calls_for_each_token:
            cache, self._texts = self._call(programs.step, *arrays)
            self._steps_left -= 1
        else:
            # While prompts are waiting, the compiled loop returns as soon as more than an eighth of
            # the slots have finished, so that those slots can be refilled.
            busy = len(self._occupants) - self._sizes.slots // 8
            least_running = busy if self._waiting or self._staged.samples else 1
            most = 1 if self._streams else _MOST_STEPS
            cache, self._texts = self._call(programs.steps, *arrays, most, least_running)
        self._slots = cache, context
        self._queue_results()

    def _queue_results(self) -> None:
        """Queues the last call's results for `_collect`, and starts copying them from a GPU."""
        texts, faults, self._faults = self._texts, self._faults, []
        if self._engine.layout.is_gpu:
            jax.copy_to_host_async((texts._replace(beams=None), faults))
        self._pending.append((texts, faults))

    def _collect(self, texts: Texts, faults: list[Faults]) -> None:
        """Stores the new tokens in their samples, and frees the slots of ended texts."""
        for fault in faults:
            fault.raise_first()
        numbers, is_running = np.asarray(texts.number), np.asarray(texts.is_running)
        slots = range(len(numbers)) if self._streams else np.flatnonzero(~is_running).tolist()
        # Results are read late, so skip a slot that has been given to another sample since.
        slots = [
            i for i in slots if i in self._occupants and self._occupants[i].number == numbers[i]
        ]
        if not slots:
            return
        texts = jax.tree.map(np.asarray, texts._replace(beams=None))
        for slot in slots:
            sample, first = self._occupants[slot], self._sizes.room - texts.count[slot]
            self._has_read_all = not texts.has_failed[slot]
            if texts.has_failed[slot]:
                raise NonFiniteError(
                    f"generation found no token for prompt {sample.prompt_number}: its logits are "
                    "NaN or infinite, or the options ban every token. lj.explain(model, params, "
                    "ids) names the op where a non-finite value begins."
                )
            sample.tokens = texts.tokens[slot, first:].copy()
            sample.log_probs = texts.log_probs[slot, first:].copy()
            if is_running[slot]:
                continue
            del self._occupants[slot]
            self._steps_left[slot] = 0
            is_full = texts.count[slot] == texts.capacity[slot] < sample.limit
            if texts.has_stopped[slot] or not is_full:
                sample.finish(bool(texts.has_stopped[slot]))
                self._engine.finished += 1


def _queue_order(sample: Sample) -> tuple[int, int]:
    """The sort key of waiting samples. Long answers go first, so few slots are idle at the end.

    Samples with similar limits are sorted by the length of their prompts, to reduce padding.
    """
    return -(sample.limit - len(sample.tokens)).bit_length(), -len(sample.prompt)


def idle_texts(sizes: Sizes, width: int, dtype: DTypeLike) -> Texts:
    """The `Texts` in which every slot is free. Each slot has `width` beams."""
    zeros, no = np.zeros(sizes.slots, np.int32), np.zeros(sizes.slots, bool)
    shape = sizes.slots, width, sizes.room
    tokens, log_probs = np.zeros(shape, np.int32), np.zeros(shape, dtype)
    scores = np.zeros(shape[:2], dtype)
    return Texts(
        number=zeros - 1,
        tokens=tokens[:, 0],
        log_probs=log_probs[:, 0],
        prompt_length=zeros,
        count=zeros,
        limit=zeros,
        capacity=zeros,
        is_running=no,
        has_stopped=no,
        has_failed=no,
        beams=BeamState(tokens, log_probs, scores, scores, zeros) if width > 1 else None,
    )


@functools.lru_cache(maxsize=2)
def _placed_idle_texts(layout: CacheLayout, sizes: Sizes, width: int, dtype: DTypeLike) -> Texts:
    """`idle_texts` on the devices. Cached, as the transfer can take longer than a short call."""
    return layout.put(idle_texts(sizes, width, dtype))


def _left_padded(rows: Sequence[NumpyArray], width: int, padding: int, dtype: DTypeLike) -> Any:
    """The rows as one array, padded on the left to `width`."""
    array = np.full((len(rows), width), padding, dtype)
    for i, row in enumerate(rows):
        array[i, width - len(row) :] = row
    return array
