import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from tests.nn.values import KEY, normal, random_params

X = normal(3, 5, 8)
LAYER = nn.MultiHeadAttention(8, 2)
PARAMS = random_params(LAYER)


@pytest.mark.parametrize(
    "layer, x",
    [
        (nn.MultiHeadAttention(8, 4, key_heads=2), X[0]),
        (nn.TransformerBlock(8, 2), X),
        (nn.TransformerBlock(8, 2, norm_first=False), X[None]),
    ],
    ids=["shared heads", "block", "post-norm block"],
)
def test_a_prefill_and_single_steps_equal_the_causal_pass(layer, x):
    def step(params, cache, token):
        y, cache = layer.decode(params, token[..., None, :], cache)
        return cache, y[..., 0, :]

    @jax.jit
    def run(params, x):
        first, cache = layer.decode(params, x[..., :2, :], layer.init_cache(x.shape[:-2], 5))
        _, rest = lj.scan(step, params, cache, jax.numpy.moveaxis(x[..., 2:, :], -2, 0))
        return first, rest, layer(params, x, causal=True)

    first, rest, whole = map(np.asarray, run(random_params(layer), x))
    assert_allclose(np.concatenate([first, np.moveaxis(rest, 0, -2)], -2), whole, atol=1e-5)


def test_overflowing_the_cache_is_loud():
    x = X[:, :2]
    _, cache = LAYER.decode(PARAMS, x, LAYER.init_cache(3, 3))
    for decode in (LAYER.decode, lj.jit(LAYER.decode)):
        with pytest.raises(IndexError, match="overflows its cache: position 3 .* size 3"):
            decode(PARAMS, x, cache)
    assert np.isnan(jax.jit(LAYER.decode)(PARAMS, x, cache)[0].numpy()).all()
    with pytest.raises(IndexError, match="5 positions overflow a cache of length 3"):
        LAYER.decode(PARAMS, X, cache)
    with pytest.raises(lj.ShapeError, match=r"\(1, 2, 8\).*\(3, 2, 3, 4\)"):
        LAYER.decode(PARAMS, x[:1], cache)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_nothing_is_read_from_hidden_positions(dropout):
    layer = nn.MultiHeadAttention(8, 2, dropout)
    real = np.arange(4) < np.array([[4], [2], [0]])

    @jax.jit
    @functools.partial(lj.grad, argnums=(0, 1, 2), has_aux=True)
    def run(params, x, context):
        y, _ = lj.apply(layer, params, x, context, mask=real[:, None, None, :], key=KEY)
        return y.sum(), y

    clean = run(PARAMS, X, normal(3, 4, 8))
    spoiled = run(PARAMS, X, np.where(real[..., None], normal(3, 4, 8), np.nan))
    jax.tree.map(assert_array_equal, spoiled, clean)
    (_, for_x, for_context), y = spoiled
    assert_array_equal(y.numpy()[2], np.tile(PARAMS["out.bias"], (5, 1)))
    assert not np.asarray(for_x)[2].any() and not np.asarray(for_context)[~real].any()


def test_dropout_of_the_weights_is_unbiased_and_stays_causal():
    layer = nn.MultiHeadAttention(8, 2, 0.25)
    x = np.concatenate([X[0, :4], np.full((1, 8), np.nan, np.float32)])
    run = jax.jit(lambda x: lj.apply(layer, PARAMS, x, causal=True, key=KEY)[0])
    samples = run(np.tile(x, (4000, 1, 1))).numpy()
    assert np.isnan(samples[:, 4]).all() and samples[:, :4].std(0).min() > 0.01
    expected = jax.jit(lambda x: layer(PARAMS, x, causal=True))(x[:4])
    assert_allclose(samples[:, :4].mean(0), expected, atol=0.06)


def test_bad_masks_and_contexts():
    with pytest.raises(TypeError, match="boolean"):
        LAYER(PARAMS, X, mask=np.array([0, 0, 0, -np.inf, -np.inf]))
    with pytest.raises(lj.ShapeError, match=r"\(3, 2, 5, 5\).*\(3, 5\).*mask\[:, None, None, :\]"):
        LAYER(PARAMS, X, mask=np.ones((3, 5), bool))
    with pytest.raises(lj.ShapeError, match=r"\(3, 5, 8\).*\(2, 5, 8\)"):
        LAYER(PARAMS, X, X[:2])


def test_a_mask_without_batch_axes_is_shared():
    masked, causal = jax.jit(
        lambda x: (LAYER(PARAMS, x, mask=np.tri(5, dtype=bool)), LAYER(PARAMS, x, causal=True))
    )(X[None])
    assert_allclose(masked, causal, atol=1e-6)
