"""Repeat against the same layers written out one after another."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import KEY, normal, random_params

X = normal(6, 4)


def layer():
    return nn.Sequential(nn.Linear(4, 4), lj.tanh, nn.BatchNorm(4))


def trained(model, params):
    """The output, the gradients and the registry after one training pass."""

    def loss(params):
        y, after = lj.apply(model, params, X, key=KEY, training=True)
        return (y * X).sum(), (y, after)

    grads, (y, after) = jax.jit(lj.grad(loss, has_aux=True))(params)
    return y, grads, after


def unstacked(registry):
    """The slices of each entry, named as in a Sequential of the four layers."""
    return {
        f"{i}.{name.replace('layer.', '')}": row
        for name, x in registry.items()
        for i, row in enumerate(x.numpy().reshape(4, *x.shape[name.count("layer.") :]))
    }


@pytest.mark.parametrize(
    "model, frozen",
    [
        (nn.Repeat(layer(), 4), None),
        (nn.Repeat(nn.Repeat(layer(), 2, remat=True), 2), None),
        (nn.Repeat(layer(), 4, remat=True), "*.2.*"),
    ],
    ids=["plain", "nested", "frozen"],
)
def test_equals_the_unrolled_loop(model, frozen):
    unrolled, params = nn.Sequential(*(layer() for _ in range(4))), random_params(model)
    separate = random_params(unrolled).set(unstacked(params))
    if frozen:
        params, separate = params.freeze(frozen), separate.freeze(frozen)
    (y, *ours), (expected, *theirs) = trained(model, params), trained(unrolled, separate)
    assert_allclose(y, expected, atol=1e-5)
    for stacked, registry in zip(ours, theirs, strict=True):
        assert set(unstacked(stacked)) == set(registry)
        for name, value in unstacked(stacked).items():
            assert_allclose(value, registry[name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert (ours[1] == params) == bool(frozen)


def test_each_layer_starts_differently():
    weights = nn.Repeat(nn.Linear(4, 4, bias=False), 3).init(KEY)["layer.weight"].numpy()
    assert np.unique(weights).size == weights.size


@pytest.mark.parametrize("remat", [False, True])
def test_each_layer_has_its_own_key_in_both_directions(remat):
    model = nn.Repeat(nn.Dropout(0.5), 3, remat=remat)

    def loss(x):
        y = lj.apply(model, model.init(KEY), x, key=KEY, training=True)[0]
        return y.sum(), y

    grad, y = jax.jit(lj.grad(loss, has_aux=True))(np.ones(4000, np.float32))
    assert np.mean(y.numpy() == 8) == pytest.approx(1 / 8, abs=0.03)
    assert_allclose(grad, y)


def test_further_arguments_reach_every_layer():
    model = nn.Repeat(nn.MultiHeadAttention(4, 2), 2, remat=True)
    run = jax.jit(lambda x: model(random_params(model), x, causal=True))
    changed = np.concatenate([X[:3], -X[3:]])
    y = run(np.stack([X, changed])).numpy()
    assert_allclose(y[0, :3], y[1, :3], atol=1e-6)
    assert np.abs(y[0, 3:] - y[1, 3:]).max() > 1e-3


def test_refusals():
    model = nn.Repeat(nn.Linear(4, 3), 2)
    with pytest.raises(lj.ShapeError, match=r"Repeat.*\(6, 3\).*\(6, 4\)"):
        model(random_params(model), X)
    with pytest.raises(lj.ShapeError, match="through its nn.Repeat"):
        model.layer(random_params(model), X)
    with pytest.raises(ValueError, match="sparse=False"):
        nn.Repeat(nn.Embedding(4, 4, sparse=True), 2)
    with pytest.raises(ValueError, match="at least 1"):
        nn.Repeat(nn.Linear(4, 4), 0)
