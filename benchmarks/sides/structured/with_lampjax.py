"""A whole `trainer.fit` call, which pads and schedules each batch as it goes."""

import jax

import lampjax as lj
from benchmarks.sides import with_lampjax
from benchmarks.sides.jax_common import ADAM
from benchmarks.sides.with_lampjax import VERSION as VERSION
from benchmarks.sides.with_lampjax import device as device
from benchmarks.sides.with_lampjax import device_peak_bytes as device_peak_bytes
from benchmarks.structured import BATCH
from lampjax import nn


class OnTrees(lj.Module):
    def __init__(self, weights):
        words, width = weights["table.weight"].shape
        self.table = nn.Embedding(words, width, sparse=True)
        self.lstm = nn.TreeLSTM(width, width, "binary")
        self.head = nn.Linear(*weights["head.weight"].shape)

    def __call__(self, params, forest):
        (h, _), _ = self.lstm(params, forest, self.table)
        return self.head(params, h)


class OnGraphs(lj.Module):
    def __init__(self, weights):
        self.layers = [nn.GraphConv(*weights[f"layers.{i}.weight"].shape) for i in range(3)]
        self.head = nn.Linear(*weights["head.weight"].shape)

    def __call__(self, params, g):
        h = g.nodes
        for layer in self.layers:
            h = layer(params, h, g.senders, g.receivers, mask=g.edge_mask).relu()
        return self.head(params, g.pool(h, "mean"))


def tree(nested):
    is_leaf = isinstance(nested, int)
    return lj.data.Tree(nested) if is_leaf else lj.data.Tree(None, *map(tree, nested))


class Training(with_lampjax.Training):
    def __init__(self, task):
        if task.is_trees:
            model, batcher, examples = OnTrees, lj.data.Trees, map(tree, task.examples)
        else:
            model, batcher = OnGraphs, lj.data.Graphs
            examples = (lj.data.Graph(*graph) for graph in task.examples)
        model = model(task.weights)
        self.batches = batcher(([*examples], task.labels), size=BATCH, shuffle=True)
        self.trainer = lj.Trainer(lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), ADAM)
        key = jax.random.key(0)
        self.state = self.trainer.init(model.init(key).set(task.weights), key)
        self.compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self.count)

    def count(self, event, duration, **details):
        self.compilations += event.endswith("backend_compile_duration")
