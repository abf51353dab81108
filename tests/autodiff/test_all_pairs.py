"""No correct model is refused when two of its sizes agree, and a column of predictions still is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.autodiff.audit import auditing
from lampjax.core.storage import unwrap
from tests.train.problems import KEY

FEATURES, WIDTH, CODES, HEADS, TIME = 3, 16, 12, 2, 5
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


WEIGHTS = {
    "w": normal(FEATURES, 1),
    "b": normal(1),
    "vector": normal(WIDTH),
    "out": normal(WIDTH, 1),
    "codes": normal(CODES, FEATURES),
}
PARAMS, BINS, SEQUENCE = lj.Registry(WEIGHTS), normal(WIDTH), normal(TIME, HEADS, 2)


def score(p, x):
    return x @ p["w"] + p["b"]


def quantised(p, x, y, t):
    codes = p["codes"]
    distances = (x**2).sum(1, keepdims=True) + (codes**2).sum(1) - 2 * x @ codes.T
    return (codes[unwrap(distances.argmin(1))] - x) ** 2


def attended(p, x, y, t):
    q = lj.Variable(score(p, x)[..., None, None]) * SEQUENCE
    bias = np.ones((HEADS, TIME, TIME), "float32")
    return lj.attention(q, q, q, mask=np.tri(TIME, dtype=bool), bias=bias)


# Of the weights, x (N, FEATURES), y (N,) and a column t (N, 1).
CORRECT = {
    "time embedding": lambda p, x, y, t: y[:, None] * p["vector"],
    "times given as a column": lambda p, x, y, t: (t * p["vector"]) @ p["out"],
    "fixed frequencies": lambda p, x, y, t: t * BINS + t * jnp.arange(WIDTH) + p["b"],
    "radial basis": lambda p, x, y, t: (t - p["vector"]) ** 2 @ p["out"],
    "vector quantisation": quantised,
    "pairwise ranking": lambda p, x, y, t: (score(p, x) - score(p, x)[:, 0]) * (y[:, None] > y),
    "contrastive": lambda p, x, y, t: score(p, x)[:, 0][:, None] - score(p, 2 * x[:7])[:, 0],
    "positional table": lambda p, x, y, t: jnp.arange(len(x))[:, None] / p["vector"],
    "a gate on a vector": lambda p, x, y, t: (score(p, x) * p["vector"]) @ p["out"],
    "thresholds": lambda p, x, y, t: (score(p, x) - p["vector"].cumsum()) * (t > BINS),
    "mixture": lambda p, x, y, t: jax.nn.logsumexp(unwrap(score(p, x) * BINS), 1),
    "square mask": attended,
}


def loss_of(model):
    return lambda *args: unwrap(model(*args)).mean()


def batch(size):
    return normal(size, FEATURES), normal(size), normal(size, 1)


def all_losses(p, *batch):
    return sum(loss_of(model)(p, *batch) for model in CORRECT.values())


@pytest.mark.parametrize("size", range(1, 41))
def test_correct_models_are_accepted_at_every_batch_size(size):
    """That includes each of their widths."""
    jax.eval_shape(auditing(all_losses), PARAMS, *batch(size))


@pytest.mark.parametrize("size", [WIDTH, CODES, TIME])
def test_they_are_accepted_at_their_widths_on_variables_and_bare_weights(size):
    arrays = batch(size)
    variables = [*map(lj.Variable, arrays)]
    jax.eval_shape(lambda: all_losses(PARAMS, *arrays) + all_losses(PARAMS, *variables))
    jax.eval_shape(auditing(lj.grad(all_losses)), PARAMS, *variables)
    jax.eval_shape(auditing(lambda p, *xs: all_losses(bare(p), *xs)), PARAMS, *arrays)


def bare(params):
    return {name: params[name].value for name in WEIGHTS}


def test_they_give_what_plain_jax_gives():
    arrays = batch(WIDTH)
    expected = float(jax.jit(all_losses)(WEIGHTS, *arrays))
    trainer = lj.Trainer(all_losses, optax.sgd(0.1))
    assert trainer.evaluate(PARAMS, [arrays])["loss"] == pytest.approx(expected, rel=1e-5)
    y, vector = arrays[1], WEIGHTS["vector"]
    for kind in (jnp.asarray, lj.Variable):

        def differences(p, y, kind=kind):
            return kind(y)[:, None] - p["vector"]

        np.testing.assert_allclose(differences(PARAMS, y), np.subtract.outer(y, vector))
        np.testing.assert_allclose(lj.predict(differences, PARAMS, y), np.subtract.outer(y, vector))


def test_weights_in_a_plain_dict_are_told_by_their_use():
    jax.eval_shape(auditing(jax.grad(all_losses)), WEIGHTS, *batch(WIDTH))


def temporal_difference(p, x, y, t):
    return (score(p, x) - y - jax.lax.stop_gradient(unwrap(score(p, 2 * x)))[:, 0]) ** 2


MISTAKES = {
    "squares": lambda p, x, y, t: (score(p, x) - y) ** 2,
    "summed by example": lambda p, x, y, t: ((y - score(p, x)) ** 2).mean(-1),
    "targets as a column": lambda p, x, y, t: abs(score(p, x)[:, 0] - t),
    "bootstrapped": lambda p, x, y, t: temporal_difference(p, x, y * 0, t),
    "where": lambda p, x, y, t: jnp.where(y > 0, unwrap(score(p, x)), 0),
    "flattened": lambda p, x, y, t: (score(p, x) - y).ravel() ** 2,
    "density": lambda p, x, y, t: jax.scipy.stats.norm.logpdf(y, unwrap(score(p, x))),
    "optax": lambda p, x, y, t: optax.sigmoid_binary_cross_entropy(score(p, x), y),
    "optax's Huber": lambda p, x, y, t: optax.huber_loss(unwrap(score(p, x)), y),
    "optax's focal": lambda p, x, y, t: optax.sigmoid_focal_loss(unwrap(score(p, x)), y),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_predictions_against_targets_are_refused(name):
    loss, arrays = loss_of(MISTAKES[name]), batch(WIDTH)
    trainer = lj.Trainer(loss, optax.sgd(0.1))
    for call in (
        lambda: lj.jit(loss)(PARAMS, *arrays),
        lambda: lj.jit(lj.grad(loss))(PARAMS, *arrays),
        lambda: lj.jit(jax.grad(loss))(WEIGHTS, *arrays),
        lambda: lj.jit(lambda p: loss(p, *arrays))(PARAMS),
        lambda: trainer.evaluate(PARAMS, [arrays]),
    ):
        with pytest.raises(lj.ShapeError, match="all pairs"):
            call()


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, lj.Variable])
def test_a_layers_column_is_refused_eagerly_and_under_plain_jit(kind):
    model = nn.Sequential(nn.Linear(FEATURES, 1), lj.sigmoid)
    params, (x, y, _) = model.init(KEY), batch(4)
    for f in (lambda p: model(p, x) - kind(y), lambda p: kind(y) == (model(p, x) > 0.5)):
        for call in (f, jax.jit(f)):
            with pytest.raises(lj.ShapeError, match="all pairs"):
                call(params)


def test_a_whole_program_tells_bins_from_targets():
    def nearest(p, x):
        return abs(score(p, x) - BINS).argmin(1)

    x = batch(WIDTH)[0]
    np.testing.assert_array_equal(lj.jit(nearest)(PARAMS, x), nearest(WEIGHTS, x))


@pytest.mark.parametrize("loss", [lambda a, b: (a - b) ** 2, optax.sigmoid_binary_cross_entropy])
def test_a_loss_on_one_example_pairs_its_output_and_target_under_vmap(loss):
    def mean_loss(p, x, y):
        return jax.vmap(lambda x, y: loss(score(p, x), y).sum())(x, y).mean()

    x, y, _ = batch(WIDTH)
    expected = loss(score(WEIGHTS, x)[:, 0], y).mean().item()
    assert lj.jit(mean_loss)(PARAMS, x, y).item() == pytest.approx(expected, rel=1e-5)
