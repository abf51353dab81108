import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn
from tests.kernels.compare import (
    assert_close,
    assert_same,
    higher_order,
    mapped,
    normal,
    quickly,
)

CASES = json.loads((Path(__file__).parent / "data" / "recurrent.json").read_text())


def ported(arrays):
    """x, the starting states and the weights, from PyTorch's."""
    arrays = {name: np.float32(value) for name, value in arrays.items()}
    return arrays.pop("x"), arrays.pop("starts"), {name: w.T for name, w in arrays.items()}


def random_params(layer):
    rng = np.random.default_rng(0)
    declared = layer.parameters().items()
    values = {name: rng.standard_normal(p.shape, np.float32) / 2 for name, p in declared}
    return layer.init(jax.random.key(0)).set(values)


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch_whatever_the_padding_holds(name):
    case = CASES[name]
    layer, is_lstm = getattr(nn, case["kind"])(3, 2, **case["options"]), case["kind"] == "LSTM"
    x, starts, weights = ported(case["inputs"])
    params = layer.init(jax.random.key(0))
    assert set(params) == set(weights)
    for row, length in enumerate(case["lengths"] or []):
        x[row, length:] = np.nan

    def loss(x, starts, weights):
        state = tuple(starts) if is_lstm else starts[0]
        outputs, ends = layer(params.set(weights), x, case["lengths"], state)
        ends = lj.stack(ends if is_lstm else [ends])
        return ((outputs + 1).sin().sum() + ends.square().sum()).value, (outputs, ends)

    grads, results = quickly(jax.grad(loss, (0, 1, 2), has_aux=True))(x, starts, weights)
    assert_close(results, (np.array(case["outputs"]), np.array(case["ends"])))
    assert_close(grads, ported(case["grads"]))


@pytest.mark.parametrize("measure", [higher_order, mapped((0, None))])
def test_under_transforms(measure):
    layer = nn.RNN(2, 2, bias=False)
    params = random_params(layer)

    def ours(x, w):
        return layer(params.set({"weight_hh_l0": w}), x)[0]

    def unrolled(x, w):
        states = [jnp.zeros((1, 2))]
        for t in range(3):
            states.append(jnp.tanh(x[:, t] @ params["weight_ih_l0"].value + states[-1] @ w))
        return jnp.stack(states[1:], 1)

    assert_same(ours, unrolled, normal(1, (1, 3, 2), (2, 2)), measure)


@pytest.fixture(scope="module")
def gru():
    layer = nn.GRU(3, 2)
    return layer, random_params(layer)


def test_any_leading_axes_and_carrying_the_state_on(gru):
    layer, params = gru

    def run(x):
        outputs, end = layer(params, x)
        head, middle = layer(params, x[1, 2, :2])
        tail, last = layer(params, x[1, 2, 2:], state=middle)
        return (lj.concatenate([head, tail]), last), (outputs[1, 2], end[:, 1, 2])

    assert_close(*quickly(run)(*normal(2, (2, 3, 4, 3))))


def test_a_length_of_zero_keeps_the_state_and_a_bad_one_raises(gru):
    layer, params = gru
    x, start = normal(3, (2, 4, 3), (1, 2, 2))
    outputs, end = layer(params, x, [0, 4], start)
    assert not outputs.numpy()[0].any()
    assert (end.numpy()[0, 0] == start[0, 0]).all()
    for bad in (5, -1):
        with pytest.raises(IndexError, match=f"length {bad} .* from 0 to 4"):
            layer(params, x, [bad, 4], start)
    outputs = quickly(layer)(params, x, np.array([5, 4]))[0].numpy()
    assert np.isnan(outputs[0]).all()
    assert np.isfinite(outputs[1]).all()


def test_half_precision_weights_give_half_precision_results(gru):
    layer, params = gru
    results = jax.eval_shape(lambda p: layer(p.astype("bfloat16"), np.ones((2, 4, 3))), params)
    assert {x.dtype.name for x in jax.tree.leaves(results)} == {"bfloat16"}


def test_starting_values_are_uniform_within_the_root_of_the_width():
    assert {p.init for p in nn.LSTM(3, 16).parameters().values()} == {lj.init.uniform(-0.25, 0.25)}


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": np.ones((2, 4, 5))}, lj.ShapeError, "takes 3 features"),
        ({"x": np.ones(3)}, lj.ShapeError, "time, features"),
        ({"lengths": [4]}, lj.ShapeError, "one length for each sequence"),
        ({"lengths": [4.0, 2.0]}, TypeError, "lengths must hold integers"),
        ({"state": np.ones((2, 2))}, lj.ShapeError, r"here \(1, 2, 2\)"),
    ],
)
def test_bad_arguments(gru, arguments, error, words):
    layer, params = gru
    with pytest.raises(error, match=words):
        layer(params, **{"x": np.ones((2, 4, 3)), **arguments})
