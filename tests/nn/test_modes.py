"""Dropout and the norms: training against inference, and statistics in half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from tests.nn.values import KEY, normal, random_params

X = normal(3, 4)


def test_dropout_draws_a_new_mask_at_each_call_and_each_step():
    layer, ones = nn.Dropout(0.25), np.ones(2000, np.float32)

    def masks(params):
        steps = lj.scan(lambda p, c, _: (c, layer(p, ones)), params, 0, length=2)[1]
        return jnp.vstack([layer(params, ones).value, layer(params, ones).value, steps.value])

    y = np.asarray(jax.jit(lambda: lj.apply(masks, layer.init(KEY), key=KEY)[0])())
    assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    assert_allclose(y.mean(1), 1, atol=0.06)
    assert_allclose(np.corrcoef(y), np.eye(4), atol=0.1)


@pytest.mark.parametrize(
    "layer",
    [
        nn.MLP([4, 4, 4], dropout=0.5),
        nn.BatchNorm(4),
        nn.MultiHeadAttention(4, 2, dropout=0.5),
        nn.LoRA(nn.Linear(4, 4), 2, dropout=0.5),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_training_is_never_skipped_or_repeated_silently(layer):
    params = random_params(layer)

    def fails(f, advice):
        with pytest.raises(ValueError, match=advice):
            jax.eval_shape(f, params)

    def training(f):
        return lambda params: lj.apply(f, params, key=KEY)

    fails(lj.grad(lambda p: layer(p, X).sum()), "State the mode")
    fails(training(lambda p: jax.vmap(lambda x: layer(p, x))(X[None])), "lj.vmap")
    fails(training(lambda p: jax.lax.scan(lambda c, x: (c, layer(p, x)), 0, X[None])), "lj.scan")


def test_the_mode_is_not_needed_where_it_makes_no_difference():
    model = nn.Sequential(nn.TransformerBlock(4, 2), nn.BatchNorm(4))
    params = random_params(model).freeze("*running*")
    assert list(jax.eval_shape(lj.grad(lambda p: model(p, X).sum()), params)) == list(
        params.trainable
    )


def test_frozen_batch_norm_trains_as_it_infers():
    layer = nn.BatchNorm(4)
    params = random_params(layer).freeze("running_*")
    y, after = lj.apply(layer, params, X, training=True)
    assert_array_equal(y, layer(params, X))
    assert after == params


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 1, 1, 4), (0, 4)])
def test_batch_norm_cannot_train_on_one_value(shape):
    layer = nn.BatchNorm(4)
    with pytest.raises(lj.ShapeError, match="more than one value per feature"):
        lj.apply(layer, random_params(layer), np.ones(shape), training=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layer, shape",
    [(nn.LayerNorm(4), (4,)), (nn.GroupNorm(1, 2), (1, 2, 2)), (nn.BatchNorm(1), (4, 1))],
    ids=["LayerNorm", "GroupNorm", "BatchNorm"],
)
def test_a_large_offset_costs_no_accuracy(layer, shape, dtype):
    x = np.arange(10000.0, 10004.0).reshape(shape)
    y = jax.jit(lambda x: lj.apply(layer, layer.init(KEY, dtype), x)[0])(x)
    assert y.dtype == dtype
    expected, step = [-1.3416, -0.4472, 0.4472, 1.3416], max(float(jnp.finfo(dtype).eps), 1e-4)
    assert_allclose(y.numpy().astype(float).ravel(), expected, atol=step)


def test_float16_statistics_do_not_overflow():
    layer, x = nn.BatchNorm(1, affine=False), np.array([[-1000], [1000]], np.float16)
    y, after = jax.jit(lambda x: lj.apply(layer, layer.init(KEY), x))(x)
    assert y.dtype == np.float16
    assert_allclose(y, [[-1], [1]])
    assert_allclose(after["running_var"], [0.9 + 0.1 * 2e6], rtol=1e-6)
