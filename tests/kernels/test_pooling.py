import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax.core import context
from tests.kernels.compare import assert_same, higher_order, mapped, normal


def windows(x, fill, window, stride, pads):
    """(N, rows, columns, cells of the window, C)"""
    x = jnp.pad(x, ((0, 0), *pads, (0, 0)), constant_values=fill)
    rows, columns = (
        np.arange(0, n - k + 1, s)[:, None] + np.arange(k)
        for n, k, s in zip(x.shape[1:3], window, stride, strict=True)
    )
    cells = x[:, rows[:, None, :, None], columns[None, :, None, :]]
    return jax.lax.collapse(cells, 3, 5)


def first_maximum(x, *geometry):
    cells = windows(x, -np.inf, *geometry)
    return jnp.take_along_axis(cells, cells.argmax(3, keepdims=True), 3)[:, :, :, 0]


CASES = [
    ((2, 2), (2, 2), "valid", ((0, 0), (0, 0))),
    ((3, 3), (2, 2), 1, ((1, 1), (1, 1))),
    ((2, 3), (3, 1), "same", ((0, 1), (1, 1))),
    ((6, 5), (1, 2), "valid", ((0, 0), (0, 0))),
]


@pytest.mark.parametrize(("window", "stride", "padding", "pads"), CASES)
def test_pools_and_their_gradients_with_many_ties(window, stride, padding, pads):
    def ours(x):
        pools = lj.max_pool2d, lj.avg_pool2d
        return lj.stack([pool(x, window, stride=stride, padding=padding) for pool in pools])

    def theirs(x):
        geometry = window, stride, pads
        return jnp.stack([first_maximum(x, *geometry), windows(x, 0, *geometry).mean(3)])

    assert_same(ours, theirs, [normal(0, (2, 7, 8, 3))[0].round()])


@pytest.mark.parametrize("measure", [higher_order, mapped((2,))])
def test_under_transforms(measure):
    ours = functools.partial(lj.max_pool2d, window=(3, 2), stride=2)
    theirs = lambda x: first_maximum(x, (3, 2), (2, 2), ((0, 0), (0, 0)))  # noqa: E731
    assert_same(ours, theirs, normal(1, (1, 5, 4, 2)), measure)


@pytest.mark.parametrize("window", [2, 8])
def test_a_nan_wins_its_window_wherever_it_stands(window):
    x = np.ones((window**2, window**2, 128), np.float32)
    x[range(window**2), range(window**2), 0] = np.nan
    y = lj.max_pool2d(x.reshape(-1, window, window, 128), window).numpy()
    assert np.isnan(y[..., 0]).all()
    assert (y[..., 1:] == 1).all()


def test_padding_never_takes_the_gradient():
    gradient = lj.grad(lambda x: lj.max_pool2d(x, 2, padding=1).sum())
    assert (np.asarray(jax.jit(gradient)(jnp.full((1, 2, 2, 1), -np.inf))) == 1).all()


def test_a_window_of_padding_alone_is_refused():
    with pytest.raises(ValueError, match="no real cell"):
        lj.max_pool2d(np.ones((1, 4, 4, 1)), 2, padding=2)


@pytest.mark.parametrize("size", [3, 6])
def test_on_a_gpu_padding_never_takes_the_gradient_of_minus_infinity(size):
    def gradient(x):
        return jax.grad(lambda x: lj.max_pool2d(x, size, padding=1).value.sum())(x)

    x = np.full((1, 2 * size - 2, size - 2, 1), -np.inf, np.float32)
    expected = np.zeros_like(x)
    expected[0, [0, size - 1], 0] = 1
    with context.changed(gpu=context.Gpu(0)):
        np.testing.assert_array_equal(jax.jit(gradient)(x), expected)
        x[0, 1, 0] = np.nan
        assert np.isnan(lj.max_pool2d(x, size, padding=1).numpy().ravel()).tolist() == [True, False]
