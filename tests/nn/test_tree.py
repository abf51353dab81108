"""TreeLSTM against the equations of its paper, and against LSTM on a chain."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from lampjax.data import Tree, Trees
from tests.data.structures import random_trees, recurse
from tests.nn.values import KEY, normal

both_forms = pytest.mark.parametrize("form", ["child-sum", "binary"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_the_paper(weights, form, tree):
    def state(x, children):
        own = weights["bias"] + (0 if x is None else x @ weights["weight_ih"])
        i, f, u, o = np.split(own, 4)
        sides = (
            np.split(weights["weight_hh"], 2) if form == "binary" else [weights["weight_hh"]] * 9
        )
        shares = [(h @ side).reshape(-1, 4) for (h, _), side in zip(children, sides, strict=False)]
        c = sigmoid(i + sum(s[0] for s in shares)) * np.tanh(u + sum(s[2] for s in shares))
        for k, (_, memory) in enumerate(children):
            gate = sum(s[(1, 4)[k]] for s in shares) if form == "binary" else shares[k][1]
            c = c + sigmoid(f + gate) * memory
        return sigmoid(o + sum(s[3] for s in shares)) * np.tanh(c), c

    return recurse(state, tree)


def without_inner_values(tree):
    return Tree(None, *map(without_inner_values, tree.children)) if tree.children else tree


@both_forms
@pytest.mark.parametrize("inner_values", [True, False])
def test_values_and_gradients(form, inner_values):
    layer, trees = nn.TreeLSTM(3, 4, form), random_trees(0, 6, most=2 if form == "binary" else 5)
    trees = trees if inner_values else [*map(without_inner_values, trees)]
    params = layer.init(KEY)
    weights = {name: x.numpy().astype(float) for name, x in params.items()}

    def roots(params):
        return lj.stack(layer(params, trees)[0], 1)

    got, grads = jax.jit(lambda p: (roots(p), lj.grad(lambda p: roots(p).sum())(p)))(params)
    assert_allclose(got, [by_the_paper(weights, form, tree) for tree in trees], atol=1e-5)
    for name, weight in weights.items():  # A tiny imaginary step gives the exact derivative.
        direction = normal(*weight.shape)
        moved = weights | {name: weight + 1e-20j * direction}
        slope = np.sum([by_the_paper(moved, form, tree) for tree in trees]).imag * 1e20
        assert_allclose((grads[name] * direction).sum(), slope, rtol=1e-3, atol=1e-4)


@both_forms
def test_on_a_chain_it_is_an_lstm(form):
    layer, lstm, x = nn.TreeLSTM(3, 4, form), nn.LSTM(3, 4), normal(5, 3)
    params, tree = layer.init(KEY), Tree(x[0])
    for value in x[1:]:
        tree = Tree(value, tree)
    same = {"weight_ih": params["weight_ih"], "weight_hh": params["weight_hh"][:4, :16]}
    same |= {"bias_ih": params["bias"], "bias_hh": np.zeros(16)}
    expected, _ = lstm(lstm.init(KEY).set({f"{n}_l0": x for n, x in same.items()}), x)
    assert_allclose(layer(params, tree)[1][0][:5], expected[::-1], atol=1e-5)


@both_forms
def test_half_precision_pickling_and_lowering_for_accelerators(form):
    layer = pickle.loads(pickle.dumps(nn.TreeLSTM(3, 4, form)))
    params, ((forest,),) = layer.init(KEY), Trees(random_trees(1, 3, most=2), size=3)

    def roots(params):
        return layer(params, forest)[0][0]

    with jax.numpy_rank_promotion("raise"):
        half, full = jax.jit(lambda p: (roots(p.astype("bfloat16")), roots(p)))(params)
    assert half.dtype == jnp.bfloat16
    assert_allclose(half.astype("float32"), full, atol=0.02)
    slopes = jax.jit(jax.grad(lambda x: roots(params.with_arrays(x)).sum().value))
    assert len(jax.export.export(slopes, platforms=["cuda", "tpu"])(params.arrays()).out_avals) == 3


def test_mistakes_are_named():
    layer, leaf = nn.TreeLSTM(3, 4, "binary"), Tree(np.ones(3))
    params = layer.init(KEY)
    with pytest.raises(lj.ShapeError, match="is binary, but a node has 3 children"):
        layer(params, Tree(None, leaf, leaf, leaf))
    with pytest.raises(lj.ShapeError, match="takes 3 features"):
        layer(params, Tree(np.ones(2)))
    with pytest.raises(lj.ShapeError, match="one vector for each node"):
        layer(params, Tree(None, Tree(np.ones((2, 3)))))
    with pytest.raises(ValueError, match="not 'ternary'"):
        nn.TreeLSTM(3, 4, "ternary")


@pytest.mark.parametrize("inner_values", [True, False])
def test_the_input_may_be_a_layer_or_an_array(inner_values):
    embed, lstm = model = nn.Sequential(nn.Linear(3, 5), nn.TreeLSTM(5, 4))
    params, trees = model.init(KEY), random_trees(2, 3)
    ((forest,),) = Trees(trees if inner_values else [*map(without_inner_values, trees)], size=3)
    inputs = embed, embed(params, forest.values)
    assert_allclose(*(lstm(params, forest, x)[1][0] for x in inputs), atol=1e-6)


@pytest.mark.parametrize("inner_values", [True, False])
@pytest.mark.parametrize("most", [0, 1, 2])
def test_the_binary_form_equals_a_fold_of_its_cells(inner_values, most):
    layer, trees = nn.TreeLSTM(3, 20, "binary"), random_trees(3, 9, most=max(most, 1))
    trees = trees if most else [Tree(tree.value) for tree in trees]
    ((forest,),) = Trees(trees if inner_values else [*map(without_inner_values, trees)], size=9)

    def results(f, params):
        return f(params), lj.grad(lambda p: sum(lj.sin(x).sum() for x in sum(f(p), ())))(params)

    forms = (lambda p: layer(p, forest)), (lambda p: lj.fold(layer.leaf, layer.node, p, forest))
    got, expected = (jax.jit(results, static_argnums=0)(f, layer.init(KEY)) for f in forms)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5, rtol=1e-5), got, expected)


def test_a_subclass_may_change_the_cell():
    class Forgetful(nn.TreeLSTM):
        def node(self, params, x, children, mask):
            return self.leaf(params, x)

    layer, trees = Forgetful(3, 4, "binary"), random_trees(4, 5, most=2)
    params = layer.init(KEY)
    expected = layer.leaf(params, np.stack([tree.value for tree in trees]))
    assert_allclose(layer(params, trees)[0][0], expected[0], atol=1e-6)
