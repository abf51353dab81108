"""Seeded trees and graphs, and plain recursion."""

import numpy as np

from lampjax.data import Graph, Tree


def random_tree(rng, nodes, most=3, value=None):
    value = value or (lambda: rng.normal(size=3).astype("f4"))
    if nodes == 1:
        return Tree(value())
    count = rng.integers(1, min(most, nodes - 1) + 1)
    sizes = 1 + rng.multinomial(nodes - 1 - count, rng.dirichlet(np.ones(count)))
    return Tree(value(), *(random_tree(rng, n, most, value) for n in sizes))


def random_trees(seed, count, largest=12, **options):
    rng = np.random.default_rng(seed)
    return [random_tree(rng, n, **options) for n in rng.integers(1, largest + 1, count)]


def chain(nodes, value=1.0):
    tree = Tree(value)
    for _ in range(nodes - 1):
        tree = Tree(value, tree)
    return tree


def random_graph(rng, nodes):
    senders, receivers = rng.integers(nodes, size=(2, rng.integers(3 * nodes)))
    return Graph(rng.normal(size=(nodes, 3)), senders, receivers, rng.random(len(senders)))


def random_graphs(seed, count, largest=12):
    rng = np.random.default_rng(seed)
    return [random_graph(rng, n) for n in rng.integers(1, largest + 1, count)]


def recurse(f, tree, seen=None):
    """`f(value, children's states)` at the root. `seen` gets every node's, parents first."""
    seen = [] if seen is None else seen
    place = len(seen)
    seen.append(None)
    seen[place] = f(tree.value, [recurse(f, child, seen) for child in tree.children])
    return seen[place]
