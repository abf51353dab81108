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


def layer(module):
    model = nn.Sequential(module)
    return lambda x: lj.apply(model, model.init(KEY), x)[0]


REFUSED = {
    "id past the end": (lambda i: lj.lookup(np.eye(4), i), [4], IndexError, "id 4.*size 4"),
    "negative id": (layer(nn.Embedding(4, 2)), [-1], IndexError, "id -1.*size 4"),
    "label": (lambda y: lj.softmax_cross_entropy(np.eye(3)[:1], y), [3], IndexError, "3"),
    "negative label": (lambda y: lj.nll_loss(np.eye(3)[:1], y), [-1], IndexError, "-1"),
    "scatter": (lambda i: lj.index_add(np.ones(1), i, 0, 4), [5], IndexError, "5.*size 4"),
    "target": (lambda y: lj.mse_loss(COLUMN, y), np.ones((3, 3)), lj.ShapeError, r"\(3, 3\)"),
    "column": (lambda y: lj.Variable(COLUMN) - y, VECTOR, lj.ShapeError, "all pairs"),
    "bare column": (lambda x: x - lj.Variable(VECTOR), COLUMN, lj.ShapeError, "all pairs"),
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


# The function, its input, its value, and the gradient of the value's sum.
ANSWERED = {
    "paired targets": (lambda x: lj.mse_loss(x, VECTOR), COLUMN, 0, 0),
    "offset": (lj.layer_norm, 1e4 + np.arange(4), [-1.342, -0.447, 0.447, 1.342], 0),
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
