"""Recursion over each tree, and PyTorch Geometric on batches that are collated beforehand."""

import itertools

import torch
from torch.nn import functional

from benchmarks.sides.with_torch import VERSION as VERSION
from benchmarks.workloads import LEARNING_RATE


def device():
    return "cpu"


def device_peak_bytes():
    return None


def on_trees(task, weights):
    table, hidden = weights["table.weight"], weights["lstm.weight_hh"]
    width = table.shape[1]

    def words(tree):
        return [tree] if isinstance(tree, int) else words(tree[0]) + words(tree[1])

    def state(tree, leaves, bias):
        if isinstance(tree, int):
            return next(leaves)
        (left, left_memory), (right, right_memory) = (state(t, leaves, bias) for t in tree)
        gates = torch.addmm(bias, torch.cat([left, right], 1), hidden)
        write, keep_left, candidate, read, keep_right = gates.chunk(5, 1)
        memory = write.sigmoid() * candidate.tanh()
        memory = memory + keep_left.sigmoid() * left_memory + keep_right.sigmoid() * right_memory
        return read.sigmoid() * memory.tanh(), memory

    def roots(batch):
        """All the leaves of the batch go at once, and only the rest by recursion."""
        trees, ids = batch
        bias, x = weights["lstm.bias"], functional.embedding(ids, table, sparse=True)
        write, _, candidate, read = torch.addmm(bias, x, weights["lstm.weight_ih"]).chunk(4, 1)
        memory = write.sigmoid() * candidate.tanh()
        leaves = zip((read.sigmoid() * memory.tanh()).split(1), memory.split(1), strict=True)
        bias = torch.cat([bias, bias[width : 2 * width]])
        return torch.cat([state(tree, leaves, bias)[0] for tree in trees])

    batches = ([task.examples[i] for i in rows] for rows in task.batches())
    return roots, [(b, torch.tensor([w for tree in b for w in words(tree)])) for b in batches]


def on_graphs(task, weights):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    layers = [GCNConv(*weights[f"layers.{i}.weight"].shape) for i in range(3)]
    for i, layer in enumerate(layers):
        layer.lin.weight.data = weights[f"layers.{i}.weight"].data.T.contiguous()
        layer.bias = weights[f"layers.{i}.bias"]
        weights[f"layers.{i}.weight"] = layer.lin.weight

    def pooled(batch):
        h = batch.x
        for layer in layers:
            h = layer(h, batch.edge_index).relu()
        return global_mean_pool(h, batch.batch, batch.num_graphs)

    graphs = [
        Data(torch.tensor(nodes), torch.stack([*map(torch.tensor, ends)]))
        for nodes, *ends in task.examples
    ]
    return pooled, [Batch.from_data_list([graphs[i] for i in rows]) for rows in task.batches()]


class Training:
    data_bytes = 0

    def __init__(self, task):
        self.weights = {n: torch.nn.Parameter(torch.tensor(x)) for n, x in task.weights.items()}
        self.encode, batches = (on_trees if task.is_trees else on_graphs)(task, self.weights)
        labels = torch.tensor(task.labels[task.batches()])
        self.batches = itertools.cycle(zip(batches, labels, strict=True))
        dense = [x for name, x in self.weights.items() if name != "table.weight"]
        self.optimizers = [torch.optim.Adam(dense, LEARNING_RATE, fused=True)]
        if task.is_trees:
            self.optimizers += [
                torch.optim.SparseAdam([self.weights["table.weight"]], LEARNING_RATE)
            ]

    def step(self, batch, labels):
        logits = self.encode(batch) @ self.weights["head.weight"] + self.weights["head.bias"]
        loss = functional.cross_entropy(logits, labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def run(self, steps):
        return [self.step(*next(self.batches)) for _ in range(steps)][0]
