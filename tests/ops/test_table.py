"""What every op does: input kinds, dtypes, transforms, derivatives, bad indices and NaN."""

import doctest
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from tests.ops.table import NOT_OPS, TABLE, quick_jit


def each(samples):
    return pytest.mark.parametrize("sample", samples, ids=operator.attrgetter("name"))


def close(got, want, tolerance):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=False)


def score(y):
    """A scalar that depends on each finite entry of y in its own, curved way."""
    y = jnp.where(jnp.isinf(y), 0, y).astype(jnp.promote_types(y.dtype, jnp.float32)).ravel()
    return ((y + y * y / 8) * np.cos(np.arange(y.size, dtype=y.dtype))).sum()


WITH_TENSORS = [sample for sample in TABLE if sample.tensors]
WITH_FLOATS = [sample for sample in TABLE if sample.floats]


def test_every_public_op_is_in_the_table():
    public = {*lj.ops.__all__, *(f"random.{name}" for name in lj.random.__all__)}
    assert public - NOT_OPS == {sample.name for sample in TABLE}


def test_every_op_has_an_example():
    for sample in TABLE:
        docstring = operator.attrgetter(sample.name)(lj).__doc__
        assert doctest.DocTestParser().get_examples(docstring), sample.name


@each(WITH_TENSORS)
def test_takes_every_kind_of_input(sample):
    want = sample(*sample.tensors)
    for kind, result in [
        (lj.Variable, lj.Variable),
        (lj.Constant, lj.Constant),
        (jnp.asarray, lj.Variable),
        (lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x, lj.Variable),
        (np.ndarray.tolist, lj.Variable),
    ]:
        got = sample(*map(kind, sample.tensors))
        assert type(got) is result
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)
    first, *rest = sample.tensors
    assert type(sample(lj.Constant(first), *rest)) is lj.Constant
    assert type(sample(lj.Variable(first), *map(lj.Constant, rest))) is lj.Variable


@each([sample for sample in TABLE if not sample.tensors])
def test_creation_gives_32_bits_in_any_mode(sample):
    want = sample()
    with jax.enable_x64():
        got = jax.jit(sample)()
    assert type(want) is type(got) is lj.Variable
    assert want.dtype == got.dtype == (np.int32 if "axes" in sample.name else np.float32)
    close(got, want, 1e-6)


@each(WITH_TENSORS)
def test_jit_vmap_batch_axes_and_negative_axes(sample):
    second = [x * np.float32(0.9) if x.dtype.kind == "f" else x for x in sample.tensors]
    stacked = [np.stack(pair) for pair in zip(sample.tensors, second, strict=True)]
    mixed = [b if i in sample.batch else sample.tensors[i] for i, b in enumerate(second)]

    @quick_jit
    def transformed(*xs):
        batched = [x if i in sample.batch else x[0] for i, x in enumerate(xs)]
        return jax.vmap(sample)(*xs), sample(*batched, from_end=True)

    mapped, batched = transformed(*stacked)
    want = sample(*sample.tensors)
    close(mapped, [want, sample(*second)], 1e-5)
    close(batched, [want, sample(*mixed)] if sample.batch else want, 1e-5)


@each(WITH_FLOATS)
def test_float64_derivatives_match_finite_differences(sample):
    rng = np.random.default_rng(0)
    start = [sample.tensors[i].astype(np.float64) for i in sample.floats]
    direction = [rng.normal(size=x.shape) for x in start]

    def along(t):
        y = sample.on_floats(*(x + t * v for x, v in zip(start, direction, strict=True)))
        assert y.dtype in (np.float64, np.int32, bool)
        return score(y.astype(np.float64))

    @quick_jit
    def derivatives(t):
        value, forward = jax.jvp(along, (t,), (1.0,))
        reverse, second = jax.value_and_grad(jax.grad(along))(t)
        return jnp.stack([value, forward, reverse, second])

    h = 1e-6
    with jax.enable_x64():
        below, at, above = (np.asarray(derivatives(t)) for t in (-h, 0.0, h))
    slopes = (above - below) / (2 * h)
    assert np.isfinite(at).all()
    if sample.true_gradient:
        close(at[1:], [slopes[0], slopes[0], slopes[2]], 1e-6)


LOSSES = "_loss|entropy|hinge|kl_divergence|pick_neg_log_softmax"


@each(WITH_FLOATS)
def test_half_precision_is_kept_and_accurate(sample):
    floats = [sample.tensors[i] for i in sample.floats]
    want = sample.on_floats(*floats)
    halves = [[x.astype(dtype) for x in floats] for dtype in (jnp.bfloat16, np.float16)]
    results = quick_jit(lambda halves: [sample.on_floats(*xs) for xs in halves])(halves)
    for xs, got in zip(halves, results, strict=True):
        keeps = want.dtype == np.float32 and not re.search(LOSSES, sample.name)
        assert got.dtype == (xs[0].dtype if keeps else want.dtype)
        close(got, want, 2 * float(jnp.finfo(xs[0].dtype).eps))
    gradients = jax.eval_shape(jax.grad(lambda xs: score(sample.on_floats(*xs))), halves[0])
    assert {g.dtype for g in gradients} == {halves[0][0].dtype}


@each(TABLE)
def test_lowers_for_accelerators(sample):
    def step(floats):
        return jax.value_and_grad(lambda xs: score(sample.on_floats(*xs)))(floats)

    floats = [sample.tensors[i] for i in sample.floats]
    exported = jax.export.export(jax.jit(step), platforms=("cuda", "tpu"))(floats)
    assert [x.shape for x in exported.out_avals] == [(), *(x.shape for x in floats)]


@each([sample for sample in WITH_TENSORS if sample.batch])
def test_takes_a_symbolic_batch_size(sample):
    (size,) = jax.export.symbolic_shape("batch")
    shapes = [
        jax.ShapeDtypeStruct((size, *x.shape) if i in sample.batch else x.shape, x.dtype)
        for i, x in enumerate(sample.tensors)
    ]
    result = jax.eval_shape(lambda *xs: sample(*xs, from_end=True), *shapes)
    assert result.shape == (size, *sample(*sample.tensors).shape)


@each(WITH_TENSORS)
def test_needs_no_rank_promotion(sample):
    floats = [sample.tensors[i] for i in sample.floats]
    with jax.numpy_rank_promotion("raise"):
        gradients = jax.eval_shape(jax.grad(lambda xs: score(sample.on_floats(*xs))), floats)
    assert [g.shape for g in gradients] == [x.shape for x in floats]


@each([sample for sample in WITH_FLOATS if not sample.partial])
def test_no_nan_is_swallowed(sample):
    if sample(*sample.tensors).dtype != np.float32:
        return  # Masks and positions have no NaN to show.
    for i in sample.floats:
        for place in np.ndindex(sample.tensors[i].shape):
            for nan in (np.nan, -np.nan):
                tensors = [x.copy() for x in sample.tensors]
                tensors[i][place] = nan
                assert np.isnan(sample(*tensors).numpy()).any(), (i, place)


@each([sample for sample in TABLE if sample.index])
def test_a_bad_index_raises_or_gives_nan(sample):
    checked = lj.jit(sample)

    @jax.jit
    def plain(*tensors):
        y, pullback = jax.vjp(lambda x: sample(x, *tensors[1:]).value, tensors[0])
        return y, pullback(jnp.ones_like(y))[0]

    *others, index = sample.tensors
    for bad in (4, -5, 2**31 - 1, *([-1] if sample.index == "id" else [])):
        spoiled = index.copy()
        spoiled.flat[-1] = bad
        for f in (sample, checked):
            with pytest.raises(IndexError, match=rf"{sample.name}: \w+ {bad} is out of range"):
                f(*others, spoiled)
        value, gradient = plain(*others, spoiled)
        assert np.isnan(value).any()
        assert not others or np.isnan(gradient).any()
    with pytest.raises(TypeError, match=f"{sample.name}: .*integers"):
        sample(*others, index.astype(np.float32))
    with pytest.raises(ValueError, match="does not fit"):
        sample(*others, index.astype(np.int64) + 2**32)
