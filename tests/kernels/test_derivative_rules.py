"""The ops whose derivatives are written by hand, against JAX's derivatives of their formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from tests.kernels.compare import (
    assert_close,
    assert_same,
    bare,
    first_order,
    higher_order,
    normal,
)

LABELS = np.array([2, -100, 0])


def cross_entropy(x):
    return -jax.nn.log_softmax(x)[np.arange(3), LABELS.clip(0)] * (LABELS >= 0)


def standardized(x, eps, axis, ddof=0):
    spread = x.var(axis, keepdims=True, ddof=ddof)
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(spread + eps)


PAIRS = {
    "gelu": (lj.gelu, lambda x: jax.nn.gelu(x, False)),
    "tanh gelu": (lambda x: lj.gelu(x, True), jax.nn.gelu),
    "layer_norm with a traced eps": (
        lambda x: lj.layer_norm(x, eps=x[0, 0] ** 2),
        lambda x: standardized(x, x[0, 0] ** 2, -1),
    ),
    "normalize": (lambda x: lj.normalize(x, 0), lambda x: standardized(x, 1e-6, 0, ddof=1)),
    "group_norm": (
        lambda x: lj.group_norm(x[None], 2)[0],
        lambda x: standardized(x.reshape(3, 2, 2), 1e-5, (0, 2)).reshape(3, 4),
    ),
    "cross-entropy": (
        lambda x: lj.softmax_cross_entropy(x, LABELS, reduction="none"),
        cross_entropy,
    ),
    "linear": (lambda x: lj.linear(x, x.T, x[:, 0]), lambda x: x @ x.T + x[:, 0]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_first_and_second_derivatives(name):
    def measure(f, x):
        return first_order(f, x), higher_order(f, x)

    assert_same(*PAIRS[name], normal(0, (3, 4)), measure)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_relu_far_from_zero(approximate):
    x = jnp.array([-1e30, -1e8, -1e3, -20, 20, 1e3, 1e8, 1e30])
    gelu = bare(functools.partial(lj.gelu, approximate=approximate))
    value, slope = jax.jit(lambda x: jax.jvp(gelu, (x,), (jnp.ones(8),)))(x)
    np.testing.assert_allclose(value, np.maximum(x, 0), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope, x > 0, atol=1e-5)


def test_layer_norm_of_values_far_from_zero():
    y = lj.layer_norm(np.arange(4, dtype=np.float32) + np.full((2048, 1), 10000, np.float32))
    assert_close(y.numpy()[-1], np.array([-3, -1, 1, 3]) / 5**0.5)


def test_cross_entropy_at_the_extremes():
    logits = jnp.array([[1e4, -np.inf, 1e4], [np.nan, np.inf, 0], [-1e4, 1e4, -np.inf]])
    measure = jax.jit(jax.value_and_grad(bare(lj.softmax_cross_entropy)))
    loss, gradient = measure(logits, LABELS)
    assert_close(loss, np.float32((np.log(2) + 2e4) / 2))
    assert_close(gradient, np.array([[0.25, 0, -0.25], [0, 0, 0], [-0.5, 0.5, 0]]))
    loss, gradient = measure(logits, np.full(3, -100))
    assert loss == 0
    assert not gradient.any()
    assert np.isnan(measure(logits, np.array([3, -100, 0]))[0])


def test_ignore_does_not_wrap_round_to_a_class_of_narrow_labels():
    loss = lj.softmax_cross_entropy(np.zeros((1, 200)), np.array([-100 % 256], np.uint8))
    assert_close(loss.numpy(), np.log(np.float32(200)))
