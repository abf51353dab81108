"""Containers, embeddings, starting values, and the errors for bad sizes."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import normal, random_params

X = normal(3, 4)


def affine(params, name, x):
    return x @ params[f"{name}.weight"].numpy() + params[f"{name}.bias"].numpy()


def test_parts_of_a_sequential_read_the_whole_registry():
    model = nn.Sequential(nn.Linear(4, 4), lambda x: x.tanh(), nn.Linear(4, 4))
    params = random_params(model)
    assert len(model) == len(list(model)) == 3
    assert_allclose(model[-1](params, X), affine(params, 2, X), atol=1e-6)
    assert_allclose(model[1:](params, X), affine(params, 2, np.tanh(X)), atol=1e-6)
    assert_allclose(model[1:](params, model[:1](params, X)), model(params, X))


@pytest.mark.parametrize(
    "activation", [lj.relu, jax.nn.relu, functools.partial(jax.nn.leaky_relu, negative_slope=0)]
)
def test_mlp(activation):
    model = nn.MLP(np.array([4, 4, 4]), activation, dropout=0.5)
    params = random_params(model)
    hidden = np.maximum(affine(params, "layers.0", X), 0)
    assert_allclose(model(params, X), affine(params, "layers.1", hidden), atol=1e-6)


def test_residual():
    model = nn.Residual(nn.Linear(4, 1), shortcut=nn.Linear(4, 1))
    params = random_params(model)
    expected = affine(params, "layer", X) + affine(params, "shortcut", X)
    assert_allclose(model(params, X), expected, atol=1e-6)
    broadcasts = nn.Residual(nn.Linear(4, 1))
    with pytest.raises(lj.ShapeError, match=r"Residual.*\(3, 1\).*\(3, 4\)"):
        broadcasts(random_params(broadcasts), X)


def test_embedding():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True))
    params = random_params(model)
    assert params.entry("0.weight").kind == "lookup"
    assert_allclose(model[0].attend(params, X), X @ params["0.weight"].numpy().T, atol=1e-6)
    for bad in (5, -1):
        with pytest.raises(IndexError, match=rf"(?s)id {bad} .* size 5.*0 \(Embedding\)"):
            model(params, [0, bad])


def test_images_with_channels_first():
    model = nn.Sequential(nn.Conv2d(3, 8, 3))
    message = r"0 \(Conv2d\).*height, width, 3\).*\(2, 3, 8, 8\).*np.moveaxis\(x, -3, -1\)"
    with pytest.raises(lj.ShapeError, match=message):
        model(random_params(model), np.ones((2, 3, 8, 8)))


@pytest.mark.parametrize(
    "layer, name, bound",
    [
        (nn.Linear(16, 3), "bias", 1 / 4),
        (nn.Conv1d(8, 2, 4, groups=2), "weight", 1 / 4),
        (nn.Conv2d(4, 3, 3), "weight", 1 / 6),
        (nn.ConvTranspose2d(3, 4, 3), "weight", 1 / 6),
        (nn.MultiHeadAttention(6, 2), "key.weight", 1 / 2),
    ],
)
def test_weights_start_on_pytorchs_scale(layer, name, bound):
    assert layer.parameters()[name].init.args == pytest.approx((-bound, bound))


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: nn.Linear(0, 2), ValueError, "in_features must be at least 1"),
        (lambda: nn.Embedding(4.0, 2), TypeError, "rows must be an integer"),
        (lambda: nn.Dropout(1.5), ValueError, "from 0 to 1"),
        (lambda: nn.Dropout(float("nan")), ValueError, "from 0 to 1"),
        (lambda: nn.MLP(64), ValueError, "list of sizes"),
        (lambda: nn.MLP([4, 4], "relu"), TypeError, "got a str"),
        (lambda: nn.Sequential([nn.Linear(2, 2)]), TypeError, "Unpack"),
        (lambda: nn.Sequential(nn.Dropout), TypeError, "Build the layer"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), ValueError, "4 groups"),
        (lambda: nn.Conv2d(4, 6, (3, 3, 3)), TypeError, "Conv2d: kernel"),
        (lambda: nn.Conv1d(4, 6, 3, padding="full"), ValueError, "'full'"),
        (lambda: nn.GroupNorm(8, 2), ValueError, "2 features do not divide into 8"),
        (lambda: nn.BatchNorm(4, momentum=-1), ValueError, "momentum"),
        (lambda: nn.TransformerBlock(10, 4), ValueError, "10 does not divide into 4"),
        (lambda: nn.MultiHeadAttention(8, 4, key_heads=3), ValueError, "key_heads"),
        (lambda: nn.MultiHeadAttention(8, 2, bias="query"), ValueError, "a list out of"),
        (lambda: nn.MultiHeadAttention(8, 2, rotary=True), TypeError, r"nn.Rotary\(\)"),
        (lambda: nn.MultiHeadAttention(8, 2, rotary=nn.Rotary(8)), ValueError, "head of 4"),
        (lambda: nn.MultiHeadAttention(6, 2, rotary=nn.Rotary()), ValueError, "even"),
        (lambda: nn.MultiHeadAttention(8, 2, qk_norm=True), TypeError, "such as nn.RMSNorm"),
        (lambda: nn.Rotary(scaling={"factor": 2}), TypeError, "LinearScaling"),
        (lambda: nn.LinearScaling(0), ValueError, "factor"),
        (lambda: nn.YarnScaling(2, 64, 32, 1), ValueError, "less than fast"),
        (lambda: nn.TransformerBlock(8), TypeError, "number of heads"),
        (lambda: nn.TransformerBlock(8, 2, 16, mlp=nn.GatedMLP(8, 8)), ValueError, "hidden"),
        (lambda: nn.TransformerBlock(8, 2, mlp=nn.GatedMLP), TypeError, "Build the layer"),
        (lambda: nn.TransformerBlock(8, 2, norm=nn.RMSNorm(8), eps=0.1), ValueError, "eps"),
        (
            lambda: nn.DecoderBlock(8, 4, attention=nn.MultiHeadAttention(8, 2)),
            ValueError,
            "4 heads",
        ),
        (lambda: nn.GraphAttention(4, 5, heads=2), ValueError, "2 heads"),
    ],
)
def test_bad_sizes(build, error, message):
    with pytest.raises(error, match=message):
        build()
