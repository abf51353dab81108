"""`lj.attention` against its formula, and its rules for what is hidden."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax.core import context
from tests.kernels.compare import (
    assert_close,
    assert_same,
    bare,
    first_order,
    higher_order,
    mapped,
    normal,
    quickly,
)

KEY = jax.random.key(0)


def reference(
    q, k, v, bias=0, mask=True, causal=False, scale=None, window=None, dropped=1, segments=None
):
    if segments is not None:
        rows, columns = segments[:, None, :, None], segments[:, None, None]
        mask = mask & (rows == columns) & (columns > 0)
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    back = np.arange(queries)[:, None] - np.arange(keys) + (keys - queries) * (causal == "end")
    allowed = mask & ((back >= 0) | (not causal)) & (back < (window or np.inf))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = jax.nn.softmax(jnp.where(allowed, scores + bias, -1e30)) * allowed
    return jnp.einsum("bhts,bshe->bthe", weights * dropped, v)


def operands(queries, keys):
    return normal(0, (2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, 5))


def random_mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.6


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (5, 7, {}),
        (70, 66, {"mask": random_mask(2, 1, 1, 66), "causal": "start"}),
        (3, 300, {"mask": random_mask(4, 3, 1), "scale": 1}),
        (100, 300, {"mask": random_mask(2, 4, 100, 300), "causal": "start"}),
        (100, 300, {"mask": random_mask(2, 4, 100, 300)}),
        (1, 9, {"causal": "end", "window": 4}),
        (90, 20, {"causal": "end"}),
        (270, 300, {"causal": "end", "window": 9}),
        (6, 6, {"window": 2}),
    ],
)
def test_attention_and_its_gradients(queries, keys, options):
    ours, theirs = (functools.partial(f, **options) for f in (lj.attention, reference))
    assert_same(ours, theirs, operands(queries, keys))


@pytest.mark.parametrize("length", [5, 70])
def test_a_bias_and_a_scale_can_be_learned(length):
    def with_both(f):
        return lambda q, k, v, bias, scale: f(q, k, v, bias=bias, scale=scale, causal=True)

    arrays = *operands(length, length), *normal(1, (4, length, length)), np.float32(0.7)
    assert_same(with_both(lj.attention), with_both(reference), arrays)


@pytest.mark.parametrize("length", [5, pytest.param(70, marks=pytest.mark.long)])
def test_a_soft_cap_comes_before_the_bias_and_reads_no_hidden_key(length):
    seen = np.arange(length) != 2

    def ours(q, k, v, bias):
        spoiled = jnp.where(seen[:, None, None], k, np.nan)
        return lj.attention(q, spoiled, v, bias=bias, mask=seen, soft_cap=0.8)

    def theirs(q, k, v, bias):
        scores = jnp.einsum("bthd,bshd->bhts", q, jnp.repeat(k, 2, 2)) / 8**0.5
        return reference(q, k, v, 0.8 * jnp.tanh(scores / 0.8) + bias, seen, scale=0)

    assert_same(ours, theirs, (*operands(length, length), *normal(1, (4, length, length))))


def test_a_bias_of_minus_infinity_hides_a_key_and_leaves_the_dtype():
    mask = random_mask(40, 50) & (np.arange(40) != 3)[:, None]
    hidden = functools.partial(lj.attention, bias=np.where(mask, 0, -np.inf))
    assert_same(hidden, functools.partial(reference, mask=mask), operands(40, 50))
    assert hidden(*(x.astype(jnp.bfloat16) for x in operands(40, 50))).dtype == jnp.bfloat16


def dropout_factors(shape, rate, key=KEY):
    """What dropout multiplies each weight by, read off with equal weights and one-hot values."""
    batch, heads, queries, keys = shape
    q, k = np.zeros((batch, queries, heads, 1)), np.zeros((batch, keys, 1, 1))
    v = np.tile(keys * np.eye(keys)[:, None], (batch, 1, 1, 1))
    return lj.attention(q, k, v, dropout=rate, key=key).numpy().swapaxes(1, 2)


@pytest.mark.parametrize("length", [6, 100, 300])
def test_the_backward_pass_drops_what_the_forward_pass_did(length):
    ours = functools.partial(lj.attention, causal=True, dropout=0.3, key=KEY)
    dropped = dropout_factors((2, 4, length, length), 0.3)
    assert_same(
        ours, functools.partial(reference, causal=True, dropped=dropped), operands(length, length)
    )


def test_the_draws_are_independent_and_have_their_rate():
    shape, rate = (4, 4, 256, 256), 0.25
    first, second = (dropout_factors(shape, rate, jax.random.key(i)) for i in (0, 1))
    np.testing.assert_allclose(np.unique(first), [0, 1 / (1 - rate)], rtol=1e-6)
    z, other = ((x - 1) / np.sqrt(rate / (1 - rate)) for x in (first, second))
    neighbours = [z * np.roll(z, 1, axis) for axis in range(4)]
    squares = neighbours[2] * np.roll(neighbours[2], 1, 3)
    for x in (z, z * other, *neighbours, squares):
        assert abs(x.mean()) < 4 / np.sqrt(z.size)
    for lines in (z.reshape(-1, 256), z.mT.reshape(-1, 256)):
        correlations = lines.T @ lines / np.sqrt(len(lines))
        assert np.abs(correlations[np.triu_indices(256, 1)]).max() < 5.5


def test_dropout_at_its_limits():
    assert not dropout_factors((1, 1, 8, 8), 1.0).any()
    traced = jax.jit(lambda rate: lj.attention(*operands(3, 5), dropout=rate, key=KEY))
    assert_close(traced(0.5).value, lj.attention(*operands(3, 5), dropout=0.5, key=KEY).value)
    assert np.isnan(traced(1.5).numpy()).all()
    q, k, v = operands(3, 5)
    v[:, 0] = np.nan
    assert np.isnan(lj.attention(q, k, v, dropout=1.0, key=KEY).numpy()).all()


@pytest.mark.parametrize("measure", [higher_order, mapped((0, 1, 0)), mapped((0, None, None))])
def test_under_transforms(measure):
    ours, theirs = (functools.partial(f, causal=True) for f in (lj.attention, reference))
    assert_same(ours, theirs, normal(0, *[(1, 3, 1, 2)] * 3), measure)


@pytest.mark.parametrize(
    ("form", "queries", "rate"),
    [("portable", 4, 0), ("tiles", 40, 0), ("tiles", 270, 0.2), ("native", 100, 0.2)],
)
def test_nothing_is_read_from_what_is_hidden(form, queries, rate):
    keys = queries + 2
    mask = np.ones((queries, keys), bool)
    mask[:, 1] = mask[2] = False
    options = {"mask": mask, "causal": "start", "dropout": rate, "key": KEY}
    attend = bare(
        lambda q, k, v, bias: lj.attention(
            q, k, v, bias=None if form == "native" else bias, **options
        )
    )
    measure, bias = quickly(functools.partial(first_order, attend)), np.zeros(mask.shape, "f4")
    with context.changed(portable=form == "portable"):
        clean = measure(*operands(queries, keys), bias)
        for junk in (np.nan, np.inf, -3e38):
            q, k, v = operands(queries, keys)
            q[:, 2] = k[:, [1, -2, -1]] = v[:, [1, -2, -1]] = junk
            assert_close(measure(q, k, v, np.where(mask, bias, junk)), clean)
        for spoiled in (1, 2):  # Only the last query may see this one.
            arrays = operands(queries, keys)
            arrays[spoiled][:, queries - 1, :, 0] = np.nan
            value = measure(*arrays, bias)[0]
            assert np.isnan(value[:, -1]).all()
            assert_close(value[:, :-1], clean[0][:, :-1])
    value, (of_q, of_k, of_v, _) = clean
    assert not any(np.any(x) for x in (value[:, 2], of_q[:, 2], of_k[:, 1], of_v[:, 1]))


def long_gradient(**options):
    def loss(*qkv):
        return lj.attention(*qkv, **options).sum().value

    return jax.grad(loss, (0, 1, 2))


LONG = [{}, {"causal": True, "dropout": 0.1, "key": KEY, "mask": np.arange(4096) < 4000}]


def scratch_bytes(length, **options):
    x = jax.ShapeDtypeStruct((1, length, 4, 16), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = quickly(long_gradient(**options)).lower(x, x, x).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_memory_is_far_below_the_scores_of_a_long_sequence():
    assert scratch_bytes(4096) < 4 * 4096 * 4096 * 4 / 8


def test_with_dropout_memory_grows_no_faster_than_the_length():
    short, long = (scratch_bytes(n, causal=True, dropout=0.1, key=KEY) for n in (4096, 32768))
    assert long < 8 * short


@pytest.mark.parametrize("options", LONG, ids=["plain", "dropout"])
def test_no_accelerator_gets_a_matrix_of_scores(options):
    x = jax.ShapeDtypeStruct((8, 4096, 16, 64), jnp.bfloat16)
    exported = jax.export.export(jax.jit(long_gradient(**options)), platforms=["cuda", "tpu"])
    shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", exported(x, x, x).mlir_module()))
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) <= 2 * x.size


def test_one_query_is_not_taken_for_the_first():
    q, k = np.zeros((1, 1, 1, 1)), np.zeros((1, 3, 1, 1))
    v = np.array([1.0, 3.0, 8.0]).reshape(k.shape)
    assert [lj.attention(q, k, v, causal=at).item() for at in ("start", "end")] == [1, 4]


@pytest.mark.parametrize(
    ("queries", "options", "error", "words"),
    [
        (3, {"mask": np.zeros((3, 5))}, TypeError, "boolean"),
        (3, {"mask": np.ones((2, 5), bool)}, lj.ShapeError, r"mask\[:, None, None, :\]"),
        (3, {"bias": np.ones((3, 5), bool)}, TypeError, "mask="),
        (3, {"causal": True}, lj.ShapeError, '3 and 5.*"end".*"start"'),
        (3, {"window": 2}, lj.ShapeError, 'a window needs.*"end"'),
        (5, {"causal": "last"}, ValueError, "causal is"),
        (5, {"window": 0}, ValueError, "window must be at least 1"),
        (5, {"scale": np.inf}, ValueError, "scale"),
        (5, {"dropout": 0.1}, TypeError, "key"),
        (5, {"dropout": 10, "key": KEY}, ValueError, "dropout must be from 0 to 1"),
    ],
)
def test_bad_arguments(queries, options, error, words):
    with pytest.raises(error, match=words):
        lj.attention(*operands(queries, 5), **options)


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_examples_may_share_their_queries_or_their_keys(batches):
    q, k, v = normal(0, (batches[0], 2, 2, 4), *[(batches[1], 5, 2, 4)] * 2)
    repeated = (np.broadcast_to(x, (3, *x.shape[1:])) for x in (q, k, v))
    assert_close(lj.attention(q, k, v).value, jax.nn.dot_product_attention(*repeated))
