import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, linen
from flax.traverse_util import flatten_dict

import lampjax as lj
from lampjax import nn
from lampjax.interop import from_flax, to_flax

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
ONES = np.ones((8, 16), "float32")


class Net(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, name="norm")(linen.Dense(3)(x))
        self.sow("losses", "size", x.sum())
        return linen.Dropout(self.rate, deterministic=not train)(jnp.tanh(x))


def assert_close(flax_tree, params):
    for name, x in flatten_dict(flax_tree, sep=".").items():
        np.testing.assert_allclose(params[name], x, atol=1e-5)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(lambda: Net().init(KEY, X, False))()


def test_outputs_gradients_and_statistics_equal_flax(variables):
    layer = from_flax(Net(), X, variables=variables)
    params = layer.init(KEY)
    assert [e.name for e in params.entries if e.kind == "buffer"] == ["norm.mean", "norm.var"]

    def theirs(weights):
        y, state = Net().apply(variables | {"params": weights}, X, True, mutable="batch_stats")
        return (y**3).sum(), state

    def ours(params):
        return lj.apply(lambda p: (layer(p, X) ** 3).sum(), params)

    (value, state), grads = jax.jit(jax.value_and_grad(theirs, has_aux=True))(variables["params"])
    (our_value, trained), our_grads = jax.jit(lj.value_and_grad(ours, has_aux=True))(params)
    np.testing.assert_allclose(our_value, value, atol=1e-5)
    assert_close(grads, our_grads)
    assert_close(state["batch_stats"], trained)
    expected = jax.jit(lambda: Net().apply(variables | state, X, False))()
    np.testing.assert_allclose(lj.jit(layer)(trained, X), expected, atol=1e-5)

    frozen = trained.freeze("norm.*")
    y, after = jax.jit(lambda p: lj.apply(layer, p, X))(frozen)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert after == frozen
    with pytest.raises(ValueError, match="State the mode"):
        lj.grad(lambda p: layer(p, X).sum())(params)


def test_variables_must_be_the_modules(variables):
    with pytest.raises(lj.ShapeError, match=r"norm.mean is missing.*kernel has shape \(3, 3\)"):
        from_flax(Net(), ONES, variables={"params": variables["params"]})
    with pytest.raises((TypeError, ImportError), match="Linen"):
        from_flax(Net, X)


class Flagged(linen.Module):
    is_training: bool = True

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=not self.is_training, rng_collection="noise")(x)


@pytest.mark.parametrize(
    "module",
    [
        linen.Dropout(0.5),
        linen.Dropout(0.5, deterministic=False),
        linen.Sequential([linen.Dropout(0.5), linen.relu]),
        Flagged(),
        to_flax(nn.Dropout(0.5)),
    ],
)
def test_dropout_follows_the_pass(module):
    layer = from_flax(module, ONES)
    params = layer.init(KEY)
    np.testing.assert_array_equal(layer(params, ONES), ONES)
    (a, b), _ = lj.apply(lambda p: (layer(p, ONES), layer(p, ONES)), params, key=KEY)
    assert set(a.numpy().flat) == {0, 2} and not np.array_equal(a, b)
    np.testing.assert_array_equal(lj.apply(layer, params, ONES, key=KEY)[0], a)
    with pytest.raises(ValueError, match="needs a random key"):
        lj.apply(layer, params, ONES)


def test_it_is_an_ordinary_layer():
    def build(width=3):
        return from_flax(linen.Sequential([linen.Dense(width, bias_init=linen.ones_init())]), X)

    layer = build()
    assert layer == build() != build(4) and hash(layer) == hash(build())
    a, b = layer.init(KEY), layer.init(jax.random.key(1))
    assert not np.array_equal(a["layers_0.kernel"], b["layers_0.kernel"])
    assert (a["layers_0.bias"].numpy() == 1).all()
    grads = lj.jit(lj.grad(lambda p: layer(p, X).sum()))(a)
    np.testing.assert_allclose(grads["layers_0.bias"], 8)
    norm = from_flax(linen.BatchNorm(scale_init=jax.nn.initializers.ones), X)
    assert pickle.loads(pickle.dumps(norm)) == norm


def test_it_trains_inside_a_model():
    model = nn.Sequential(nn.Repeat(from_flax(Net(0.1), X), 2), nn.Linear(3, 1))
    trainer = lj.Trainer(lambda p, x, y: lj.mse_loss(model(p, x), y), optax.adam(0.03))
    state = trainer.init(model.init(KEY), KEY)
    state, history = trainer.fit(state, [(X, X[:, :1])], epochs=60, progress=False)
    assert np.mean(history["loss"][-10:]) < history["loss"][0] / 2
    assert (state.params["0.layer.norm.mean"].numpy() != 0).all()


def test_to_flax_has_equal_outputs_gradients_and_statistics():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3), lj.tanh)
    params = model.init(KEY).freeze("0.bias")
    module = to_flax(model, params)
    variables = jax.jit(lambda: module.init(KEY, X, train=True))()
    assert list(variables["frozen"]) == ["0.bias"] and hash(module) == hash(module)
    assert lj.Registry(variables["params"]).keys() == params.trainable.keys()

    def theirs(weights):
        y, state = module.apply(variables | {"params": weights}, X, train=True, mutable=True)
        return (y**3).sum(), state["batch_stats"]

    def ours(params):
        return lj.apply(lambda p: (model(p, X) ** 3).sum(), params)

    grads, statistics = jax.jit(jax.grad(theirs, has_aux=True))(variables["params"])
    our_grads, trained = jax.jit(lj.grad(ours, has_aux=True))(params)
    assert_close(grads, our_grads)
    assert_close(statistics, trained)
    y = jax.jit(module.apply)(variables, X)
    assert isinstance(y, jax.Array)
    np.testing.assert_allclose(y, jax.jit(model)(params, X), atol=1e-5)
    with pytest.raises(errors.ModifyScopeVariableError):
        jax.eval_shape(lambda: module.apply(variables, X, train=True))


def test_to_flax_inside_a_flax_model():
    module = linen.Sequential([to_flax(nn.Linear(3, 3)), to_flax(nn.Linear(3, 3))])
    first, second = module.init(KEY, X)["params"].values()
    assert not np.array_equal(first["weight"], second["weight"])
    with pytest.raises(errors.InvalidRngError, match="dropout"):
        to_flax(nn.Dropout(0.5)).apply({}, ONES, train=True)
