"""The workloads on trees and on graphs. Both classify, with Adam, in shuffled batches."""

import itertools
from typing import NamedTuple

import numpy as np

BATCH, BATCHES, CLASSES = 32, 64, 5


class Workload(NamedTuple):
    #: A tree is a word or a pair of trees. A graph is (nodes, senders, receivers).
    examples: list
    labels: np.ndarray
    #: By lampjax's names, and in its layout.
    weights: dict
    has_dropout: bool = False

    @property
    def is_trees(self):
        return "table.weight" in self.weights

    def batches(self):
        """The examples' numbers, in the order that lampjax's first epoch has them."""
        return np.random.default_rng([0, 0]).permutation(len(self.labels)).reshape(-1, BATCH)


def _workload(rng, examples, shapes):
    weights = {name: rng.uniform(-0.1, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    return Workload(examples, rng.integers(CLASSES, size=len(examples)), weights)


def trees(rng, width=128, words=10_000):
    def tree(leaves):
        if leaves == 1:
            return int(rng.integers(words))
        left = rng.integers(1, leaves)
        return tree(left), tree(leaves - left)

    shapes = {
        "table.weight": (words, width),
        "lstm.weight_ih": (width, 4 * width),
        "lstm.weight_hh": (2 * width, 5 * width),
        "lstm.bias": 4 * width,
        "head.weight": (width, CLASSES),
        "head.bias": CLASSES,
    }
    return _workload(rng, [*map(tree, rng.integers(5, 51, BATCH * BATCHES))], shapes)


def graphs(rng, widths=(32, 128, 128, 128)):
    def graph(nodes):
        """A ring and as many chords, with each edge listed both ways."""
        ends = np.tile(np.arange(nodes), 2)
        others = (ends + np.append(np.ones(nodes, int), rng.integers(2, nodes - 1, nodes))) % nodes
        features = rng.standard_normal((nodes, widths[0]), np.float32)
        return features, np.append(ends, others), np.append(others, ends)

    shapes = {"head.weight": (widths[-1], CLASSES), "head.bias": CLASSES}
    for i, pair in enumerate(itertools.pairwise(widths)):
        shapes |= {f"layers.{i}.weight": pair, f"layers.{i}.bias": pair[1]}
    return _workload(rng, [*map(graph, rng.integers(10, 61, BATCH * BATCHES))], shapes)


TASKS = {"trees": trees, "graphs": graphs}
