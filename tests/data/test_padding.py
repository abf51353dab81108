"""A loss over a batch's nodes or edges leaves the padding out, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.data import Graph, Graphs, Tree, Trees

KEY = jax.random.key(0)


def ring(n):
    nodes = {"x": np.cos(np.arange(n * 8.0)).reshape(n, 8), "y": np.arange(n) / n}
    nodes["label"] = np.arange(n) % 2
    return Graph(nodes, np.arange(n), (np.arange(n) + 1) % n, np.ones(n))


# There are 8 rows of nodes and 16 of edges, and the features and the layers are as wide.
((G,),) = Graphs([ring(3), ring(4)], size=2)


class Net(lj.Module):
    def __init__(self, layer):
        self.first, self.norm, self.drop = nn.Linear(8, 16), nn.BatchNorm(16), nn.Dropout(0.1)
        self.last = layer(16, 8)

    def __call__(self, params, g):
        h = self.drop(params, self.norm(params, self.first(params, g.nodes["x"])).relu())
        if isinstance(self.last, nn.Linear):
            return self.last(params, h)
        return self.last(params, h, g.senders, g.receivers, mask=g.edge_mask)


def errors(h, g):
    return (h[:, 0] - g.nodes["y"]) ** 2


def scores(h, g):
    return (h[g.senders] * h[g.receivers]).sum(-1)


def adjacency(g):
    return jnp.zeros((8, 8)).at[g.receivers, g.senders].add(1)


WRONG = [
    lambda h, g: lj.softmax_cross_entropy(h, g.nodes["label"]),
    lambda h, g: lj.softmax_cross_entropy(h, g.nodes["label"], reduction="sum"),
    lambda h, g: lj.linear_cross_entropy(h, jnp.eye(8), g.nodes["label"]),
    lambda h, g: lj.mse_loss(h[:, :1], g.nodes["y"]),
    lambda h, g: lj.mse_loss(h, g.nodes["x"]),
    lambda h, g: lj.binary_cross_entropy_with_logits_loss(h[:, 0], g.nodes["label"]),
    lambda h, g: optax.softmax_cross_entropy_with_integer_labels(h.value, g.nodes["label"]).mean(),
    lambda h, g: errors(h, g).mean(),
    lambda h, g: errors(h, g).sum() / g.node_mask.sum(),
    lambda h, g: ((h - g.nodes["x"]).T.reshape(-1) ** 2).sum(),
    lambda h, g: jax.vmap(lambda a, b: (a * b).sum())(h.value, g.nodes["x"]).mean(),
    lambda h, g: (h.argmax(-1) == g.nodes["label"]).mean(),
    lambda h, g: h[:, 0] @ g.nodes["y"],
    lambda h, g: lj.mse_loss(scores(h, g), g.edges),
    lambda h, g: scores(h, g).sigmoid().log().mean(),
]
RIGHT = [
    lambda h, g: lj.softmax_cross_entropy(h, lj.where(g.node_mask, g.nodes["label"], -100)),
    lambda h, g: lj.softmax_cross_entropy(h, np.where(G.node_mask, G.nodes["label"], -100)),
    lambda h, g: lj.softmax_cross_entropy(
        h, lj.one_hot(g.nodes["label"], 8) * g.node_mask[:, None]
    ),
    lambda h, g: lj.mse_loss(h, g.nodes["x"], "none").mean(where=g.node_mask[:, None]),
    lambda h, g: (errors(h, g) * g.node_mask).sum() / g.node_mask.sum(),
    lambda h, g: errors(h, g) @ g.node_mask.astype(float),
    lambda h, g: lj.where(jnp.arange(8) < g.node_counts.sum(), errors(h, g), 0).sum(),
    lambda h, g: errors(h, g)[:7].mean() + errors(h, g)[np.array([0, 4])].mean(),
    lambda h, g: ((h[:, 0] - 1e9 * ~g.node_mask).softmax() * g.nodes["y"]).sum(),
    lambda h, g: g.pool(errors(h, g)).mean() + g.pool(h, "max").sum(),
    lambda h, g: g.pool(adjacency(g) @ g.nodes["x"]).mean(),
    lambda h, g: g.pool(jax.nn.one_hot(g.receivers, 8).T @ g.edges).mean(),
    lambda h, g: (scores(h, g) * g.edge_mask).sum(),
    lambda h, g: (scores(h, g) * g.node_mask[g.senders]).sum(),
    lambda h, g: (g.edges * (g.senders != g.receivers)).sum(),
    lambda h, g: lj.mse_loss(jnp.ones((8, 16)), jnp.zeros((8, 16))) + g.pool(h).sum(),
]


def traced(model, loss):
    params = jax.eval_shape(model.init, KEY)

    def run(params, g):
        return lj.apply(lambda p, g: loss(model(p, g), g), params, g, key=KEY)[0]

    return run, params


@pytest.mark.parametrize("i", range(len(WRONG)))
def test_a_loss_that_counts_padding_is_refused(i):
    run, params = traced(Net(nn.Linear), WRONG[i])
    with pytest.raises(ValueError, match="counts the rows of padding.*node_mask"):
        jax.eval_shape(lj.jit(run), params, G)


@pytest.mark.parametrize("layer", [nn.GraphConv, nn.GraphAttention])
def test_a_layers_edge_mask_does_not_count_for_the_loss(layer):
    run, params = traced(Net(layer), WRONG[3])
    with pytest.raises(ValueError, match="padding"):
        jax.eval_shape(lj.jit(lj.grad(run)), params, G)
    alone = layer(8, 8)

    def mean(params, g):
        return alone(params, g.nodes["x"], g.senders, g.receivers, mask=g.edge_mask).mean()

    with pytest.raises(ValueError, match="padding"):
        jax.eval_shape(lj.jit(mean), jax.eval_shape(alone.init, KEY), G)
    run, params = traced(Net(layer), RIGHT[0])
    jax.eval_shape(lj.jit(lj.grad(run)), params, G)


def test_losses_that_leave_padding_out_are_right():
    """Each gives the same number whatever the rows of padding hold."""

    def run(g):
        return jnp.stack([jnp.asarray(loss(lj.sin(g.nodes["x"]), g)) for loss in RIGHT])

    def changed(path, x):
        is_value = path[0].name in ("nodes", "edges")
        return np.concatenate([x[:7], x[7:] + 1]) if is_value else x

    run = lj.jit(run)
    np.testing.assert_allclose(run(G), run(jax.tree.map_with_path(changed, G)), rtol=1e-6)


def test_the_trainer_refuses_it_for_trees_too():
    trees = Trees([Tree(0, Tree(1), Tree(1)), Tree(1)], size=2)
    table = nn.Embedding(2, 2)

    def loss(params, forest, is_masked):
        _, states = lj.fold(
            table, lambda p, v, below, _: table(p, v) + below.sum(1), params, forest
        )
        labels = lj.where(forest.node_mask, forest.values, -100) if is_masked else forest.values
        return lj.softmax_cross_entropy(states, labels)

    def evaluate(is_masked):
        trainer = lj.Trainer(lambda p, forest: loss(p, forest, is_masked), optax.sgd(0.1))
        return trainer.evaluate(lj.Registry({"weight": np.eye(2)}), trees)

    with pytest.raises(ValueError, match="test_padding.py.*softmax_cross_entropy.*padding"):
        evaluate(False)
    # Three leaves have their label's logit 1 above the other, and the root has it 1 below.
    assert evaluate(True)["loss"] == pytest.approx((3 * np.log1p(1 / np.e) + np.log1p(np.e)) / 4)
