"""Flax NNX: `nnx.jit` and `nnx.Optimizer`, with the graph traversal cached."""

import functools

import flax
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import layers
from benchmarks.sides.jax_common import ADAM, StepByStep, cross_entropy, given
from benchmarks.sides.jax_common import device as device
from benchmarks.sides.jax_common import device_peak_bytes as device_peak_bytes

VERSION = f"jax {jax.__version__}, flax {flax.__version__}"


def loaded(module, weight, bias=None):
    module.kernel[...] = jnp.asarray(weight).reshape(module.kernel.shape)
    if bias is not None:
        module.bias[...] = jnp.asarray(bias).reshape(module.bias.shape)
    return module


class Residual(nnx.Module):
    def __init__(self, layer, rngs):
        self.body, self.shortcut = build(layer.body, rngs), build(layer.shortcut, rngs)

    def __call__(self, x):
        return self.body(x) + self.shortcut(x)


class Block(nnx.Module):
    def __init__(self, block, width, rngs):
        self.first, self.second = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(block.heads, width, decode=False, rngs=rngs)
        for name in ("query", "key", "value", "out"):
            source = getattr(block, name)
            loaded(getattr(self.attention, name), source.weight, source.bias)
        self.up, self.down = build(block.up, rngs), build(block.down, rngs)

    def __call__(self, x):
        x += self.attention(self.first(x), mask=nnx.make_causal_mask(x[:1, :, 0], dtype=bool))
        return x + self.down(nnx.gelu(self.up(self.second(x)), approximate=False))


class Transformer(nnx.Module):
    def __init__(self, layer, rngs):
        width = layer.tokens.shape[1]
        self.tokens = build(layers.Table(layer.tokens), rngs)
        self.positions = nnx.Param(jnp.asarray(layer.positions))
        self.blocks = nnx.Sequential(*(Block(block, width, rngs) for block in layer.blocks))
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        return self.tokens.attend(self.norm(self.blocks(self.tokens(ids) + self.positions[...])))


def build(layer, rngs):
    match layer:
        case []:
            return lambda x: x
        case list():
            return nnx.Sequential(*(build(each, rngs) for each in layer))
        case layers.Linear(weight, bias):
            return loaded(nnx.Linear(*weight.shape, rngs=rngs), weight, bias)
        case layers.Conv(weight, bias, stride, groups):
            inputs, outputs, width = layer.sizes
            options = {"padding": layer.padding, "use_bias": bias is not None, "rngs": rngs}
            shape = (inputs, outputs, (width, width), stride)
            return loaded(nnx.Conv(*shape, feature_group_count=groups, **options), weight, bias)
        case layers.Relu():
            return nnx.relu
        case layers.MaxPool(window, stride, padding):
            pads = ((padding, padding),) * 2
            return lambda x: nnx.max_pool(x, (window,) * 2, (stride,) * 2, pads)
        case layers.Flatten():
            return lambda x: x.reshape(len(x), -1)
        case layers.GlobalMean():
            return functools.partial(jnp.mean, axis=(1, 2))
        case layers.BatchNorm(features):
            return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)
        case layers.Residual():
            return Residual(layer, rngs)
        case layers.Recurrent(kind, weight_ih, weight_hh, bias):
            is_lstm = kind == "lstm"
            cell = (nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell)(*layer.sizes, rngs=rngs)
            loaded(cell.dense_i, weight_ih, None if is_lstm else bias)
            loaded(cell.dense_h, weight_hh, bias if is_lstm else None)
            return nnx.RNN(cell)
        case layers.Table(weight):
            return nnx.Embed(*weight.shape, embedding_init=given(weight), rngs=rngs)
        case layers.Transformer():
            return Transformer(layer, rngs)


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, x, y):
    value, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return value


class Training(StepByStep):
    def __init__(self, workload):
        super().__init__(workload.x, workload.y)
        model = build(workload.layers, nnx.Rngs(0))
        self.step = nnx.cached_partial(step, model, nnx.Optimizer(model, ADAM, wrt=nnx.Param))
