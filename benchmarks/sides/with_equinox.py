"""Equinox: a model of one example under `vmap`, in a `filter_jit` step that donates its state."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import layers
from benchmarks.sides.jax_common import ADAM, StepByStep, cross_entropy
from benchmarks.sides.jax_common import device as device
from benchmarks.sides.jax_common import device_peak_bytes as device_peak_bytes

VERSION = f"jax {jax.__version__}, equinox {eqx.__version__}"
KEY = jax.random.key(0)


def loaded(module, **values):
    values = {name: jnp.asarray(value) for name, value in values.items() if value is not None}
    return eqx.tree_at(lambda m: [getattr(m, name) for name in values], module, [*values.values()])


class Recurrent(eqx.Module):
    cell: eqx.nn.LSTMCell | eqx.nn.GRUCell

    def __call__(self, xs, *, key=None):
        is_lstm, zeros = isinstance(self.cell, eqx.nn.LSTMCell), jnp.zeros(self.cell.hidden_size)

        def step(state, x):
            state = self.cell(x, state)
            return state, state[0] if is_lstm else state

        return jax.lax.scan(step, (zeros, zeros) if is_lstm else zeros, xs)[1]


class Block(eqx.Module):
    first: eqx.nn.LayerNorm
    second: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, block, width):
        self.first, self.second = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.tree_at(
            lambda a: [a.query_proj, a.key_proj, a.value_proj, a.output_proj],
            eqx.nn.MultiheadAttention(block.heads, width, key=KEY),
            [build(part) for part in (block.query, block.key, block.value, block.out)],
        )
        self.up, self.down = build(block.up), build(block.down)

    def __call__(self, x):
        h = jax.vmap(self.first)(x)
        x += self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        h = jax.nn.gelu(jax.vmap(self.up)(jax.vmap(self.second)(x)), approximate=False)
        return x + jax.vmap(self.down)(h)


class Transformer(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: jax.Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm

    def __init__(self, layer):
        width = layer.tokens.shape[1]
        self.tokens = build(layers.Table(layer.tokens))
        self.positions = jnp.asarray(layer.positions)
        self.blocks = [Block(block, width) for block in layer.blocks]
        self.norm = eqx.nn.LayerNorm(width)

    def __call__(self, ids, *, key=None):
        x = jax.vmap(self.tokens)(ids) + self.positions
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.norm)(x) @ self.tokens.weight.T


def build(layer):
    match layer:
        case list():
            return eqx.nn.Sequential([build(each) for each in layer])
        case layers.Linear(weight, bias):
            return loaded(eqx.nn.Linear(*weight.shape, key=KEY), weight=weight.T, bias=bias)
        case layers.Conv(weight, bias, stride, groups):
            options = {"groups": groups, "use_bias": bias is not None, "key": KEY}
            conv = eqx.nn.Conv2d(*layer.sizes, stride, layer.padding, **options)
            bias = None if bias is None else bias[:, None, None]
            return loaded(conv, weight=weight.transpose(3, 2, 0, 1), bias=bias)
        case layers.Relu():
            return eqx.nn.Lambda(jax.nn.relu)
        case layers.MaxPool(window, stride, padding):
            return eqx.nn.MaxPool2d(window, stride, padding)
        case layers.Flatten():
            return eqx.nn.Lambda(lambda x: x.transpose(1, 2, 0).ravel())
        case layers.GlobalMean():
            return eqx.nn.Lambda(lambda x: x.mean((1, 2)))
        case layers.Recurrent("lstm", weight_ih, weight_hh, bias):
            cell = eqx.nn.LSTMCell(*layer.sizes, key=KEY)
            return Recurrent(loaded(cell, weight_ih=weight_ih.T, weight_hh=weight_hh.T, bias=bias))
        case layers.Recurrent("gru", weight_ih, weight_hh, bias):
            cell = loaded(eqx.nn.GRUCell(*layer.sizes, key=KEY), bias_n=jnp.zeros(len(weight_hh)))
            return Recurrent(loaded(cell, weight_ih=weight_ih.T, weight_hh=weight_hh.T, bias=bias))
        case layers.Table(weight):
            return eqx.nn.Embedding(weight=jnp.asarray(weight))
        case layers.Transformer():
            return Transformer(layer)
    raise NotImplementedError(f"{type(layer).__name__} is not written for Equinox")


@eqx.filter_jit(donate="all-except-first")
def step(batch, model, opt_state):
    x, y = batch
    value, grads = eqx.filter_value_and_grad(lambda m: cross_entropy(jax.vmap(m)(x), y))(model)
    updates, opt_state = ADAM.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, value


class Training(StepByStep):
    def __init__(self, workload):
        is_images = workload.x.ndim == 5
        super().__init__(
            workload.x.transpose(0, 1, 4, 2, 3) if is_images else workload.x, workload.y
        )
        self.model = build(workload.layers)
        self.opt_state = ADAM.init(eqx.filter(self.model, eqx.is_array))

    def step(self, x, y):
        self.model, self.opt_state, value = step((x, y), self.model, self.opt_state)
        return value
