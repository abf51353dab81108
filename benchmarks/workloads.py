"""The training workloads. The loss is cross-entropy on the model's output."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from benchmarks import layers, llama, structured

LEARNING_RATE = 1e-3
MIXED_LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01


class Workload(NamedTuple):
    layers: list
    #: The inputs and the labels, each (batches, batch size, ...).
    x: np.ndarray
    y: np.ndarray
    #: bfloat16 over float32 weights with AdamW, and not float32 with Adam.
    mixed: bool = False

    @property
    def has_dropout(self):
        return isinstance(self.layers[0], layers.Encoder)


class Blank:
    """Takes the place of a random generator where only shapes matter. Its arrays use no memory."""

    def integers(self, *bounds, size, dtype=np.int64):
        return np.broadcast_to(np.zeros((), dtype), size)


def _normal(rng, shape, std=1.0):
    if isinstance(rng, Blank):
        return np.broadcast_to(np.float32(0), shape)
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


def _unit(rng, inputs, outputs, width=3, stride=1):
    return [_conv(rng, inputs, outputs, width, stride, bias=False), layers.BatchNorm(outputs)]


def resnet18(rng):
    unit = functools.partial(_unit, rng)
    model = [*unit(3, 64, 7, 2), layers.Relu(), layers.MaxPool(3, 2, 1)]
    for inputs, outputs in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = outputs // inputs
        body = [*unit(inputs, outputs, 3, stride), layers.Relu(), *unit(outputs, outputs)]
        shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else []
        model += [layers.Residual(body, shortcut), layers.Relu()]
    model += [layers.GlobalMean(), _linear(rng, 512, 10)]
    return _labelled(rng, model, (16, 16, 112, 112, 3))


def resnet50(rng, depths=(3, 4, 6, 3), stem=64, batch=128, side=224, classes=1000):
    unit, relu, inputs = functools.partial(_unit, rng), layers.Relu(), stem
    model = [layers.Pixels(), *unit(3, stem, 7, 2), relu, layers.MaxPool(3, 2, 1)]
    for stage, depth in enumerate(depths):
        for i in range(depth):
            width, stride = stem << stage, 2 if stage and not i else 1
            body = [*unit(inputs, width, 1), relu, *unit(width, width, 3, stride), relu]
            shortcut = [] if i else unit(inputs, 4 * width, 1, stride)
            model += [layers.Residual(body + unit(width, 4 * width, 1), shortcut), relu]
            inputs = 4 * width
    model += [layers.GlobalMean(), _linear(rng, inputs, classes)]
    images = rng.integers(256, size=(32, batch, side, side, 3), dtype=np.uint8)
    return Workload(model, images, rng.integers(classes, size=(32, batch), dtype=np.int32))


def u_net(rng, widths=(16, 32, 64, 128), batch=8, side=64, classes=4):
    def block(inputs, outputs):
        after = layers.GroupNorm(8, outputs), layers.Relu()
        return [_conv(rng, inputs, outputs), *after, _conv(rng, outputs, outputs), *after]

    def level(inputs, width, *below):
        if not below:
            return block(inputs, width)
        inner = [layers.MaxPool(2, 2), *level(width, *below), layers.Upsample()]
        return [*block(inputs, width), layers.Skip(inner), *block(width + below[0], width)]

    model = [*level(3, *widths), _conv(rng, widths[0], classes, 1), layers.MoveChannels(last=True)]
    shape = (16, batch, side, side)
    labels = rng.integers(classes, size=shape, dtype=np.int32)
    return Workload(model, _normal(rng, (*shape, 3)), labels)


def convnext(rng, width=96, batch=8, side=28):
    mlp = _linear(rng, width, 4 * width), layers.Gelu(), _linear(rng, 4 * width, width)
    body = [_conv(rng, width, width, 7, groups=width), layers.MoveChannels(last=True)]
    body += [layers.LayerNorm(width), *mlp, layers.MoveChannels(last=False)]
    model = [_conv(rng, 3, width, 1), layers.Residual(body, []), layers.GlobalMean()]
    return _labelled(rng, [*model, _linear(rng, width, 10)], (64, batch, side, side, 3))


def recurrent(rng, cell, gates, width=128):
    weights = [_normal(rng, (width, gates * width), width**-0.5) for _ in range(2)]
    model = [layers.Recurrent(cell, *weights, _normal(rng, gates * width, 0.1))]
    shape = (128, 32, 50)
    labels = rng.integers(width, size=shape, dtype=np.int32)
    return Workload(model, _normal(rng, (*shape, width)), labels)


def _block(rng, width, heads):
    attention = [_linear(rng, width, width) for _ in range(4)]
    return layers.Block(
        heads, *attention, _linear(rng, width, 4 * width), _linear(rng, 4 * width, width)
    )


def transformer(
    rng, depth=4, batch=16, tokens=128, vocabulary=256, width=128, heads=4, tanh_gelu=False
):
    tables = [_normal(rng, (rows, width), width**-0.5) for rows in (vocabulary, tokens)]
    model = [
        layers.Transformer(*tables, [_block(rng, width, heads) for _ in range(depth)], tanh_gelu)
    ]
    return Workload(model, *rng.integers(vocabulary, size=(2, 64, batch, tokens), dtype=np.int32))


def bert(rng, depth=12, batch=64, tokens=128, vocabulary=30_522, width=768, heads=12):
    tables = [_normal(rng, (rows, width)) for rows in (vocabulary, max(tokens, 512), 1)]
    blocks = [_block(rng, width, heads) for _ in range(depth)]
    model = layers.Encoder(*tables, blocks, _linear(rng, width, width), _linear(rng, width, 2), 0.1)
    ids = rng.integers(1, vocabulary, size=(64, batch, tokens), dtype=np.int32)
    ids = ids * (np.arange(tokens) < rng.integers(tokens // 2, tokens + 1, size=(64, batch, 1)))
    return Workload([model], ids, rng.integers(2, size=(64, batch), dtype=np.int32))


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
    "u-net": u_net,
    "convnext": convnext,
    "gru": functools.partial(recurrent, cell="gru", gates=3),
    "transformer-bfloat16": lambda rng: transformer(rng)._replace(mixed=True),
    "tokens-1024": functools.partial(transformer, batch=4, tokens=1024),
    "tokens-8192": functools.partial(transformer, depth=1, batch=1, tokens=8192),
    "words-50000": functools.partial(transformer, depth=1, vocabulary=50_000),
    "dropout-4096": functools.partial(
        bert, depth=2, batch=1, tokens=4096, vocabulary=256, width=256, heads=8
    ),
}
_BASE = {"width": 768, "heads": 12}
GPU = {
    "gpt2": functools.partial(
        transformer, depth=12, batch=8, tokens=1024, vocabulary=50_257, tanh_gelu=True, **_BASE
    ),
    "long": functools.partial(transformer, batch=2, tokens=8192, vocabulary=8192, **_BASE),
    "bert": bert,
    "resnet": resnet50,
    **llama.TASKS,
}
_TINY_TEXT = {"depth": 1, "batch": 2, "tokens": 32, "vocabulary": 64, "width": 32, "heads": 2}
#: The same programs at a size that shows on any machine, in seconds, that they work.
GPU_TINY = {
    **{f"{name}-tiny": functools.partial(GPU[name], **_TINY_TEXT) for name in ("gpt2", "bert")},
    "long-tiny": functools.partial(GPU["long"], **_TINY_TEXT | {"tokens": 320}),
    "resnet-tiny": functools.partial(resnet50, depths=(1,), stem=8, batch=4, side=16, classes=10),
    **llama.TINY_TASKS,
}


def build(name, blank=False):
    """The same weights and data in every process, or if `blank`, zeros of their shapes."""
    rng = Blank() if blank else np.random.default_rng(0)
    workload = (MAIN | OTHER_SHAPES | GPU | GPU_TINY | structured.TASKS)[name](rng)
    if isinstance(workload, Workload) and name in GPU | GPU_TINY:
        return workload._replace(mixed=True)
    return workload
