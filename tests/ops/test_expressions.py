"""Seeded random expressions: eager against jit, and gradients against finite differences."""

import random

import jax
import numpy as np
import pytest

import lampjax as lj

# Each maps two 3 x 3 tensors to a third, and is defined for all values.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (1 + b**2),
    lambda a, b: a @ b.softmax(0),
    lambda a, b: a.T - b.mean(0),
    lambda a, b: lj.maximum(a.sin(), b - 0.1),
    lambda a, b: a.gelu() - b.clip(-0.5, 0.5),
    lambda a, b: a.log_softmax() + b.logsumexp(1, True),
    lambda a, b: lj.layer_norm(a, b[0], eps=0.1),
    lambda a, b: lj.sparsemax(a) * b,
    lambda a, b: a.cumsum(0) / 3 - b.std(),
    lambda a, b: lj.lookup(a, [2, 2, 0]) + b.index_add([1, 1, 0], 1, 3),
    lambda a, b: a.cat(b, 1).top_k(3),
    lambda a, b: lj.solve(a.sigmoid() + 4 * np.eye(3), b),
    lambda a, b: lj.where(np.eye(3) > 0, a.softplus(), b.flip(1)),
    lambda a, b: a * lj.softmax_cross_entropy(b, [0, 2, 1]).atan(),
    lambda a, b: lj.colwise_add(a, lj.huber_distance(a.cos(), b).log1p()),
    lambda a, b: lj.cross(a.tanh(), b) + a[::-1],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_expression(seed):
    choose = random.Random(seed)
    program = [(choose.choice(STEPS), choose.randrange(i + 1)) for i in range(6)]
    x, direction, weights = np.random.default_rng(seed).normal(size=(3, 2, 3, 3))

    def f(x):
        values = [lj.Variable(x[0]), lj.Variable(x[1])]
        for step, other in program:
            values.append(step(values[-1], values[other]))
        return (values[-1] * weights[0]).sum().value

    with jax.enable_x64():
        value, gradient = jax.jit(jax.value_and_grad(f))(x)
        below, at, above = (float(f(x + h * direction)) for h in (-1e-6, 0, 1e-6))
    assert float(value) == pytest.approx(at, rel=1e-10)
    assert np.vdot(gradient, direction) == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7)
