"""`lj.fold` against plain recursion, and in the Trainer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from lampjax.data import Tree, Trees
from tests.data.structures import chain, random_trees, recurse
from tests.train.problems import assert_close, assert_identical, fit

KEY, EMPTY = jax.random.key(0), lj.Registry({})


def itself(params, value):
    return value


def total(params, value, children, mask):
    return value + children.sum(1)


def leaf(params, value):
    return {"h": lj.tanh(value @ params["leaf"]), "size": jnp.ones(len(value), int)}


def node(params, value, children, mask):
    """It minds the children's order, and would be NaN for a node with none."""
    by_place = children["h"] * np.arange(1, 1 + mask.shape[1])[:, None]
    mean = by_place.sum(1) / mask.sum(1, keepdims=True)
    return {"h": lj.tanh(value + mean @ params["node"]), "size": 1 + children["size"].sum(1)}


def plainly(weights, trees):
    """The roots and all the nodes in NumPy, which takes complex weights too."""

    def state(value, children):
        if not children:
            return np.tanh(value @ weights["leaf"])
        mean = sum(i * h for i, h in enumerate(children, 1)) / len(children)
        return np.tanh(value + mean @ weights["node"])

    seen = []
    return np.array([recurse(state, tree, seen) for tree in trees]), np.array(seen)


@pytest.mark.parametrize("seed", range(3))
def test_values_and_gradients_equal_recursion(seed):
    rng, trees = np.random.default_rng(seed), random_trees(seed, 24, most=2 + 4 * seed)
    weights = {name: rng.normal(size=(3, 3)) / 2 for name in ("leaf", "node")}

    @lj.jit
    def run(params, forest):
        def loss(params):
            roots, states = lj.fold(leaf, node, params, forest)
            return roots["h"].sum() + (states["h"] ** 2).sum(), (roots, states)

        return lj.grad(loss, has_aux=True)(params)

    for forest, numbers in Trees((trees, np.arange(24)), size=8, shuffle=True):
        grads, (roots, states) = run(lj.Registry(weights), forest)
        own = [trees[i] for i in numbers]
        expected = plainly(weights, own)
        assert_allclose(roots["h"], expected[0], atol=1e-5)
        assert_allclose(states["h"].numpy()[forest.node_mask], expected[1], atol=1e-5)
        assert not states["h"].numpy()[~forest.node_mask].any()
        assert roots["size"].tolist() == forest.node_counts.tolist()
        for name, weight in weights.items():  # A tiny imaginary step gives the exact derivative.
            direction = rng.normal(size=(3, 3))
            top, every = plainly(weights | {name: weight + 1e-20j * direction}, own)
            slope = (top.sum() + (every**2).sum()).imag * 1e20
            assert_allclose((grads[name] * direction).sum(), slope, rtol=1e-3, atol=1e-4)


def test_forward_mode_second_derivatives_and_the_values_gradient():
    ((forest,),) = Trees([Tree(1.0, Tree(2.0), Tree(1.0, Tree(3.0)))], size=1)

    def f(w):  # w * (2 + 3 w + 1) + 1
        def node(params, value, children, mask):
            return value + w * children.sum(1)

        return lj.fold(itself, node, EMPTY, forest)[0][0]

    assert jax.jit(lambda w: (jax.jacfwd(f)(w), jax.hessian(f)(w)))(2.0) == (15, 6)
    slopes = jax.grad(lambda x: lj.fold(itself, total, EMPTY, forest.with_values(x))[0][0])
    assert (slopes(forest.values) == forest.node_mask).all()


def test_a_chain_of_ten_thousand():
    def loss(params):
        roots, _ = lj.fold(itself, lambda p, v, c, m: p["w"] * v + c[:, 0], params, chain(10_000))
        return roots.sum()

    value, grads = lj.value_and_grad(loss)(lj.Registry({"w": 2.0}))
    assert (value, grads["w"]) == (19_999, 9_999)


def test_trees_that_are_only_leaves():
    assert lj.fold(itself, None, EMPTY, [Tree(1.0), Tree(2.0)])[0].tolist() == [1, 2]

    def looks_up(params, value, children, mask):
        return lj.lookup(np.arange(2), value) + children.sum(1)

    first, _ = Trees([Tree(50), Tree(60), Tree(1, Tree(70)), Tree(80)], size=2)
    assert lj.fold(itself, looks_up, EMPTY, *first)[0].tolist() == [50, 60]


def test_parents_without_values_and_a_state_that_widens():
    def mean(params, value, children, mask):
        assert value is None
        return children.sum(1) / mask.sum(1)

    assert lj.fold(itself, mean, EMPTY, Tree(None, Tree(1), Tree(2)))[0].tolist() == [1.5]


def test_each_node_has_its_own_random_numbers():
    def noise(params, value, *_):
        return lj.random.uniform(params.next_key(), value.shape)

    ((forest,),) = Trees([chain(20), chain(9)], size=2)
    draw = jax.jit(lambda key: lj.apply(lambda p: lj.fold(noise, noise, p, forest), EMPTY, key=key))
    drawn = [draw(jax.random.key(i))[0][1].numpy()[forest.node_mask] for i in (0, 1)]
    assert len(set(np.concatenate(drawn))) == 58


def test_buffers_count_no_padding():
    class Model(lj.Module):
        def __init__(self):
            self.norm, self.edges = nn.BatchNorm(3, momentum=1.0), lj.Buffer((), init=lj.init.zeros)
            self.after = nn.BatchNorm(3, momentum=1.0)

        def node(self, params, value, children, mask):
            params.update(self.edges, params[self.edges] + mask.sum())
            return value

        def __call__(self, params, forest):
            lj.fold(self.norm, self.node, params, forest)
            return self.after(params, forest.values)

    model, trees = Model(), random_trees(0, 40)
    forest, numbers = next(iter(Trees((trees, np.arange(40)), size=4, shuffle=True)))
    _, params = lj.jit(lambda p, f: lj.apply(model, p, f))(model.init(KEY), forest)
    nodes = [node for i in numbers for node in trees[i].walk()]
    leaves = np.array([node.value for node in nodes if not node.children])
    assert params["edges"] == len(nodes) - 4
    assert_allclose(params["norm.running_var"], leaves.var(0, ddof=1), rtol=1e-4)
    assert_allclose(params["after.running_mean"], np.mean([n.value for n in nodes], 0), atol=1e-5)
    with pytest.raises(ValueError, match="cannot train in the node function"):
        lj.apply(lambda p: lj.fold(itself, lambda p, v, *_: model.norm(p, v), p, forest), params)


@pytest.mark.parametrize(
    ("leaf", "node", "forest", "message"),
    [
        (lambda p, v: jnp.zeros(7), total, chain(3), r"needs a first axis of 1.*\(7,\)"),
        (
            itself,
            lambda p, v, c, m: (v, v),
            chain(3),
            r"leaf gave \(\) and node gave \(\(\), \(\)\)",
        ),
        (itself, lambda p, v, c, m: c, chain(3), r"leaf gave \(\) and node gave \(1,\)"),
        (itself, total, np.ones(3), "expected a forest from lj.data.Trees"),
    ],
)
def test_mistakes_are_named(leaf, node, forest, message):
    with pytest.raises((lj.ShapeError, TypeError), match=message):
        lj.fold(leaf, node, EMPTY, forest)


def test_explain_names_the_line_in_node():
    def rooted(params, value, children, mask):
        return lj.log(value) + children.sum(1)

    ((forest,),) = Trees([Tree(1.0, Tree(-1.0, Tree(2.0)))], size=1)
    with pytest.raises(lj.NonFiniteError, match=r"(?s)log gave NaN.*return lj.log\(value\)"):
        lj.explain(lambda p, f: lj.fold(itself, rooted, p, f)[0].sum(), EMPTY, forest)


class Classifier(lj.Module):
    def __init__(self, sparse, rate):
        self.table, self.drop = nn.Embedding(12, 2, sparse=sparse), nn.Dropout(rate)

    def node(self, params, value, children, mask):
        return lj.tanh(self.table(params, value) + self.drop(params, children.mean(1)))

    def __call__(self, params, forest):
        return lj.fold(self.table, self.node, params, forest)[0]


def training(optimizer, sparse=True, rate=0.0, **options):
    model, rng = Classifier(sparse, rate), np.random.default_rng(0)
    trees = random_trees(0, 8, largest=6, value=lambda: int(rng.integers(1, 12)))
    trainer = lj.Trainer(
        lambda p, f, y: lj.softmax_cross_entropy(model(p, f), y), optimizer, **options
    )
    batches = Trees((trees, np.arange(8) % 2), size=4, shuffle=True)
    return trainer, trainer.init(model.init(KEY), KEY), batches


def test_a_sparse_table_on_a_mesh_trains_as_a_dense_one():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    runs = training(optax.sgd(0.5), mesh=mesh), training(optax.sgd(0.5), sparse=False)
    assert_close(*(fit(*run, epochs=2)[0].params.arrays() for run in runs), 1e-5)


def test_it_resumes_exactly_and_padding_decays_no_row(tmp_path):
    trainer, start, batches = run = training(optax.adamw(0.1, weight_decay=0.5), rate=0.3)
    whole, _ = fit(*run, steps=5)
    fit(*run, steps=3, checkpoint=tmp_path)
    assert_identical(fit(*run, steps=5, checkpoint=tmp_path)[0], whole)
    assert (whole.params["table.weight"][0] == start.params["table.weight"][0]).all()
    others = Trees((random_trees(1, 8, value=int), np.arange(8) % 2), size=4, shuffle=True)
    with pytest.raises(ValueError, match="other data"):
        fit(trainer, start, others, steps=5, checkpoint=tmp_path)
    with pytest.raises(IndexError, match="id 12 is out of range"):
        trainer.evaluate(start.params, Trees(([Tree(12, Tree(1))], [0]), size=1))
