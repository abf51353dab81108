"""The checks read a function that is called many times only once, and miss nothing by that."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import lampjax as lj
from lampjax.autodiff.audit import pairs
from lampjax.core.bounds import checked_jit

COLUMN, VECTOR = np.ones((4, 1), np.float32), np.arange(4, dtype=np.float32)
ON_COLUMNS = [
    lambda a, b: a,
    lambda a, b: a + b,
    lambda a, b: lax.stop_gradient(a) * b,
    lambda a, b: a @ b[:1],
    lambda a, b: a[:, 0][:, None],
    lambda a, b: a.reshape(2, 2).sum(0).repeat(2).reshape(4, 1) * b[:1],
    lambda a, b: lax.cond(a[0, 0] > 0, lambda: a, lambda: jnp.tanh(b)),
]


@pytest.mark.parametrize("seed", range(20))
def test_a_summary_says_of_each_result_what_a_walk_does(seed):
    rng = np.random.default_rng(seed)
    first, second, third = rng.choice(ON_COLUMNS, 3)
    choices = rng.integers(0, [[4 + 2 * i] for i in range(6)], (6, 3))

    def facts(wrap):
        inner = wrap(lambda a, b: third(a, b))
        block = wrap(lambda a, b, c: (first(a, inner(b, c)), second(inner(c, a), b)))

        def model(*values):
            for chosen in choices:
                values += block(*(values[i] for i in chosen))
            return values

        checker = pairs._PairsChecker(())
        inputs = [checker.new_input("data") for _ in range(4)]
        return [x[:4] for x in checker.run(jax.make_jaxpr(model)(*[COLUMN] * 4), inputs)]

    assert facts(jax.jit) == facts(lambda f: f)


def test_only_the_last_of_several_calls_may_pair_a_column_with_a_vector():
    error = jax.jit(lambda column, vector: ((column - vector) ** 2).sum())

    def on_purpose(a, b):
        return sum(error(a[:, None] * i, b) for i in range(3))

    assert lj.jit(on_purpose)(VECTOR, 0 * VECTOR) == 4 * 14 * (1 + 4)
    with pytest.raises(lj.ShapeError, match="all pairs"):
        lj.jit(lambda a, b, column: on_purpose(a, b) + error(column, b))(VECTOR, VECTOR, COLUMN)


def test_probabilities_are_told_from_logits_in_each_call():
    same, exp, label = jax.jit(lambda x: x[::-1]), jax.jit(lambda x: jnp.exp(x)), 0
    lj.jit(lambda x, y: lj.softmax_cross_entropy(exp(x) / exp(y).sum(), label))(VECTOR, VECTOR)
    with pytest.raises(ValueError, match="takes logits"):
        lj.jit(lambda x: lj.softmax_cross_entropy(same(jax.nn.sigmoid(same(x))), label))(VECTOR)


def test_each_call_of_a_masked_mean_has_a_count_of_its_own():
    mean = jax.jit(lambda x, mask: (x * mask).sum() / mask.sum())

    def loss(params, x):
        return params["w"] * mean(x, x > 0), {"large": mean(x, x > 2)}

    batches = [(np.float32([1, 2, 3]),), (np.float32([0, 5, 7]),)]
    found = lj.Trainer(loss, optax.sgd(0.1)).evaluate(lj.Registry({"w": 1.0}), batches)
    assert found == pytest.approx({"loss": 18 / 5, "large": 15 / 3})


def test_the_host_checks_the_indices_of_each_call():
    block, pick = jax.jit(lambda x: jnp.tanh(x)), jax.jit(lambda x, i: lj.lookup(x, i).value)
    f = checked_jit(lambda x, i, j: pick(block(block(x)), i) + pick(block(x), j))
    on_host = f.deferred(VECTOR, np.int32([0]), np.int32([1]))[1].on_host
    assert on_host.passes((VECTOR, np.int32([0]), np.int32([3])), {})
    assert not on_host.passes((VECTOR, np.int32([0]), np.int32([4])), {})


@pytest.mark.parametrize("collects", [False, True])
def test_the_garbage_collector_is_left_as_it_was_even_by_an_error(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            lj.jit(lambda x: 1 / gc.isenabled())(VECTOR)
        assert gc.isenabled() == collects
    finally:
        gc.enable()
