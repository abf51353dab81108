"""The graph layers against their formulas on dense adjacency matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import normal, random_params

X = normal(2, 5, 3)
# Two graphs, with a repeated edge, an edge to itself, a lone node, and out-of-range padding.
SENDERS = np.array([[0, 1, 1, 2, 3, 0], [4, 3, 2, 1, -1, 9]])
RECEIVERS = np.array([[1, 2, 2, 2, 0, 3], [0, 0, 0, 4, 9, -1]])
MASK = np.arange(6) < np.array([[6], [4]])
WEIGHTS = np.exp(normal(2, 6))


def adjacency(weights):
    a = np.zeros((2, 5, 5), np.float32)
    np.add.at(a, (np.nonzero(MASK)[0], RECEIVERS[MASK], SENDERS[MASK]), weights[MASK])
    return a + np.eye(5) * (a == 0)


def dense_conv(p, x):
    a = adjacency(WEIGHTS)
    scale = a.sum(-1, keepdims=True) ** -0.5
    return (scale * a * scale.mT) @ x @ p["weight"] + p["bias"]


def dense_attention(p, x):
    h = (x @ p["weight"]).reshape(2, 5, 2, 2)
    sent, received = ((h * p[f"{end}_score"]).sum(-1) for end in ("sender", "receiver"))
    scores = jax.nn.leaky_relu(received[:, :, None] + sent[:, None], 0.2)
    shares = adjacency(np.ones((2, 6)))[..., None] * jnp.exp(scores)
    shares /= shares.sum(2, keepdims=True)
    return jnp.einsum("brsh,bshf->brhf", shares, h).reshape(2, 5, 4) + p["bias"]


@pytest.mark.parametrize(
    "layer, options, dense",
    [
        (nn.GraphConv(3, 4), {"weights": WEIGHTS}, dense_conv),
        (nn.GraphAttention(3, 4, heads=2), {}, dense_attention),
    ],
)
def test_outputs_and_gradients(layer, options, dense):
    params = random_params(layer)

    def sparse(arrays, x):
        return layer(params.with_arrays(arrays), x, SENDERS, RECEIVERS, mask=MASK, **options).value

    def results(f):
        y, pullback = jax.vjp(f, params.arrays(), X)
        return y, pullback(normal(2, 5, 4))

    ours, expected = jax.jit(lambda: (results(sparse), results(dense)))()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ours, expected)


@pytest.mark.parametrize("layer", [nn.GraphConv(3, 4), nn.GraphAttention(3, 4)])
def test_bad_edges(layer):
    params = random_params(layer)
    with pytest.raises(IndexError, match="node -1 is out of range for size 5"):
        layer(params, X, SENDERS, RECEIVERS)
    y = jax.jit(layer)(params, X, SENDERS, RECEIVERS).numpy()
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()
    with pytest.raises(lj.ShapeError, match="edges"):
        layer(params, X, [0, 1], [1])
