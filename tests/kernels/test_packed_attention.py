"""`lj.attention` on packed rows, in each of its forms on a CPU."""

import functools

import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import kernels
from lampjax.kernels.common.attention import TILES_IN_CACHE
from lampjax.kernels.common.tiling import tiling_of
from lampjax.kernels.native.attention import NATIVE_ATTENTION
from lampjax.kernels.reference.attention import Operands, Options
from tests.kernels.compare import assert_close, bare, first_order, normal, quickly
from tests.kernels.test_attention import KEY, reference

SEGMENTS = np.stack(
    [np.repeat([1, 2, 3, 0, 4], [1, 70, 120, 150, 43]), np.repeat([7, 3, 0], [300, 80, 4])]
)
ARRAYS = normal(0, (2, 384, 2, 8), (2, 384, 1, 8), (2, 384, 1, 8))
LONG = pytest.mark.long


def with_nan_in(text):
    return [np.where(np.isin(SEGMENTS, text)[..., None, None], np.nan, x) for x in ARRAYS]


@pytest.mark.parametrize(
    ("entry", "rules"),
    [
        (NATIVE_ATTENTION, {"causal": True, "window": 90}),
        (NATIVE_ATTENTION, {}),
        (TILES_IN_CACHE, {"causal": True}),
        pytest.param(TILES_IN_CACHE, {}, marks=LONG),
        pytest.param(TILES_IN_CACHE, {"causal": True, "window": 260}, marks=LONG),
        pytest.param(None, {"causal": True}, marks=LONG),
    ],
    ids=lambda x: getattr(x, "name", str(x)),
)
def test_nothing_passes_between_texts_or_from_padding(monkeypatch, entry, rules):
    monkeypatch.setattr(kernels.attend, "implementations", (entry,) if entry else ())
    attend = bare(functools.partial(lj.attention, segments=SEGMENTS, **rules))
    formula = functools.partial(reference, segments=SEGMENTS, **rules)
    measure = quickly(functools.partial(first_order, attend))
    expected = quickly(functools.partial(first_order, formula))(*ARRAYS)
    assert_close(measure(*ARRAYS), expected)
    assert_close(measure(*with_nan_in(0)), expected)
    got = np.asarray(measure(*with_nan_in(2))[0])
    assert np.isnan(got[SEGMENTS == 2]).all()
    assert_close(got[SEGMENTS != 2], np.asarray(expected[0])[SEGMENTS != 2])


@LONG
def test_dropout_is_that_of_the_same_call_with_a_mask():
    mask = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (SEGMENTS[:, None] > 0)
    attend = functools.partial(lj.attention, causal=True, dropout=0.3, key=KEY)
    forms = (
        functools.partial(attend, segments=SEGMENTS),
        functools.partial(attend, mask=mask[:, None]),
    )
    assert_close(*(quickly(functools.partial(first_order, bare(f)))(*ARRAYS) for f in forms))


def test_the_tiles_of_short_texts_are_narrow():
    q = jax.ShapeDtypeStruct((1, 2, 4096, 8), np.float32)
    segments = (np.arange(4096) // 100 + 1)[None, None, None]
    plan = tiling_of(Options(1.0, causal=True), Operands(q, q, q, segments=segments), 2**20)
    first, end = (np.reshape(x, (-1, plan.strips[0].rows)) for x in plan.key_ranges[:2])
    assert (end.max(1) - first.min(1)).max() <= plan.key_ranges.widths[0] <= 256


@pytest.mark.parametrize(
    ("segments", "error", "words"),
    [
        ([[1, 2, 1]], ValueError, "two separate places"),
        ([[1, 0, 1]], ValueError, "two separate places"),
        ([[1, 1, -1]], ValueError, "negative"),
        ([[1.0, 1.0, 2.0]], TypeError, "must hold integers"),
        ([[True, True, False]], TypeError, "must hold integers"),
        ([[1, 1]], lj.ShapeError, r"\(batch, time\) = \(1, 3\)"),
    ],
)
def test_bad_segments(segments, error, words):
    x = np.ones((1, 3, 1, 2))
    with pytest.raises(error, match=words):
        lj.attention(x, x, x, segments=segments)
