"""What ops promise for extreme values and mistakes also holds where native kernels run them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.core import context
from tests.kernels.compare import assert_close_in_half, bare, first_order, normal, quickly

EXTREMES = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 100, -100, 3, -3, 1, 0, 1e-30])


def in_both_forms(f, *args):
    """The result and its gradients, from the kernels and from plain JAX."""
    fast = quickly(functools.partial(first_order, bare(f)))(*args)
    with context.changed(portable=True):
        return fast, quickly(functools.partial(first_order, bare(f)))(*args)


def assert_alike(got, expected):
    """A gradient counts only where the plain form's, and the result, are finite."""
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-5, atol=1e-6)
    for ours, theirs in zip(got[1], expected[1], strict=True):
        counts = np.isfinite(theirs) & np.isfinite(expected[0])
        np.testing.assert_allclose(
            np.where(counts, ours, 0), np.where(counts, theirs, 0), 1e-4, 1e-5
        )


@pytest.mark.parametrize(
    "f", [lj.sigmoid, lj.silu, lj.gelu, functools.partial(lj.gelu, approximate=True), lj.softplus]
)
def test_activations(f):
    x = np.concatenate([EXTREMES, np.linspace(-12, 12, 2**15, dtype=np.float32)])
    assert_alike(*in_both_forms(f, x))


@pytest.mark.parametrize(
    "f", [lj.binary_cross_entropy_with_logits_loss, lj.l1_loss, lj.mse_loss, lj.smooth_l1_loss]
)
def test_losses(f):
    x, target = np.meshgrid(np.tile(EXTREMES, 1000), np.float32([0, 0.25, 1]), indexing="ij")
    assert_alike(*in_both_forms(functools.partial(f, reduction="none"), x, target))


@pytest.mark.parametrize("f", [lj.softmax, lj.log_softmax, lj.l2_normalize])
def test_rows(f):
    (x,) = normal(0, (200, 198))
    x[:12], x[12:24, 197], x[24:36, :40] = EXTREMES[:, None], EXTREMES, EXTREMES[:, None]
    x[11] = x[35] = 0  # The gradient of a tiny vector's direction is all rounding.
    assert_alike(*in_both_forms(f, x))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_bad_id_spoils_its_own_row_alone(dtype):
    table, ids = normal(0, (50, 40))[0].astype(dtype), np.arange(1000) % 50
    ids[[7, 999]] = 50, -1
    rows, (of_table,) = quickly(lambda x, i: first_order(bare(lambda x: lj.lookup(x, i)), x))(
        table, ids
    )
    expected = np.where((ids % 50 == ids)[:, None], np.float32(table)[ids % 50], np.nan)
    np.testing.assert_array_equal(np.float32(rows), expected)
    assert np.isnan(np.float32(of_table)).any(1).tolist() == [True] + [False] * 49
    with pytest.raises(IndexError):
        lj.lookup(table, ids)


@pytest.mark.parametrize("squash", [lj.sigmoid, lj.softmax])
def test_probabilities_are_still_refused_as_logits(squash):
    with pytest.raises(ValueError, match="takes logits"):
        lj.jit(lambda x, y: lj.softmax_cross_entropy(squash(x), y))(
            np.ones((512, 256), np.float32), np.zeros(512, np.int32)
        )


def test_an_lstm_in_bfloat16_follows_the_same_in_float32():
    layer, x = nn.LSTM(64, 37), normal(0, (9, 7, 64))[0].astype(jnp.bfloat16)
    params = layer.init(jax.random.key(0), "bfloat16")

    def passes(dtype):
        return first_order(lambda x: layer(params.astype(dtype), x)[0].value, x.astype(dtype))

    assert_close_in_half(*quickly(lambda: (passes("bfloat16"), passes("float32")))())
