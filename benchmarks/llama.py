"""Workloads on a Llama with random weights, which every side can build in seconds and offline."""

import functools
import math
import zlib
from typing import NamedTuple

import numpy as np

#: Weights repeat a pool of random numbers. Its length is prime, so no two rows of a matrix match.
_POOL = 1_000_003


class Llama(NamedTuple):
    """The sizes of a model, under the names of `lj.models.Llama`."""

    vocabulary: int
    dim: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    tied: bool


ROTARY_BASE, EPS, MAX_LENGTH = 500_000.0, 1e-5, 8192
LLAMA_1B = Llama(128_256, dim=2048, layers=16, heads=32, key_heads=8, hidden=8192, tied=True)
LLAMA_8B = Llama(128_256, dim=4096, layers=32, heads=32, key_heads=8, hidden=14_336, tied=False)
LLAMA_TINY = Llama(64, dim=32, layers=1, heads=4, key_heads=2, hidden=64, tied=True)


class Weights:
    """Matrices as the bits of bfloat16, in uint16 arrays, since NumPy has no such dtype.

    Drawing a billion numbers would take longer than the benchmark, so each matrix is a view into
    one repeated pool, from an offset that depends on its name.
    """

    def __init__(self, sizes):
        pool = np.random.default_rng(0).standard_normal(_POOL, np.float32) / math.sqrt(sizes.dim)
        bits = (pool.view(np.uint32) >> 16).astype(np.uint16)
        largest = sizes.dim * max(sizes.vocabulary, sizes.hidden, sizes.dim)
        self.bits = np.resize(bits, _POOL + largest)

    def matrix(self, name, shape):
        """`name` and `shape` are lampjax's, so a projection is (inputs, outputs)."""
        start = zlib.crc32(name.encode()) % _POOL
        return self.bits[start : start + math.prod(shape)].reshape(shape)


class Adapting(NamedTuple):
    """AdamW on float32 LoRAs of all seven projections, over a frozen bfloat16 base."""

    sizes: Llama
    #: (batches, batch size, tokens)
    ids: np.ndarray
    rank: int = 16
    alpha: int = 32


class Decoding(NamedTuple):
    """Continues a prompt greedily, in bfloat16. The time is reported for each new token.

    Rounding sooner or later changes a token, so the sides are compared on the first new one alone.
    In `decode` its logit leads by 0.29, and rounding moves a logit by about 0.03.
    """

    sizes: Llama
    #: (1, tokens)
    prompt: np.ndarray
    new_tokens: int

    @property
    def room(self):
        """How many tokens the cache holds."""
        return self.prompt.shape[1] + self.new_tokens


def lora(rng, sizes=LLAMA_1B, batch=4, tokens=1024):
    return Adapting(sizes, rng.integers(sizes.vocabulary, size=(64, batch, tokens), dtype=np.int32))


def decode(rng, sizes=LLAMA_1B, tokens=128, new_tokens=128):
    prompt = rng.integers(sizes.vocabulary, size=(1, tokens), dtype=np.int32)
    return Decoding(sizes, prompt, new_tokens)


TASKS = {"lora": lora, "decode": decode}
TINY_TASKS = {
    "lora-tiny": functools.partial(lora, sizes=LLAMA_TINY, batch=2, tokens=32),
    "decode-tiny": functools.partial(decode, sizes=LLAMA_TINY, tokens=8, new_tokens=8),
}
