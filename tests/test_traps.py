"""The mistakes that docs/safety.md lists for ops and layers: eagerly, under lj.jit, in the Trainer.

Those of parameters, passes, training and files are tested beside their own code.
"""

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
COLUMN, VECTOR = np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 2.0, 3.0])
HEADS = np.ones((1, 2, 1, 2))
BLOCK = nn.TransformerBlock(2, 1)


def layer(module):
    model = nn.Sequential(module)
    return lambda x: lj.apply(model, model.init(KEY), x)[0]


def bce(target, reduction="mean"):
    return lj.binary_cross_entropy_with_logits_loss(COLUMN, target, reduction=reduction)


REFUSED = {
    "id past the end": (lambda i: lj.lookup(np.eye(4), i), [4], IndexError, "id 4.*size 4"),
    "negative id": (layer(nn.Embedding(4, 2)), [-1], IndexError, "id -1.*size 4"),
    "label": (lambda y: lj.softmax_cross_entropy(np.eye(3)[:1], y), [3], IndexError, "3"),
    "negative label": (lambda y: lj.nll_loss(-np.eye(3)[:1], y), [-1], IndexError, "-1"),
    "binary label": (bce, [1, -1, 1], IndexError, "target is not from 0 to 1"),
    "binary class": (lambda y: lj.binary_log_loss(VECTOR / 4, y), VECTOR, IndexError, "target"),
    "logits as p": (lambda p: lj.binary_log_loss(p, [0, 1, 0]), VECTOR, IndexError, "For logits"),
    "logits as logs": (
        lambda x: lj.cross_entropy(x, [[0.7, 0.1, 0.2]]),
        [[2.0, 0, 1]],
        IndexError,
        "no log-probability",
    ),
    "probabilities as logs": (
        lambda x: lj.nll_loss(x, [0]),
        [[0.001, 0.999]],
        IndexError,
        r"x.log\(\)",
    ),
    "labels as probabilities": (
        lambda y: lj.cross_entropy(-np.ones((3, 3)), y),
        [2, 0, 1],
        IndexError,
        "one label for each example",
    ),
    "logits as soft labels": (
        lambda y: lj.softmax_cross_entropy(np.ones((1, 3)), y),
        [VECTOR],
        IndexError,
        "sum to 1",
    ),
    "picked label": (lambda y: lj.pick(np.eye(2), y), [0, -1], IndexError, "-1 is out of range"),
    "scatter": (lambda i: lj.index_add(np.ones(1), i, 0, 4), [5], IndexError, "5.*size 4"),
    "target": (lambda y: lj.mse_loss(COLUMN, y), np.ones((3, 3)), lj.ShapeError, r"\(3, 3\)"),
    "column": (lambda y: lj.Variable(COLUMN) - y, VECTOR, lj.ShapeError, "all pairs"),
    "bare column": (lambda x: x - lj.Variable(VECTOR), COLUMN, lj.ShapeError, "all pairs"),
    "a layer's column": (
        lambda y: (layer(nn.Linear(1, 1))(COLUMN) - y).mean(),
        VECTOR,
        lj.ShapeError,
        "all pairs",
    ),
    "distance": (lambda y: lj.l1_distance(COLUMN, y), VECTOR[:2], lj.ShapeError, "all pairs"),
    "NCHW": (layer(nn.Conv2d(3, 4, 3)), np.ones((1, 3, 8, 8)), lj.ShapeError, r"0 \(Conv2d\)"),
    "features": (layer(nn.Linear(64, 10)), np.ones((2, 63)), lj.ShapeError, r"64.*\(2, 63\)"),
    "int64": (lj.abs, [0, 2**32 + 1], ValueError, "does not fit"),
    "timestamps": (lj.abs, [1.7e9, 1.7e9 + 1], ValueError, "float32"),
    "overflow": (lj.abs, [1e300], ValueError, "float32"),
    "float64": (lambda x: lj.cast(x, "float64"), [1.0], ValueError, "jax_enable_x64"),
    "float mask": (
        lambda mask: lj.attention(HEADS, HEADS, HEADS, mask=mask),
        [0, -np.inf],
        TypeError,
        "boolean",
    ),
    "causal with a cache": (
        lambda q: lj.attention(q, HEADS, HEADS, causal=True),
        HEADS[:, :1],
        lj.ShapeError,
        '"end".*"start"',
    ),
    "causal hides the source": (
        lambda x: BLOCK(BLOCK.init(KEY), x, 2 * x, causal=True),
        HEADS[0],
        ValueError,
        "DecoderBlock",
    ),
    "padding with no axis for the queries": (
        lambda mask: lj.attention(*[np.ones((3, 2, 1, 2))] * 3, mask=mask),
        np.ones((3, 2), bool),
        lj.ShapeError,
        r"mask\[:, None, None, :\]",
    ),
    "one value": (layer(nn.BatchNorm(2)), np.ones((1, 2)), ValueError, "BatchNorm"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_raises_everywhere(name):
    f, x, error, words = REFUSED[name]
    x = np.asarray(x)
    trainer = lj.Trainer(lambda params, x: params["w"] + f(x).sum(), optax.sgd(0.1))
    state = trainer.init(lj.Registry({"w": 0.0}), KEY)
    for call in (f, lj.jit(f), lambda x: trainer.fit(state, [(x,)], progress=False)):
        with pytest.raises(error, match=words):
            call(x)
    if error is IndexError:
        assert jax.jit(f)(x).isnan().any()


def all_masked(q):
    nothing = np.full_like(HEADS, np.nan)
    return lj.attention(q, nothing, nothing, mask=np.zeros(2, bool))


def thousand_lookups(table):
    return lj.lookup(table.astype("bfloat16"), np.zeros(1000, int)).sum()


def thousand_steps(w):
    params = lj.Registry({"w": w.astype("bfloat16")})
    return lj.scan(lambda p, carry, _: (carry, p["w"]), params, 0.0, length=1000)[1].sum()


# The function, its input, its value, and the gradient of the value's sum.
ANSWERED = {
    "paired targets": (lambda x: lj.mse_loss(x, VECTOR), COLUMN, 0, 0),
    "offset": (lj.layer_norm, 1e4 + np.arange(4), [-1.342, -0.447, 0.447, 1.342], 0),
    "far offset": (lj.layer_norm, 1.6e7 + np.arange(4), [-1.342, -0.447, 0.447, 1.342], 0),
    "equal values": (lj.layer_norm, np.full(1024, 12345.678), 0, 0),
    "equal in a group": (lambda x: lj.group_norm(x, 1), np.full((1, 512, 2), 12345.678), 0, 0),
    "masked label": (
        lambda y: lj.where(y[:, None] >= 0, bce(y, "none"), 0).sum(),
        [1.0, -1.0, -100.0],
        np.log1p(np.exp(-1)),
        [-1, 0, 0],
    ),
    "shared by a loop": (thousand_steps, [1.0], 1000, 1000),
    "zero norm": (lambda x: lj.l2_norm(x) ** 2, np.zeros(2), 0, 0),
    "zero distance": (lambda x: lj.euclidean_distance(x, VECTOR), VECTOR, 0, 0),
    "masked logit": (lambda x: lj.softmax_cross_entropy(x, [0]), [[0, -np.inf]], 0, 0),
    "large logits": (lambda x: lj.softmax_cross_entropy(x, [1]), [[1e4, 0]], 1e4, [[1, -1]]),
    "half norm": (lambda x: lj.l2_norm(x.astype("float16")), np.full(9, 100.0), 300, 1 / 3),
    "repeated id": (thousand_lookups, [1.0], 1000, 1000),
    "all keys masked": (all_masked, HEADS, 0, 0),
    "all ignored": (lambda x: lj.softmax_cross_entropy(x, [-100]), [[1.0, 2.0]], 0, 0),
}


@pytest.mark.parametrize("name", ANSWERED)
def test_it_has_the_right_value_and_gradient(name):
    f, x, value, gradient = ANSWERED[name]

    def both(x):
        out, pullback = lj.vjp(f, x)
        return out.astype("float32"), pullback()[0]

    for call in (both, lj.jit(both)):
        out, slope = call(lj.Variable(x))
        np.testing.assert_allclose(out, value, atol=1e-3)
        np.testing.assert_allclose(slope, gradient, atol=1e-3)


def test_batch_norm_of_equal_values_is_zero():
    assert not layer(nn.BatchNorm(1))(np.full((1000, 1), 12345.678)).any()


@pytest.mark.parametrize("norm", [lj.layer_norm, lj.rms_norm, lj.normalize])
def test_a_norm_whose_squares_overflow_is_not_zero(norm):
    with pytest.raises(lj.NonFiniteError, match=norm.__name__):
        lj.explain(norm, lj.Variable([1e20, 2e20, 4e20]))


def test_a_loop_over_half_precision_keeps_its_higher_derivatives():
    def power(w):
        return lj.scan(lambda _, h, __: (h * w, None), lj.Registry({}), w, length=2)[0]

    w = lj.Variable(2.0, "bfloat16")
    assert (lj.grad(power)(w).item(), lj.hessian(power)(w).item()) == (12, 12)
    assert jax.jvp(power, (w,), (w / 2,))[1].item() == 12
