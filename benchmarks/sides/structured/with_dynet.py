"""Recursion over each tree, which DyNet batches automatically."""

import itertools

import dynet_config
import numpy as np

from benchmarks.workloads import LEARNING_RATE

dynet_config.set(autobatch=1, mem=1024)

import dynet as dy  # noqa: E402  (it reads its settings on import)

VERSION = f"dynet {dy.__version__}"


def device():
    return "cpu"


def device_peak_bytes():
    return None


class Training:
    data_bytes = 0

    def __init__(self, task):
        given, model = task.weights, dy.ParameterCollection()
        self.table = model.lookup_parameters_from_numpy(given["table.weight"])
        self.width = width = given["table.weight"].shape[1]
        forget, bias = np.s_[width : 2 * width], given["lstm.bias"]
        self.leaf, self.node, self.head = (
            [model.parameters_from_numpy(x.T) for x in pair]
            for pair in (
                (np.delete(bias, forget), np.delete(given["lstm.weight_ih"], forget, 1)),
                (np.append(bias, bias[forget]), given["lstm.weight_hh"]),
                (given["head.bias"], given["head.weight"]),
            )
        )
        self.model, self.trainer = model, dy.AdamTrainer(model, LEARNING_RATE)
        self.trainer.set_clip_threshold(0)
        self.task, self.batches = task, itertools.cycle(task.batches())

    def gates(self, weights, x, count):
        gates = dy.affine_transform([*weights, x])
        return [dy.pick_range(gates, i * self.width, (i + 1) * self.width) for i in range(count)]

    def state(self, tree):
        if isinstance(tree, int):
            write, candidate, read = self.gates(self.leaf, self.table[tree], 3)
            kept = []
        else:
            (left, right), memories = zip(*map(self.state, tree), strict=True)
            write, keep_left, candidate, read, keep_right = self.gates(
                self.node, dy.concatenate([left, right]), 5
            )
            kept = [*map(dy.cmult, map(dy.logistic, (keep_left, keep_right)), memories)]
        memory = dy.cmult(dy.logistic(write), dy.tanh(candidate))
        memory = dy.esum([memory, *kept]) if kept else memory
        return dy.cmult(dy.logistic(read), dy.tanh(memory)), memory

    def step(self, rows):
        dy.renew_cg()
        logits = [
            dy.affine_transform([*self.head, self.state(self.task.examples[i])[0]]) for i in rows
        ]
        loss = dy.esum([*map(dy.pickneglogsoftmax, logits, self.task.labels[rows].tolist())]) / len(
            rows
        )
        value = loss.value()
        loss.backward()
        self.trainer.update()
        return value

    def run(self, steps):
        return [self.step(next(self.batches)) for _ in range(steps)][0]
