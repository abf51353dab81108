"""Published models, beside `transformers` and PEFT. The weights are downloaded once."""

from typing import NamedTuple

import numpy as np


class Generation(NamedTuple):
    """Continues a prompt greedily. The result is the tokens."""

    source: str
    prompt: np.ndarray
    new_tokens: int
    dtype: str = "float32"

    def compared(self, tokens):
        """In half precision, rounding sooner or later changes a token, so only the first counts."""
        return tokens if self.dtype == "float32" else tokens[:, : self.prompt.shape[1] + 1]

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


class Tuning(NamedTuple):
    """Steps of AdamW on float32 LoRAs of the queries and values. The result is the first loss."""

    source: str
    ids: np.ndarray
    #: That of the frozen weights.
    dtype: str
    rank: int = 8

    @property
    def work(self):
        return self.ids.size, "tokens"


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2(dtype="float32"):
    prompt = np.random.default_rng(0).integers(1000, size=(1, 32), dtype=np.int32)
    return Generation(SMOLLM2, prompt, new_tokens=64, dtype=dtype)


def smollm2_lora(dtype):
    ids = np.random.default_rng(0).integers(1000, 30000, size=(4, 256), dtype=np.int32)
    return Tuning(SMOLLM2, ids, dtype)


def distilgpt2():
    prompt = np.random.default_rng(0).integers(1000, size=(1, 16), dtype=np.int32)
    return Generation("distilbert/distilgpt2", prompt, new_tokens=48)


def minilm():
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 30000, size=(32, 48), dtype=np.int32)
    mask = np.arange(48) < rng.integers(16, 49, size=(32, 1))
    return Embedding("sentence-transformers/all-MiniLM-L6-v2", ids * mask, mask)


TASKS = {
    "smollm2": smollm2,
    "smollm2-bfloat16": lambda: smollm2("bfloat16"),
    "distilgpt2": distilgpt2,
    "minilm": minilm,
    "smollm2-lora": lambda: smollm2_lora("float32"),
    "smollm2-lora-bfloat16": lambda: smollm2_lora("bfloat16"),
}
