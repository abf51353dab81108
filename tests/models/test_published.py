"""Published weights against transformers. Set LAMPJAX_ALL_MODELS=1 to include the larger two."""

import os

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from tests.models import make_references as reference

pytestmark = pytest.mark.download
LARGER = ["openai-community/gpt2", "google-bert/bert-base-uncased"]


def sources(family):
    return [
        source
        for source, its_family in reference.PUBLISHED.items()
        if its_family == family and (source not in LARGER or os.environ.get("LAMPJAX_ALL_MODELS"))
    ]


def load(source):
    try:
        model, params = getattr(lj.models, reference.PUBLISHED[source])(source)
    except ConnectionError as error:
        pytest.skip(f"offline: {error}")
    return model, params, stored(source)


def stored(source, suffix=""):
    with np.load(reference.DATA / "published.npz") as results:
        return results[source.split("/")[1] + suffix]


@pytest.mark.parametrize("source", sources("gpt2"))
def test_gpt2(source):
    model, params, logits = load(source)
    found = jax.jit(model)(params, reference.PROMPT).numpy()
    assert_allclose(found[..., :: reference.LOGIT_STRIDE], logits, rtol=0, atol=1e-3)
    assert_array_equal(model.generate(params, reference.PROMPT, 16), stored(source, ".greedy"))


@pytest.mark.parametrize("source", sources("bert"))
def test_bert(source):
    model, params, states = load(source)
    found = jax.jit(model)(params, reference.SENTENCES, reference.SENTENCES != 0).numpy()
    assert_allclose(found[..., :: reference.STATE_STRIDE], states, rtol=0, atol=1e-3)


@pytest.mark.parametrize("source", sources("resnet"))
def test_resnet(source):
    model, params, logits = load(source)
    assert_allclose(jax.jit(model)(params, reference.images(1, 224)), logits, rtol=0, atol=1e-3)
    assert model.head.labels[285] == "Egyptian cat"
