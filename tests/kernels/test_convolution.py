import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lampjax as lj
from tests.kernels.compare import (
    assert_same,
    bare,
    first_order,
    higher_order,
    mapped,
    normal,
    quickly,
)

LAYOUT = ("NHWC", "HWIO", "NHWC")


def pair(value):
    return value if isinstance(value, tuple) else (value, value)


def reference(x, w, stride=1, padding="valid", dilation=1, groups=1):
    pads = padding.upper() if isinstance(padding, str) else [(p, p) for p in pair(padding)]
    return lax.conv_general_dilated(x, w, pair(stride), pads, None, pair(dilation), LAYOUT, groups)


def scattered(x, w, stride=1, padding=0, output_padding=0, dilation=1):
    """The transposed convolution as its definition gives it."""
    s, p, extra, d = map(pair, (stride, padding, output_padding, dilation))
    reach = [(x.shape[1 + i] - 1) * s[i] + 1 for i in (0, 1)]
    size = [reach[i] + (w.shape[i] - 1) * d[i] + extra[i] for i in (0, 1)]
    y = jnp.zeros((len(x), *size, w.shape[3]))
    for a, b in np.ndindex(w.shape[:2]):
        top, left = a * d[0], b * d[1]
        y = y.at[:, top : top + reach[0] : s[0], left : left + reach[1] : s[1]].add(x @ w[a, b])
    return y[:, p[0] : size[0] - p[0], p[1] : size[1] - p[1]]


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((9, 6, 5, 8), (3, 3, 8, 20), {"padding": "same"}),
        ((2, 6, 7, 1), (3, 2, 1, 4), {"padding": (3, 0)}),
        ((8, 8, 7, 9), (3, 3, 9, 8), {"stride": 2, "padding": 1}),
        ((2, 10, 8, 5), (1, 1, 5, 3), {"stride": (3, 2)}),
        ((2, 9, 8, 3), (4, 4, 3, 5), {"stride": 4}),
        ((8, 9, 9, 8), (2, 3, 8, 8), {"stride": (2, 1), "dilation": 2, "padding": "same"}),
        ((2, 7, 6, 4), (3, 3, 1, 4), {"groups": 4, "stride": 2, "padding": "same"}),
        ((3, 6, 6, 6), (3, 2, 2, 9), {"groups": 3, "stride": (1, 2), "padding": 1}),
        ((3, 7, 12, 16), (3, 3, 16, 32), {"padding": "same"}),
        ((2, 13, 10, 80), (3, 3, 80, 16), {"padding": (0, 1)}),
    ],
)
def test_conv2d_and_its_gradients(x, w, options, both_forms):
    ours, theirs = (functools.partial(f, **options) for f in (lj.conv2d, reference))
    assert_same(ours, theirs, normal(0, x, w))


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 4), {"stride": 2, "padding": 1, "output_padding": (1, 0)}),
        ((2, 1), {"stride": 3, "padding": (2, 0), "output_padding": 4}),
        ((2, 2), {"stride": (2, 1), "dilation": 3, "padding": 1}),
    ],
)
def test_conv2d_transpose_and_its_gradients(kernel, options):
    ours, theirs = (functools.partial(f, **options) for f in (lj.conv2d_transpose, scattered))
    assert_same(ours, theirs, normal(1, (2, 4, 3, 3), (*kernel, 3, 5)))


@pytest.mark.parametrize("measure", [higher_order, mapped((1, None)), mapped((None, 2))])
def test_under_transforms(measure):
    ours, theirs = (functools.partial(f, stride=(2, 1), padding=1) for f in (lj.conv2d, reference))
    x, w = normal(2, (2, 4, 3, 9), (2, 2, 9, 3))
    assert_same(ours, theirs, (x, w / 6), measure)


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_a_transposed_3_by_3_convolution(padding):
    ours, theirs = (functools.partial(f, padding=padding) for f in (lj.conv2d_transpose, scattered))
    x, w = normal(1, (4, 12, 11, 16), (3, 3, 16, 32))
    assert_same(ours, theirs, (x, w / 12))


@pytest.mark.cpu
def test_a_3_by_3_convolution_is_exact_on_whole_numbers_and_keeps_to_its_windows():
    x, w = (np.round(4 * a) for a in normal(4, (2, 11, 11, 16), (3, 3, 16, 16)))
    x[0, 4, 5, 0], x[1, 10, 0, 3] = np.nan, np.nan
    np.testing.assert_array_equal(lj.conv2d(x, w, padding=1), reference(x, w, padding=1))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 7, 9, 3), (3, 3, 3, 24), {"stride": 2, "padding": 1}),
        ((1, 5, 5, 200), (3, 3, 200, 70), {"padding": 1}),
        ((3, 5, 6, 16), (2, 3, 16, 16), {"padding": 1}),
        ((3, 5, 6, 24), (3, 3, 8, 12), {"groups": 3}),
        ((2, 6, 33, 20), (3, 5, 1, 20), {"groups": 20, "dilation": 2, "padding": 3}),
        ((2, 4, 40, 5), (1, 31, 1, 5), {"groups": 5, "stride": 2, "padding": (0, 15)}),
    ],
)
def test_bfloat16_is_rounded_once(x, w, options):
    """On small whole numbers, whose sums are exact in float32."""
    x, w = (np.round(4 * a) for a in normal(5, x, w))
    ours, theirs = (functools.partial(f, **options) for f in (lj.conv2d, reference))
    got = quickly(functools.partial(first_order, bare(ours)))(
        *(a.astype(jnp.bfloat16) for a in (x, w))
    )
    expected = quickly(functools.partial(first_order, theirs))(x, w)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b.astype(jnp.bfloat16))


def test_a_nan_reaches_only_the_cells_that_the_kernel_spreads_it_to(both_forms):
    x, w = normal(3, (1, 4, 4, 2), (3, 3, 2, 8))
    x[0, 1, 1, 0] = np.nan
    expected = np.zeros((9, 9), bool)
    expected[2:5, 2:5] = True
    assert (np.isnan(lj.conv2d_transpose(x, w, stride=2).numpy()[0, :, :, 0]) == expected).all()


@pytest.mark.cpu
def test_gradients_inside_a_loop_keep_the_layout_that_has_fast_code(jax_forms):
    def loss(w, x):
        return lj.conv2d(lj.conv2d(x, w, stride=2, padding=1), w, padding=1).square().sum().value

    def train(w, x, steps):
        return lax.fori_loop(0, steps, lambda _, w: w - jax.grad(loss)(w, x), w)

    text = jax.jit(train).lower(*normal(4, (3, 3, 8, 8), (2, 4, 4, 8)), 2).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}
    assert "rhs_reversal" not in text


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "words"),
    [
        ((2, 3, 8, 8), (3, 3, 3, 4), {}, lj.ShapeError, "Channels go last"),
        ((2, 2, 2, 3), (3, 3, 3, 4), {}, lj.ShapeError, "does not fit"),
        ((2, 8, 8, 4), (3, 3, 2, 3), {"groups": 2}, lj.ShapeError, "do not divide"),
        ((2, 8, 8, 3), (3, 3, 3, 4), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((2, 8, 8, 3), (3, 3, 3, 4), {"padding": "full"}, ValueError, "padding is"),
        ((2, 8, 8, 3), (3, 3, 3, 4), {"dilation": 1.5}, TypeError, "dilation is an integer"),
    ],
)
def test_bad_arguments(x, w, options, error, words):
    with pytest.raises(error, match=words):
        lj.conv2d(np.ones(x), np.ones(w), **options)
