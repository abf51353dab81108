"""Random ops against their distributions."""

import math

import jax
import numpy as np
import pytest

import lampjax as lj

KEY, OTHER = jax.random.key(1), jax.random.key(2)
N = 40_000
ONES = np.ones((200, 200), np.float32)
normal_cdf = np.vectorize(lambda x: (1 + math.erf((x - 1) / 2 / math.sqrt(2))) / 2)


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda key: lj.random.normal(key, (N,), 1, 2), normal_cdf),
        (lambda key: lj.noise(ONES.ravel(), 2, key=key), normal_cdf),
        (lambda key: lj.random.uniform(key, [N], -1, 3), lambda x: (x + 1) / 4),
        (lambda key: lj.random.gumbel(key, N, 1, 2), lambda x: np.exp(-np.exp((1 - x) / 2))),
    ],
)
def test_samples_follow_their_distribution(draw, cdf):
    sample = draw(KEY).numpy()
    assert np.isfinite(sample).all()
    assert (sample == draw(KEY).numpy()).all()
    assert abs(np.corrcoef(sample, draw(OTHER).numpy())[0, 1]) < 4 / N**0.5
    # Kolmogorov-Smirnov, at a level of 0.001.
    assert np.abs(cdf(np.sort(sample)) - np.arange(N) / N).max() < 1.95 / N**0.5


def test_uniform_never_reaches_high():
    assert lj.random.uniform(KEY, N, 2**23, 2**23 + 1).numpy().max() < 2**23 + 1


def assert_share(hits, p):
    assert abs(hits.mean() - p) < 4 * math.sqrt(p * (1 - p) / hits.size)


def test_bernoulli_takes_a_probability_for_each_entry():
    sample = lj.random.bernoulli(KEY, (N, 3), [0, 0.3, 1], 2).numpy()
    assert set(sample[:, 0]) == {0} and set(sample[:, 1]) == {0, 2} and set(sample[:, 2]) == {2}
    assert_share(sample[:, 1] > 0, 0.3)


@pytest.mark.parametrize(
    ("drop", "shared"),
    [
        (lambda x, key: lj.dropout(x, 0.2, key=key), ()),
        (lambda x, key: lj.dropout_dim(x, 1, 0.2, key=key), (1,)),
        (lambda x, key: lj.dropout_batch(x, 0.2, key=key), (1, 2)),
        (lambda x, key: lj.block_dropout(x, 0.2, key=key), (0, 1, 2)),
    ],
)
def test_dropouts_share_draws_along_their_axes_only(drop, shared):
    x = np.ones((2, 3, 4), np.float32)
    results = jax.jit(jax.vmap(drop, (None, 0)))(x, jax.random.split(KEY, 4000)).numpy()
    assert set(np.unique(results)) == {0, 1.25}
    dropped = results == 0
    assert_share(dropped[:, 0, 0, 0], 0.2)
    for axis in range(3):
        first, second = (dropped.take(i, axis + 1)[:, 0, 0] for i in (0, 1))
        assert_share(first & second, 0.2 if axis in shared else 0.04)


def test_the_ends_of_the_rate():
    def summed(x, rate):
        return lj.dropout(x, rate, key=KEY).sum().value

    for f in (jax.value_and_grad(summed), jax.jit(jax.value_and_grad(summed))):
        for rate, slope in ((0.0, 1), (1.0, 0)):
            value, gradient = f(ONES[0], rate)
            assert value == 200 * slope and (gradient == slope).all()
    assert np.isnan(jax.jit(summed)(ONES[0], 1.5))


@pytest.mark.parametrize("f", [lj.dropout, lj.dropout_batch, lj.block_dropout, lj.noise])
def test_options(f):
    assert (f(ONES[0], 0.5, key=None, train=False).numpy() == 1).all()
    with pytest.raises(TypeError, match="key"):
        f(ONES[0], 0.5, key=None)
    for bad in (-0.1, math.nan, *([] if f is lj.noise else [1.5])):
        with pytest.raises(ValueError, match=f"{f.__name__}: .*{bad}"):
            f(ONES[0], bad, key=KEY, train=False)


def test_dropout_masks_are_independent_between_keys_and_between_places():
    ones = np.ones((512, 512), np.float32)
    masks = [lj.dropout(ones, 0.5, key=jax.random.key(seed)).numpy() - 1 for seed in range(4)]
    shifts = [(0, 1), (1, 0), (1, 1), (0, 2), (0, 256), (256, 0)]
    masks += [np.roll(masks[0], shift, (0, 1)) for shift in shifts]
    vectors = np.reshape([ones, *masks], (len(masks) + 1, -1))
    # Each is a mean of 512² signs. For independent ones, that has a deviation of 1 / 512.
    np.testing.assert_allclose(vectors @ vectors.T / ones.size, np.eye(len(vectors)), atol=4 / 512)
