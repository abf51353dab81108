"""The three families against what transformers computes from tiny checkpoints."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.models.make_references import DATA, IDS, MASK, TYPES, images

KEY = jax.random.key(0)
TASKS = {"gpt2": "generate", "bert": "features", "resnet": "classify"}


@pytest.mark.parametrize("name", ["gpt2", "gpt2-untied"])
def test_gpt2(name, expected):
    model, params = lj.models.load(DATA / name)
    assert_allclose(jax.jit(model)(params, IDS), expected[name], atol=2e-5)


def test_gpt2_ignores_padding_on_either_side(expected):
    model, params = lj.models.load(DATA / "gpt2")
    ids = np.array([[0, 0, *IDS[0, :4]], IDS[1]])
    logits = jax.jit(model)(params, ids, (ids != 0).astype(int)).numpy()
    assert_allclose(logits[0, 2:], expected["gpt2"][0, :4], atol=2e-5)
    assert_allclose(logits[1, :4], expected["gpt2"][1, :4], atol=2e-5)


def test_bert(expected):
    model, params = lj.models.load(DATA / "bert", task="features")

    @jax.jit
    def run(params):
        states = model(params, IDS, MASK, TYPES)
        return states, model.pool(params, states), model(params, IDS[0])

    states, pooled, unbatched = run(params)
    assert_allclose(states, expected["bert"], atol=2e-5)
    assert_allclose(pooled, expected["bert.pooled"], atol=2e-5)
    assert_allclose(unbatched, expected["bert.plain"][0], atol=2e-5)


@pytest.mark.parametrize("name", ["resnet", "resnet-basic"])
def test_resnet(name, expected):
    model, params = lj.models.load(DATA / name)
    assert_allclose(jax.jit(model)(params, images(2, 32)), expected[name], rtol=1e-4, atol=1e-4)
    assert model.labels == ("LABEL_0", "LABEL_1", "LABEL_2")


def test_resnet_without_a_head_has_only_features(expected):
    model, params = lj.models.load(DATA / "resnet-v1")
    features = jax.jit(model)(params, images(2, 32)[1])
    assert_allclose(features, expected["resnet-v1"][1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert", "resnet"])
def test_loaded_models_are_ordinary(family, tmp_path):
    model, params = lj.models.load(DATA / family, task=TASKS[family])
    assert jax.tree.structure(params) == jax.tree.structure(jax.eval_shape(model.init, KEY))
    assert pickle.loads(pickle.dumps(model)) == model
    lj.io.save(tmp_path / "weights", params)
    assert lj.io.load(tmp_path / "weights", like=model) == params


def test_lora_on_a_published_model_starts_as_it_and_trains_only_the_factors(expected):
    base, pretrained = lj.models.load(DATA / "gpt2-untied")
    model = base.replace("*.attn.query", lambda linear: nn.LoRA(linear, 2))
    params = model.init(KEY).merge(pretrained).freeze(*pretrained)

    def loss(params):
        return lj.softmax_cross_entropy(model(params, IDS[:, :-1]), IDS[:, 1:])

    @jax.jit
    def run(params):
        return model(params, IDS), lj.grad(lambda p: lj.apply(loss, p, key=KEY)[0])(params)

    logits, grads = run(params)
    assert_allclose(logits, expected["gpt2-untied"], atol=2e-5)
    assert list(grads) == ["blocks.0.attn.query.lora_a", "blocks.0.attn.query.lora_b"]
    assert np.abs(grads["blocks.0.attn.query.lora_b"].numpy()).min() > 0


def test_text_models_start_as_published():
    gpt2 = lj.models.GPT2(11, 4, 8, layers=2, heads=2).parameters()
    assert gpt2["blocks.1.attn.key.weight"].init == lj.init.normal(0.02)
    assert gpt2["blocks.1.mlp.layers.1.weight"].init == lj.init.normal(0.01)
    assert gpt2["blocks.1.mlp.layers.0.bias"].init == lj.init.zeros
    assert gpt2["norm.weight"].init == lj.init.ones


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_bad_text_input(family):
    model, params = lj.models.load(DATA / family, task=TASKS[family])
    with pytest.raises(lj.ShapeError, match=r"16 positions.*\(1, 17\)"):
        model(params, np.ones((1, 17), int))
    with pytest.raises(lj.ShapeError, match="at least one token"):
        model(params, np.ones((1, 0), int))
    with pytest.raises(IndexError, match="id 23"):
        model(params, np.full_like(IDS, 23))
    with pytest.raises(TypeError, match="tokenizer"):
        model(params, "hello")
    with pytest.raises(TypeError, match="float32"):
        model(params, IDS, np.where(MASK, 0, -np.inf))
    with pytest.raises(IndexError, match="-10000"):
        model(params, IDS, np.where(MASK, 0, -10000))
    with pytest.raises(lj.ShapeError, match=r"\(2, 6\).*\(6,\)"):
        model(params, IDS, MASK[0])


def test_resnet_names_channels_first_images():
    model, params = lj.models.load(DATA / "resnet")
    with pytest.raises(lj.ShapeError, match=r"stem.conv.*\(1, 3, 32, 32\).*channels last"):
        model(params, np.ones((1, 3, 32, 32)))
