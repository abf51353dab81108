"""Published weights against their own libraries. LAMPJAX_ALL_MODELS=1 includes the larger ones."""

import os

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import lampjax as lj
from tests.models.make_references import DATA, images

pytestmark = pytest.mark.download
FILE = DATA / "published.safetensors"
NEW_TOKENS, BEAMS = 20, 4
#: The task of each checkpoint's own head.
SMALLEST = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "classify",
    "timm/resnet18.a1_in1k": "classify",
    "facebook/dinov2-small": "features",
}
PUBLISHED = SMALLEST | {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "generate",
    "distilbert/distilgpt2": "generate",
    "openai-community/gpt2": "generate",
    "google-bert/bert-base-uncased": "fill",
    "FacebookAI/roberta-base": "fill",
    "FacebookAI/xlm-roberta-base": "fill",
    "dslim/bert-base-NER": "tag",
    "distilbert/distilbert-base-cased-distilled-squad": "answer",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
    "intfloat/e5-small-v2": "embed",
    "google-t5/t5-small": "generate",
    "google/flan-t5-small": "generate",
    "openai/whisper-tiny": "generate",
    "google/vit-base-patch16-224": "classify",
    "microsoft/resnet-50": "classify",
}


def made_up(source):
    """The input of a model that reads no text."""
    if "whisper" in source:
        time, mel = np.indices((3000, 80))
        sound = np.sin(0.05 * time) ** 2 * np.cos(0.2 * mel + np.sin(0.02 * time)) * (time < 400)
        return {"input_features": (sound - 0.4)[None].astype(np.float32)}
    is_vision = any(name in source for name in ("resnet", "vit", "dinov2"))
    return {"pixel_values": images(1, 224)} if is_vision else {}


def sampled(output):
    """Some thousand numbers from all over it."""
    return np.ravel(output)[:: max(output.size // 1000, 1) | 1]


@pytest.mark.parametrize("source", PUBLISHED if os.environ.get("LAMPJAX_ALL_MODELS") else SMALLEST)
def test_it_gives_what_its_own_library_gives(source):
    try:
        model, params = lj.models.load(source)
    except ConnectionError as error:
        pytest.skip(f"offline: {error}")
    assert model.task == PUBLISHED[source]
    stored = {k.split()[1]: x for k, x in load_file(FILE).items() if k.split()[0] == source}
    (first,) = made_up(source).values() or [stored["input_ids"]]
    mask = {"mask": stored["attention_mask"]} if "attention_mask" in stored else {}
    decoder_ids = [stored["greedy"]] if isinstance(model, lj.models.EncoderDecoder) else []
    output = jax.jit(model)(params, first, *decoder_ids, **mask).numpy()
    assert_allclose(sampled(output), stored["output"], rtol=0, atol=1e-3)
    if model.task == "generate":
        assert_array_equal(model.generate(params, first, NEW_TOKENS, **mask), stored["greedy"])
        found = model.generate(params, first, NEW_TOKENS, beams=BEAMS, **mask)
        assert_array_equal(found, stored["beams"])
