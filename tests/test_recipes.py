"""Kinds of training that people do, each in the lines that they would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.data import Batches, Buckets

KEY = jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_vae_evaluated_with_a_key(rng):
    class VAE(lj.Module):
        def __init__(self):
            self.encoder = nn.Linear(4, 2)
            self.decoder = nn.Linear(1, 4)

        def loss(self, params, x):
            mean, log_std = self.encoder(params, x).split(2, axis=-1)
            z = mean + log_std.exp() * lj.random.normal(params.next_key(), mean.shape)
            error = lj.squared_distance(self.decoder(params, z), x).mean()
            divergence = (0.5 * (mean**2 + (2 * log_std).exp() - 1) - log_std).mean()
            return error + divergence, {"error": error}

    model, data = VAE(), Batches(rng.normal(size=(64, 1)) * [1, 2, -1, 0], size=32)
    trainer = lj.Trainer(model.loss, optax.adam(0.05))
    start = trainer.init(model.init(KEY), KEY)
    state, history = trainer.fit(start, data, epochs=60, validation=data, progress=False)
    scores = trainer.evaluate(state.params, data, key=KEY)
    assert scores["error"] < 1 < history["val_error"][0]
    assert scores == trainer.evaluate(state.params, data, key=KEY)
    assert scores != trainer.evaluate(state.params, data, key=jax.random.key(1))
    with pytest.raises(ValueError, match="Pass key="):
        trainer.evaluate(state.params, data)


def test_a_gan_with_two_optimizers_and_batch_norm(rng):
    generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm(8), lj.relu, nn.Linear(8, 1))
    critic = nn.MLP([1, 8, 1])

    def critic_loss(params, generator_params, real):
        noise = lj.random.normal(params.next_key(), (len(real), 2))
        fake, _ = lj.apply(generator, generator_params, noise, training=True)
        return (lj.softplus(critic(params, fake)) + lj.softplus(-critic(params, real))).mean()

    def generator_loss(params, critic_params):
        fake = generator(params, lj.random.normal(params.next_key(), (64, 2)))
        return lj.softplus(-critic(critic_params, fake)).mean()

    d_trainer = lj.Trainer(critic_loss, optax.adam(0.02, b1=0.5))
    g_trainer = lj.Trainer(generator_loss, optax.adam(0.005, b1=0.5))
    d = d_trainer.init(critic.init(KEY), jax.random.key(1))
    g = g_trainer.init(generator.init(KEY), jax.random.key(2))
    for _ in range(600):
        d, _ = d_trainer.step(d, g.params, rng.normal(3, 0.5, (64, 1)))
        g, _ = g_trainer.step(g, d.params)
    samples = lj.predict(generator, g.params, rng.normal(size=(256, 2)))
    assert samples.mean() == pytest.approx(3, abs=0.5)
    assert g.params["1.running_var"].tolist() != [1] * 8


def test_lora_with_learning_rates_by_name_then_unfreezing(rng):
    base = nn.Sequential(nn.Linear(4, 4), lj.tanh, nn.Linear(4, 4))
    pretrained = base.init(KEY)
    model = base.replace("0", lambda layer: nn.LoRA(layer, rank=2))
    params = model.init(KEY).merge(pretrained).freeze("0.weight", "0.bias")
    x = rng.normal(size=(32, 4))
    data = [(x, np.tanh(x[:, ::-1]))]

    optimizer = optax.partition(
        {"adapter": optax.adam(0.03), "rest": optax.adam(0.003)},
        lambda weights: weights.labels({"*lora*": "adapter"}, default="rest"),
    )
    trainer = lj.Trainer(lambda params, x, y: lj.mse_loss(model(params, x), y), optimizer)
    tuned, first = trainer.fit(trainer.init(params, KEY), data, epochs=100, progress=False)
    assert tuned.params["0.weight"].tolist() == pretrained["0.weight"].tolist()

    state = trainer.init(tuned.params.unfreeze("*"), KEY, carry=tuned)
    moved = trainer.fit(state, data, progress=False)[0].params["0.weight"] - pretrained["0.weight"]
    assert 0.0015 < np.abs(moved.numpy()).max() <= 0.003
    state, second = trainer.fit(state, data, epochs=100, progress=False)
    assert second["loss"][-1] < first["loss"][-1] < first["loss"][0] / 2
    assert state.step == 200


def test_a_bilstm_tagger_on_ragged_sentences_with_a_sparse_table(rng):
    class Tagger(lj.Module):
        def __init__(self):
            self.words = nn.Embedding(1000, 8, sparse=True)
            self.lstm = nn.LSTM(8, 8, bidirectional=True)
            self.out = nn.Linear(16, 2)

        def __call__(self, params, words, lengths):
            states, _ = self.lstm(params, self.words(params, words), lengths)
            return self.out(params, states)

    def loss(params, words, tags, lengths):
        logits, tokens = model(params, words, lengths), lengths.sum()
        accuracy = (logits.argmax(-1) == tags).sum() / tokens
        return lj.softmax_cross_entropy(logits, tags), {"accuracy": accuracy, "weight": tokens}

    sentences = [rng.integers(1, 9, n) for n in rng.permutation([2, 3, 3, 3, 7, 8, 8, 8] * 8)]
    tags = [np.append(words[1:] % 2, 0) for words in sentences]  # Each tag is of the next word.
    data = Buckets((sentences, tags), size=16, pad=(0, -100), shuffle=True)
    model, trainer = Tagger(), lj.Trainer(loss, optax.adam(0.05))
    state, _ = trainer.fit(trainer.init(model.init(KEY), KEY), data, epochs=15, progress=False)
    scores = trainer.evaluate(state.params, data)
    assert scores["accuracy"] > 0.98
    padded_otherwise = Buckets((sentences, tags), size=64, pad=(999, -100))
    assert trainer.evaluate(state.params, padded_otherwise) == pytest.approx(scores, rel=1e-4)


def test_sequences_of_up_to_500_tokens_train_with_few_compilations(rng, compilations):
    table = nn.Embedding(4, 4)
    sentences = [np.ones(n, int) for n in np.exp(rng.uniform(0, np.log(500), 1003)).astype(int)]
    data = Buckets((sentences, sentences), size=16, pad=(0, -100), shuffle=True)
    trainer = lj.Trainer(lambda p, x, y, _: (table(p, x)[..., 0] * (y > 0)).mean(), optax.sgd(0.1))
    state = trainer.init(table.init(KEY), KEY)
    compilations.clear()
    assert trainer.fit(state, data, epochs=2, progress=False)[0].step == 2 * len(data)
    assert len(compilations) <= 12


def test_a_float64_fit_of_a_differential_equation_with_lbfgs():
    """u' = -u with u(0) = 1, whose solution is exp(-t)."""
    net = nn.MLP([1, 8, 1], activation=lj.tanh)

    def u(params, t):
        return 1 + t * net(params, t[None])[0]

    def loss(params, times):
        value, slope = lj.vmap(lj.value_and_grad(u, argnums=1))(params, times)
        return ((slope + value) ** 2).mean()

    with jax.enable_x64(True):
        times = np.linspace(0, 1, 16)
        trainer = lj.Trainer(loss, optax.lbfgs())
        state = trainer.init(net.init(KEY, "float64"), KEY)
        state, _ = trainer.fit(state, [(times,)], steps=300, progress=False)
        solution = lj.predict(lj.vmap(u), state.params, times)
    assert solution.dtype == np.float64
    np.testing.assert_allclose(solution, np.exp(-times), atol=1e-5)


def test_maml(rng):
    model = nn.Linear(1, 1)

    def error(params, x, y):
        return lj.mse_loss(model(params, x), y)

    def error_after_one_step(params, x, y):
        grads = lj.grad(error)(params, x[:8], y[:8])
        adapted = params.apply_updates(jax.tree.map(lambda g: -0.4 * g, grads))
        return error(adapted, x[8:], y[8:])

    def loss(params, x, y):
        return lj.vmap(error_after_one_step)(params, x, y).mean()

    # The tasks share a slope of 2, and differ in an offset that one step has to find.
    x = rng.normal(size=(64, 16, 1))
    y = 2 * x + rng.normal(size=(64, 1, 1))
    trainer = lj.Trainer(loss, optax.adam(0.1))
    state, history = trainer.fit(
        trainer.init(model.init(KEY), KEY), [(x, y)], steps=150, progress=False
    )
    assert state.params["weight"].item() == pytest.approx(2, abs=0.15)
    assert history["loss"][-1] < 0.2


def test_per_example_gradients(rng):
    model = nn.Linear(3, 1)
    params, x, y = model.init(KEY), rng.normal(size=(5, 3)), rng.normal(size=(5, 1))
    grads = lj.jit(lj.vmap(lj.grad(lambda p, x, y: lj.mse_loss(model(p, x), y))))(params, x, y)
    residual = x @ params["weight"].numpy() + params["bias"].numpy() - y
    np.testing.assert_allclose(grads["weight"], 2 * (x * residual)[..., None], rtol=1e-4)


def test_an_ensemble_by_vmap_over_init(rng):
    model, keys = nn.Linear(3, 1), jax.random.split(KEY, 4)
    x = jnp.asarray(rng.normal(size=(32, 3)), "float32")
    y = x.sum(1, keepdims=True)

    def predictions(stack):
        return jax.vmap(model, in_axes=(0, None))(stack, x)

    stack = jax.vmap(model.init)(keys)
    assert len(set(predictions(stack)[:, 0, 0].tolist())) == 4
    trainer = lj.Trainer(lambda stack: ((predictions(stack) - y) ** 2).mean(), optax.sgd(0.5))
    state, _ = trainer.fit(trainer.init(stack, KEY), [()], steps=100, progress=False)
    np.testing.assert_allclose(state.params["weight"], np.ones((4, 3, 1)), atol=1e-3)
