import jax
import jax.numpy as jnp
import numpy as np

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
X = lj.Variable(np.ones((2, 3)))


def outline(steps):
    return [(step.op, step.parents) for step in steps]


def test_steps_are_ops_in_order_with_their_uses():
    def f(a, b):
        c = b - a
        return (lj.softmax(c) * c).sum()

    steps = lj.wengert(f, X, X[0])
    assert outline(steps) == [
        ("input", ()),
        ("input", ()),
        ("subtract", (1, 0)),
        ("softmax", (2,)),
        ("multiply", (3, 2)),
        ("sum", (4,)),
    ]
    assert [step.id for step in steps] == list(range(6))
    assert [step.uses for step in steps] == [1, 1, 2, 1, 1, 0]
    assert [step.shape for step in steps] == [(2, 3), (3,), (2, 3), (2, 3), (2, 3), ()]
    assert steps[2].dtype == np.float32
    assert steps[2].source == f"{__file__}:{f.__code__.co_firstlineno + 1}"


def test_parameters_are_listed_once_and_only_if_read():
    layer = nn.Linear(3, 3, bias=False)
    model = nn.Sequential(layer, lj.relu, layer, nn.Linear(3, 1))
    steps = lj.wengert(model[:3], model.init(KEY), X)
    assert [(step.op, step.name, step.layer, step.uses) for step in steps] == [
        ("input", "x", "", 1),
        ("parameter", "0.weight", "", 2),
        ("linear", "", "0", 1),
        ("relu", "", "", 1),
        ("linear", "", "2", 0),
    ]


def test_transforms_are_seen_through():
    def f(x):
        return lj.tanh(x).sum()

    for transform in (lj.jit, jax.jit, lj.remat, lj.vmap):
        assert outline(lj.wengert(transform(f), X)) == outline(lj.wengert(f, X))


def test_a_loop_is_listed_once():
    model = nn.Repeat(nn.Linear(3, 3), 5, remat=True)
    step = lj.wengert(model, model.init(KEY), X)[-1]
    assert (step.op, step.layer, step.repeats, step.parents) == ("linear", "layer", 5, (0, 1, 2))


def test_both_branches_are_listed():
    def f(x):
        return lj.cond(x.sum() > 0, lambda p: x.exp(), lambda p: x.tanh(), lj.Registry({}))

    steps = lj.wengert(f, X)
    assert steps[-1].op == "cond"
    assert {steps[i].op for i in steps[-1].parents} == {"greater", "exp", "tanh"}


def test_plain_jax_lifted_functions_and_closures():
    table = np.ones(3, np.float32)
    steps = lj.wengert(lambda x: table - lj.lift(jnp.flip)(jnp.cumsum(x.value, 0)), X)
    assert outline(steps) == [
        ("input", ()),
        ("cumsum", (0,)),
        ("flip", (1,)),
        ("constant", ()),
        ("subtract", (3, 2)),
    ]


def test_parents_are_the_operands_in_their_order():
    steps = lj.wengert(lambda x, y: lj.softmax_cross_entropy(x * x, y), X, np.arange(2))
    assert outline(steps)[2:] == [("multiply", (0, 0)), ("softmax_cross_entropy", (2, 1))]
    lstm = nn.LSTM(3, 2)
    assert "constant" not in [step.op for step in lj.wengert(lstm, lstm.init(KEY), X[None])]


def test_backward_steps():
    steps = lj.wengert(lj.grad(lambda x: x.tanh().sum()), X)
    assert [step.op for step in steps] == ["input", "tanh", "sum", "sum backward", "tanh backward"]
    assert 3 in steps[-1].parents


def test_a_python_branch_lists_the_path_taken():
    def f(x):
        return x.exp() if x.sum() > 0 else x.tanh()

    assert lj.wengert(f, X)[-1].op == "exp"
    assert lj.wengert(f, -X)[-1].op == "tanh"
