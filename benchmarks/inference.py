"""Inference with published models, beside `transformers`. The weights are downloaded once."""

from typing import NamedTuple

import numpy as np


class Generation(NamedTuple):
    """Continues a prompt greedily. The result is the tokens."""

    source: str
    prompt: np.ndarray
    new_tokens: int

    @property
    def work(self):
        return self.new_tokens, "tokens"


class Embedding(NamedTuple):
    """Encodes a padded batch. The result is the start of each sentence's mean hidden state."""

    source: str
    ids: np.ndarray
    mask: np.ndarray

    @property
    def work(self):
        return len(self.ids), "sentences"


def distilgpt2():
    prompt = np.random.default_rng(0).integers(1000, size=(1, 16), dtype=np.int32)
    return Generation("distilbert/distilgpt2", prompt, new_tokens=48)


def minilm():
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 30000, size=(32, 48), dtype=np.int32)
    mask = np.arange(48) < rng.integers(16, 49, size=(32, 1))
    return Embedding("sentence-transformers/all-MiniLM-L6-v2", ids * mask, mask)


TASKS = {"distilgpt2": distilgpt2, "minilm": minilm}
