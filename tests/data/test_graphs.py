"""Graph and Graphs, against one graph at a time."""

import pickle

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from lampjax.data import Graph, Graphs
from tests.data.structures import random_graph, random_graphs
from tests.train.problems import assert_close

KEY = jax.random.key(0)


class Network(lj.Module):
    def __init__(self):
        self.convolve, self.attend = nn.GraphConv(3, 4), nn.GraphAttention(4, 4, heads=2)

    def __call__(self, params, g):
        # Padding that held zeros would spoil the gradient of this norm.
        h = g.nodes / lj.sqrt((g.nodes**2).sum(-1, keepdims=True))
        h = self.convolve(params, h, g.senders, g.receivers, weights=g.edges, mask=g.edge_mask)
        h = self.attend(params, h.tanh(), g.senders, g.receivers)  # No real node needs the mask.
        return lj.concatenate([g.pool(h, kind) for kind in ("mean", "sum", "max")], -1)


def test_values_and_gradients_equal_one_graph_at_a_time():
    model, graphs = Network(), random_graphs(0, 4, largest=6)
    params = model.init(KEY)
    ((g,),) = Graphs(graphs, size=4)

    def both(f):
        return jax.jit(lambda p: (f(p), lj.grad(lambda p: f(p).sin().sum())(p)))(params)

    alone = both(lambda p: lj.concatenate([model(p, graph) for graph in graphs]))
    assert_close(both(lambda p: model(p, g)), alone, 1e-5)
    assert_allclose(lj.predict(model, params, graphs), alone[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["mean", "sum", "max"])
def test_pooling_reads_real_nodes_alone(kind):
    graphs = [*random_graphs(1, 5), Graph([], [], [], [])]
    ((g,),) = Graphs(graphs, size=6)
    x = np.where(g.node_mask[:, None], g.nodes - 9, np.nan)
    expected = [getattr(np, kind)(graph.nodes - 9, 0) for graph in graphs[:5]]
    assert_allclose(g.pool(x, kind), [*expected, np.zeros(3)], rtol=1e-5)
    assert np.isfinite(lj.grad(lambda x: g.pool(x, kind).sum())(x)).all()
    x[0, 0] = np.nan
    assert np.isnan(g.pool(x, kind)[0, 0])


def test_pooling_refuses_other_rows_and_kinds():
    ((g,),) = Graphs(random_graphs(1, 2), size=2)
    with pytest.raises(lj.ShapeError, match="a row for each of the"):
        g.pool(g.nodes[g.node_mask])
    with pytest.raises(ValueError, match="not 'min'"):
        g.pool(g.nodes, "min")


def test_epochs_hold_every_edge_in_few_shapes():
    graphs = random_graphs(2, 300, largest=60)
    batches, shapes, real, padded = Graphs((graphs, np.arange(300)), 32, True), set(), 0, 0
    for epoch in range(20):
        for g, numbers in batches.epoch(epoch):
            for ends, name in ((g.senders, "senders"), (g.receivers, "receivers")):
                expected = np.concatenate(
                    [graphs[i].nodes[getattr(graphs[i], name)] for i in numbers]
                )
                assert_allclose(g.nodes[ends[g.edge_mask]], expected, rtol=1e-6)
                assert not g.node_mask[ends[~g.edge_mask]].any()
            shapes.add((len(g.nodes), len(g.edges), len(numbers)))
            real, padded = real + g.node_mask.sum(), padded + len(g.nodes)
    assert len(shapes) <= 8 and padded < 1.4 * real


def test_batch_norm_measures_the_real_rows_of_each_field():
    left, right, norms = (
        random_graphs(3, 4),
        random_graphs(3, 4)[::-1],
        nn.Sequential(
            nn.BatchNorm(3, momentum=1.0),
            nn.BatchNorm(3, momentum=1.0),
            nn.BatchNorm(1, momentum=1.0),
        ),
    )
    right[0] = Graph(right[0].nodes + 5, right[0].senders, right[0].receivers, right[0].edges)

    def loss(params, a, b):
        parts = a.nodes, b.nodes, a.edges[:, None]
        return sum(norm(params, x).sum() for norm, x in zip(norms, parts, strict=True))

    trainer = lj.Trainer(loss, optax.sgd(0.1))
    state, _ = trainer.fit(
        trainer.init(norms.init(KEY), KEY), Graphs((left, right), 4), progress=False
    )
    rows = [g.nodes for g in left], [g.nodes for g in right], [g.edges[:, None] for g in left]
    for i, x in enumerate(map(np.concatenate, rows)):
        assert_allclose(state.params[f"{i}.running_mean"], x.mean(0), atol=1e-5)
        assert_allclose(state.params[f"{i}.running_var"], x.var(0, ddof=1), rtol=1e-4)
    apart = [next(iter(Graphs(graphs, 4)))[0] for graphs in (left, right)]
    with pytest.raises(ValueError, match="unclear which are real"):
        lj.apply(loss, state.params, *apart)


def test_means_are_over_examples_whatever_the_batches():
    graphs, y = random_graphs(4, 11), np.arange(11) % 3

    def loss(params, g, y):
        logits = params["w"] * g.pool(g.nodes)
        extras = {"accuracy": lj.metrics.accuracy(logits, y), "top": logits.max(-1).sum() / len(y)}
        return lj.softmax_cross_entropy(logits, y), extras | {"weight_alone": params["w"]}

    logits = np.array([graph.nodes.mean(0) for graph in graphs])
    scores = lj.Trainer(loss, optax.sgd(0)).evaluate(
        lj.Registry({"w": 1.0}), Graphs((graphs, y), 4)
    )
    assert_allclose(
        scores["loss"], (np.log(np.exp(logits).sum(1)) - logits[range(11), y]).mean(), 1e-5
    )
    assert_allclose(scores["accuracy"], (logits.argmax(1) == y).mean(), 1e-6)
    assert_allclose(scores["top"], logits.max(1).mean(), 1e-5)


def test_a_nan_is_put_down_to_its_example():
    graphs = random_graphs(5, 6)
    graphs[4].edges[-1] = np.nan
    trainer = lj.Trainer(lambda p, g: (p["w"] * g.edges * g.edge_mask).sum(), optax.sgd(0))
    with pytest.raises(lj.NonFiniteError, match=r"\(g\.edges\) holds NaN in row 4 of the data"):
        trainer.evaluate(lj.Registry({"w": 1.0}), Graphs(graphs, 3, shuffle=True))


def test_predict_refuses_a_row_for_each_node():
    with pytest.raises(lj.ShapeError, match="one row for each example.*node_mask"):
        lj.predict(lambda p, g: g.nodes, lj.Registry({}), random_graphs(0, 3))


GOOD = Graph(np.ones((2, 3)), [0], [1])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Graph(np.ones((2, 3)), [0, 1], [1, 2]), "example 2: edge 1 runs from node 1 to node 2"),
        (Graph(np.ones((2, 3)), [-1], [1]), "example 2: edge 0 runs from node -1"),
        (Graph(np.ones((2, 3)), [0.5], [1]), "example 2: .* must be integers"),
        (Graph(np.ones((2, 3)), [0, 1], [1]), r"example 2: .* shapes \(2,\) and \(1,\)"),
        (Graph(np.ones((2, 4)), [0], [1]), r"`nodes` of example 2 has shape \(2, 4\)"),
        (Graph({"a": [1, 2], "b": [1]}, [0], [1]), "example 2: `nodes` holds arrays with one row"),
        (Graph(np.ones((2, 3)), [0], [1], [1.0]), "`edges` of example 2 has the form array"),
        (
            Graph(np.ones((2, 3)), [0], [1], [1.0, 2.0]),
            "example 2: it has 1 edge, but `edges` has 2",
        ),
        (None, "example 2 is NoneType, not a Graph"),
    ],
)
def test_bad_data_is_refused_by_example(bad, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        Graphs(([GOOD, GOOD, bad], [0, 1, 2]), size=2)


def test_graphs_without_edges_keep_their_ids_as_integers():
    ((g,),) = Graphs([Graph([], [], []), Graph([7, 8], [], [])], size=2)
    assert g.nodes.dtype == g.senders.dtype == np.int32
    assert set(g.nodes) == {7, 8} and not g.edge_mask.any()


def test_a_small_graph_draws_itself():
    graph = pickle.loads(pickle.dumps(Graph(np.ones((4, 3)), [0, 1, 1, 3], [1, 0, 2, 3])))
    page = graph._repr_html_()
    assert (page.count("<rect"), page.count("z"), "nan" in page) == (
        4,
        1 + page.count("size"),
        False,
    )
    assert next(iter(Graphs([graph, GOOD], 2)))[0]._repr_html_().count("<rect") == 6
    assert "too large" in random_graph(np.random.default_rng(0), 500)._repr_html_()
    assert "edge 0 runs from node 0 to node 9" in Graph([1], [0], [9])._repr_html_()
