import sys

import flax
import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.interop import from_flax

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
ONES = np.ones((8, 16), "float32")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", reason="NNX needs another jax", exc_type=ImportError)


def net(nnx, rate=0.0):
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(3, 3, rngs=rngs)
    norm, dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
    return nnx.Sequential(linear, norm, nnx.tanh, dropout, linear)


def test_outputs_gradients_and_statistics_equal_flax(nnx):
    module = net(nnx)
    layer = from_flax(module, X)
    params = layer.init(KEY)
    assert len(params.trainable) == 4, "the layer used twice is one set of entries"
    ours = lj.value_and_grad(lambda p: lj.apply(lambda p: layer(p, X).sum(), p), has_aux=True)
    (value, trained), grads = jax.jit(ours)(params)
    assert not module.layers[1].mean[...].any(), "the module itself is left alone"

    expected, their_grads = nnx.jit(nnx.value_and_grad(lambda m: m(X).sum()))(module)
    np.testing.assert_allclose(value, expected, atol=1e-5)
    for path, x in nnx.to_flat_state(their_grads):
        np.testing.assert_allclose(grads[".".join(map(str, path))], x[...], atol=1e-5)
    np.testing.assert_allclose(trained["layers.1.var"], module.layers[1].var[...], atol=1e-6)

    module.eval()
    expected = nnx.jit(lambda m: m(X))(module)
    np.testing.assert_allclose(lj.jit(layer)(trained, X), expected, atol=1e-5)
    y, _ = jax.jit(lambda p: lj.apply(layer, p, X))(trained.freeze("layers.1.*"))
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("own_stream", [True, False])
def test_dropout_follows_the_pass(nnx, own_stream):
    layer = from_flax(nnx.Dropout(0.5, rngs=nnx.Rngs(0) if own_stream else None))
    params = layer.init(KEY)
    np.testing.assert_array_equal(layer(params, ONES), ONES)
    (a, b), _ = lj.apply(lambda p: (layer(p, ONES), layer(p, ONES)), params, key=KEY)
    assert set(a.numpy().flat) == {0, 2} and not np.array_equal(a, b)
    np.testing.assert_array_equal(lj.apply(layer, params, ONES, key=KEY)[0], a)


def test_noise_at_inference_asks_for_a_key(nnx):
    class Noisy(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(noise=0)

        def __call__(self, x):
            return x + jax.random.uniform(self.rngs.noise(), x.shape)

    layer = from_flax(Noisy())
    with pytest.raises(ValueError, match="lj.apply"):
        layer(layer.init(KEY), ONES)


def test_it_trains_inside_a_model(nnx):
    model = nn.Sequential(from_flax(net(nnx, 0.1)), nn.Linear(3, 1))
    trainer = lj.Trainer(lambda p, x, y: lj.mse_loss(model(p, x), y), optax.adam(0.03))
    state = trainer.init(model.init(KEY), KEY)
    state, history = trainer.fit(state, [(X, X[:, :1])], epochs=60, progress=False)
    assert np.mean(history["loss"][-10:]) < history["loss"][0] / 2
    assert (state.params["0.layers.1.mean"].numpy() != 0).all()


def test_without_nnx_the_error_names_versions(monkeypatch):
    monkeypatch.delattr(flax, "nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=f"jax {jax.__version__}.*0.10.2 to 0.12.1"):
        from_flax(object())
