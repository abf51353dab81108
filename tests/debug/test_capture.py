import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
MODEL = nn.Sequential(nn.Linear(3, 3), lj.tanh, nn.Linear(3, 3))


def affine(params, name, x, i=()):
    return x @ params[f"{name}.weight"].numpy()[i] + params[f"{name}.bias"].numpy()[i]


def close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-6)


def plain(f):
    return f


@pytest.mark.parametrize(
    ("outside", "inside"),
    [(plain, plain), (jax.jit, lj.vmap), (lj.jit, lj.remat), (lj.vmap, lj.jit)],
)
def test_outputs_inside_and_around_transforms(outside, inside):
    params = MODEL.init(KEY)
    out, seen = outside(lj.capture(inside(MODEL), "*"))(params, X[:, None])
    assert list(seen) == ["0", "2"]
    assert isinstance(seen["0"], lj.Variable)
    close(seen["0"][:, 0], affine(params, "0", X))
    close(out[:, 0], affine(params, "2", np.tanh(affine(params, "0", X))))


def test_repeat_stacks_its_layers():
    model = nn.Repeat(nn.Linear(3, 3), 2, remat=True)
    params = model.init(KEY)
    first = affine(params, "layer", X, 0)
    close(
        lj.capture(model, "layer")(params, X)[1]["layer"],
        [first, affine(params, "layer", first, 1)],
    )


def test_a_layer_called_twice_gives_a_list():
    params = MODEL.init(KEY)
    _, seen = lj.capture(lambda p: MODEL(p, X) + MODEL(p, 2 * X), "0")(params)
    close(seen["0"], [affine(params, "0", X), affine(params, "0", 2 * X)])


def test_activations_can_be_differentiated():
    grads = lj.grad(lambda p: lj.capture(MODEL, "0")(p, X)[1]["0"].sum())(MODEL.init(KEY))
    close(grads["0.weight"], X.T @ np.ones((2, 3)))
    close(grads["2.weight"], 0)


def test_a_training_pass_keeps_its_keys_and_buffers():
    model = nn.Sequential(nn.BatchNorm(3), nn.Dropout(0.5))
    (out, seen), params = lj.apply(lj.capture(model, "*"), model.init(KEY), X, key=KEY)
    close(params["0.running_mean"], 0.1 * X.mean(0))
    assert set(np.round(out.numpy() / seen["0"].numpy(), 3).ravel()) == {0, 2}


def test_index_checks_stay():
    model = nn.Sequential(nn.Embedding(4, 2))

    def f(params, ids):
        return lj.scan(lambda p, c, i: (c, model(p, i)), params, 0, ids)

    with pytest.raises(IndexError, match="4 is out of range"):
        lj.capture(f, "0")(model.init(KEY), np.array([1, 4]))


def test_patterns_are_checked():
    with pytest.raises(KeyError, match="no called layer matches 'blocks"):
        lj.capture(MODEL, "0", "blocks.*")(MODEL.init(KEY), X)
    with pytest.raises(TypeError, match="patterns"):
        lj.capture(MODEL)
