"""The sizes that generation compiles for. There are few, so that calls share their programs."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax.typing import DTypeLike

from lampjax.core.shapes import power_of_two_within
from lampjax.core.storage import unwrap
from lampjax.models.generation.programs import weights_dtype
from lampjax.models.generation.samples import Sample
from lampjax.nn.cache import CacheByRow
from lampjax.ops.cache import cpu_skips_empty_slots
from lampjax.params import Registry

if TYPE_CHECKING:
    from lampjax.models.generation.decoder import Decoder

#: A text seldom reaches a token limit above `_LARGEST_USUAL_LIMIT`. With such a limit, the cache
#: starts with room for only `_FIRST_TOKENS` new tokens, and a text that fills the cache continues
#: in a larger cache.
_LARGEST_USUAL_LIMIT, _FIRST_TOKENS = 1024, 512
#: Caches are enlarged to these lengths if that costs little, so that later calls with longer texts
#: can reuse the compiled programs.
_ROOM_FOR_A_CHAT, _ROOM_FOR_A_BATCH = 4096, 256
#: From this number of slots up, short prompts get a shorter prefill piece, because padding them
#: would cost more than an extra compilation.
_MANY_SLOTS = 64


class Sizes(NamedTuple):
    #: How many texts run at once, and how many tokens the cache holds for each.
    slots: int
    room: int
    #: How many prompts are read at once, and how many tokens of each in one call.
    readers: int
    piece: int
    #: How many texts one call moves from the small cache to their slots.
    moves: int


class CacheFacts(NamedTuple):
    #: Whether the cache is made of `CacheByRow`s, and whether any of its arrays is a scalar.
    is_by_row: bool
    has_scalars: bool
    bytes_per_token: int


@functools.lru_cache(maxsize=32)
def cache_facts(model: "Decoder", dtype: DTypeLike) -> CacheFacts:
    cache = jax.eval_shape(lambda: unwrap(model.first_cache(1, 64, dtype)))
    parts = jax.tree.leaves(cache, is_leaf=lambda x: isinstance(x, CacheByRow))
    arrays = jax.tree.leaves(cache)
    return CacheFacts(
        bool(parts) and all(isinstance(x, CacheByRow) for x in parts),
        any(not x.shape for x in arrays),
        max(sum(x.size * x.dtype.itemsize for x in arrays) // 64, 1),
    )


def power_of_two(least: float) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def usual_size(least: int, fine_from: int = 16) -> int:
    """Rounds up to a power of two or, above `fine_from`, to three quarters of one if that fits."""
    size = power_of_two(least)
    return size * 3 // 4 if fine_from < size and least <= size * 3 // 4 else size


def padded_length(length: int, piece: int) -> int:
    return -(-length // piece) * piece


class Sizer:
    """Chooses the `Sizes` for a model on its device."""

    def __init__(self, model: "Decoder", params: Registry, is_gpu: bool) -> None:
        self._model, self._is_gpu = model, is_gpu
        self.cache = cache_facts(model, weights_dtype(params))
        arrays = jax.tree.leaves(params)
        self._weights = max(sum(x.size for x in arrays), 1)
        self._bytes = sum(x.size * x.dtype.itemsize for x in arrays)
        #: Whether the host makes one call for each token, instead of running a compiled loop. A
        #: loop stalls a GPU at each token to test its condition, and for a large model it is slow
        #: to compile and saves little.
        self.calls_for_each_token = is_gpu or self._weights >= 2**25

    def sizes(
        self,
        samples: Sequence[Sample],
        slots: int,
        width: int,
        *,
        source_length: int = 0,
        is_chat: bool = False,
        already_read: int = 0,
    ) -> Sizes:
        """The sizes for at most `slots` texts at once, each of which takes `width` cache rows."""
        slots = min(slots, usual_size(len(samples)))
        lengths = [len(x.prompt) + len(x.tokens) for x in samples]
        piece = self._piece(max(lengths), sum(lengths) / len(lengths) - already_read)
        if slots >= _MANY_SLOTS:
            piece = min(piece, power_of_two(max(*lengths, 8)))
        # Prefill enough tokens per call that the arithmetic takes longer than loading the weights
        # from memory and dispatching the call.
        work, least = (2**40, 256) if self._is_gpu else (2**32, 128)
        at_once = min(max(work // self._weights, least), 4096)
        readers = min(power_of_two_within(at_once // max(piece, source_length)), slots)
        # `admit` pads its list of moves to a fixed length, and each padding move copies a cache
        # row. For a large model on a CPU, that copy is slower than one call for each move.
        moves = 1 if self.calls_for_each_token and not self._is_gpu else readers
        # Beam search cannot continue in a larger cache, so it needs room for its whole limit.
        new = max(x.limit if width > 1 else _expected_tokens(x) for x in samples)
        needed = max(self.room_taken(max(lengths), piece) + new, piece)
        room = power_of_two(needed) if is_chat else usual_size(needed, _ROOM_FOR_A_BATCH)
        if width == 1:  # Spare room would slow beam search, which copies the cache at each step.
            room = max(room, self._cheap_room(slots, is_chat))
        return Sizes(slots, room, readers, piece, moves)

    def room_taken(self, length: int, piece: int) -> int:
        """How much of a cache a prompt fills. Unless it is a `CacheByRow`, its padding counts."""
        return length if self.cache.is_by_row else padded_length(length, piece)

    def _piece(self, longest: int, mean_unread: float) -> int:
        usual = 128 if self._is_gpu else 32
        piece = usual if mean_unread <= 8 * usual else 4 * usual
        piece = piece if self._model.reads_in_pieces else power_of_two(longest)
        return min(piece, self._model.max_length or piece)

    def _cheap_room(self, rows: int, is_chat: bool) -> int:
        """A cache length that costs little, and saves a compilation if a later call needs it."""
        skips = self.cache.is_by_row and not self._is_gpu and cpu_skips_empty_slots()
        budget = max(self._bytes // 2, 2**24 if is_chat else 2**21) if skips else self._bytes // 16
        fitting = power_of_two_within(budget // (self.cache.bytes_per_token * rows))
        most = _ROOM_FOR_A_CHAT if is_chat else _ROOM_FOR_A_BATCH
        room = min(max(fitting, power_of_two(_ROOM_FOR_A_BATCH / rows)), most)
        return min(room, 2 * power_of_two(self._model.max_length or room))


def _expected_tokens(sample: Sample) -> int:
    left = sample.limit - len(sample.tokens)
    if left <= _LARGEST_USUAL_LIMIT:
        return left
    return min(left, max(_FIRST_TOKENS, 3 * len(sample.tokens)))
