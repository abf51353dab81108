"""The training workloads: float32, cross-entropy on the model's output, and Adam."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from benchmarks import layers

LEARNING_RATE = 1e-3


class Workload(NamedTuple):
    layers: list
    #: The inputs and the labels, each (batches, batch size, ...).
    x: np.ndarray
    y: np.ndarray


def _normal(rng, shape, std=1.0):
    values = rng.standard_normal(shape, np.float32)
    values *= std
    return values


def _linear(rng, inputs, outputs):
    return layers.Linear(_normal(rng, (inputs, outputs), inputs**-0.5), _normal(rng, outputs, 0.1))


def _conv(rng, inputs, outputs, width=3, stride=1, groups=1, bias=True):
    shape = (width, width, inputs // groups, outputs)
    weight = _normal(rng, shape, math.prod(shape[:3]) ** -0.5)
    return layers.Conv(weight, _normal(rng, outputs, 0.1) if bias else None, stride, groups)


def _labelled(rng, model, shape):
    return Workload(model, _normal(rng, shape), rng.integers(10, size=shape[:2], dtype=np.int32))


def mlp(rng, sizes, batch, batches):
    model = []
    for inputs, outputs in itertools.pairwise(sizes):
        model += [_linear(rng, inputs, outputs), layers.Relu()]
    return _labelled(rng, model[:-1], (batches, batch, sizes[0]))


def cnn(rng, pool):
    model = [_conv(rng, 1, 32), layers.Relu(), pool, _conv(rng, 32, 64), layers.Relu(), pool]
    model += [layers.Flatten(), _linear(rng, 7 * 7 * 64, 10)]
    return _labelled(rng, model, (128, 64, 28, 28, 1))


def strided(rng):
    model = []
    for inputs, outputs in itertools.pairwise((3, 32, 64, 128)):
        model += [_conv(rng, inputs, outputs, stride=2), layers.Relu()]
    model += [layers.GlobalMean(), _linear(rng, 128, 10)]
    return _labelled(rng, model, (64, 32, 64, 64, 3))


def depthwise(rng):
    model = [_conv(rng, 3, 32), layers.Relu()]
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1)):
        model += [_conv(rng, inputs, inputs, stride=stride, groups=inputs), layers.Relu()]
        model += [_conv(rng, inputs, outputs, width=1), layers.Relu()]
    model += [layers.GlobalMean(), _linear(rng, 128, 10)]
    return _labelled(rng, model, (64, 32, 32, 32, 3))


def resnet18(rng):
    def unit(inputs, outputs, width=3, stride=1):
        return [_conv(rng, inputs, outputs, width, stride, bias=False), layers.BatchNorm(outputs)]

    model = [*unit(3, 64, 7, 2), layers.Relu(), layers.MaxPool(3, 2, 1)]
    for inputs, outputs in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = outputs // inputs
        body = [*unit(inputs, outputs, 3, stride), layers.Relu(), *unit(outputs, outputs)]
        shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else []
        model += [layers.Residual(body, shortcut), layers.Relu()]
    model += [layers.GlobalMean(), _linear(rng, 512, 10)]
    return _labelled(rng, model, (16, 16, 112, 112, 3))


def recurrent(rng, cell, gates, width=128):
    weights = [_normal(rng, (width, gates * width), width**-0.5) for _ in range(2)]
    model = [layers.Recurrent(cell, *weights, _normal(rng, gates * width, 0.1))]
    shape = (128, 32, 50)
    labels = rng.integers(width, size=shape, dtype=np.int32)
    return Workload(model, _normal(rng, (*shape, width)), labels)


def transformer(rng, depth=4, batch=16, tokens=128, vocabulary=256, width=128):
    def block():
        attention = [_linear(rng, width, width) for _ in range(4)]
        network = _linear(rng, width, 4 * width), _linear(rng, 4 * width, width)
        return layers.Block(4, *attention, *network)

    tables = [_normal(rng, (rows, width), width**-0.5) for rows in (vocabulary, tokens)]
    model = [layers.Transformer(*tables, [block() for _ in range(depth)])]
    return Workload(model, *rng.integers(vocabulary, size=(2, 64, batch, tokens), dtype=np.int32))


def lookup(rng, rows=500_000, width=64):
    ids, labels = (rng.integers(n, size=(2048, 1024), dtype=np.int32) for n in (rows, width))
    return Workload([layers.Table(_normal(rng, (rows, width)))], ids, labels)


MAIN = {
    "mlp-small": functools.partial(mlp, sizes=(64, 64, 64, 10), batch=32, batches=4096),
    "mlp-wide": functools.partial(mlp, sizes=(784, 512, 512, 10), batch=128, batches=256),
    "cnn": functools.partial(cnn, pool=layers.MaxPool(2, 2)),
    "lstm": functools.partial(recurrent, cell="lstm", gates=4),
    "transformer": transformer,
    "lookup": lookup,
}
OTHER_SHAPES = {
    "strided": strided,
    "depthwise": depthwise,
    "overlapping-pool": functools.partial(cnn, pool=layers.MaxPool(3, 2, 1)),
    "resnet-18": resnet18,
    "gru": functools.partial(recurrent, cell="gru", gates=3),
    "tokens-1024": functools.partial(transformer, batch=4, tokens=1024),
    "tokens-8192": functools.partial(transformer, depth=1, batch=1, tokens=8192),
    "words-50000": functools.partial(transformer, depth=1, vocabulary=50_000),
}


def build(name):
    """The same weights and data in every process."""
    return (MAIN | OTHER_SHAPES)[name](np.random.default_rng(0))
