import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import normal, random_params

NO_PARAMS = lj.Registry({})
X = normal(2, 5, 3, 6)


@pytest.mark.parametrize(
    ("interleaved", "pairs"), [(False, [[0, 1], [2, 3]]), (True, [[0, 2], [1, 3]])]
)
def test_it_multiplies_pairs_as_complex_numbers(interleaved, pairs):
    positions = np.array([[0, 1, 2, 3, 4], [7, 7, 1, 0, 300]])
    y = nn.Rotary(4, 100, interleaved=interleaved)(NO_PARAMS, X, positions).numpy()
    turns = np.exp(1j * positions[..., None, None] * np.array([1, 0.1]))
    as_complex = lambda x: x[..., pairs[0]] + 1j * x[..., pairs[1]]  # noqa: E731
    assert_allclose(as_complex(y), as_complex(X) * turns, atol=1e-5)
    assert (y[..., 4:] == X[..., 4:]).all()


def test_half_precision_does_not_round_the_positions():
    x, positions = X.astype(jnp.bfloat16), np.arange(1001, 1006)
    half, full = (nn.Rotary()(NO_PARAMS, a, positions) for a in (x, x.astype(np.float32)))
    assert half.dtype == jnp.bfloat16
    assert_allclose(half.astype("float32"), full, atol=0.02)
    with pytest.raises(TypeError, match="integers or float32"):
        nn.Rotary()(NO_PARAMS, x, positions.astype(jnp.bfloat16))


def test_attention_sees_only_distances():
    layer, x = nn.MultiHeadAttention(6, 1, rotary=nn.Rotary()), X[:, :, 0]
    params = random_params(layer)
    assert_allclose(layer(params, x, positions=np.arange(5) + 40), layer(params, x), atol=1e-5)
    assert not np.allclose(
        layer(params, x, positions=np.arange(5) * 2), layer(params, x), atol=0.01
    )
    with pytest.raises(lj.ShapeError, match=r"\(2, 5\) or \(5,\) but got \(2, 1\)"):
        layer(params, x, positions=np.zeros((2, 1), int))
    with pytest.raises(ValueError, match="takes no context"):
        layer(params, x, x)
    with pytest.raises(ValueError, match="no rotary="):
        nn.MultiHeadAttention(6, 1)(params, x, positions=np.arange(5))
