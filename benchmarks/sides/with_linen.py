"""JAX with Flax Linen's layers and optax: one jitted step, with its state donated."""

import functools

import flax
import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks import layers
from benchmarks.sides.jax_common import ADAM, StepByStep, cross_entropy, given
from benchmarks.sides.jax_common import device as device
from benchmarks.sides.jax_common import device_peak_bytes as device_peak_bytes

VERSION = f"jax {jax.__version__}, flax {flax.__version__}"


def dense(layer):
    return nn.Dense(len(layer.bias), kernel_init=given(layer.weight), bias_init=given(layer.bias))


def transformer(layer, ids):
    tokens = nn.Embed(*layer.tokens.shape, embedding_init=given(layer.tokens))
    positions = nn.Embed(*layer.positions.shape, embedding_init=given(layer.positions))
    x = tokens(ids) + positions.embedding
    for i, block in enumerate(layer.blocks):
        attention = nn.MultiHeadDotProductAttention(block.heads, name=f"attention_{i}")
        x += attention(nn.LayerNorm(1e-5)(x), mask=nn.make_causal_mask(ids[:1], dtype=bool))
        hidden = nn.gelu(dense(block.up)(nn.LayerNorm(1e-5)(x)), approximate=False)
        x += dense(block.down)(hidden)
    return tokens.attend(nn.LayerNorm(1e-5)(x))


def apply(layer, x):
    match layer:
        case list():
            return functools.reduce(lambda x, each: apply(each, x), layer, x)
        case layers.Linear():
            return dense(layer)(x)
        case layers.Conv():
            _, outputs, width = layer.sizes
            return nn.Conv(
                outputs,
                (width, width),
                layer.stride,
                layer.padding,
                feature_group_count=layer.groups,
                use_bias=layer.bias is not None,
                kernel_init=given(layer.weight),
                bias_init=given(layer.bias),
            )(x)
        case layers.Relu():
            return nn.relu(x)
        case layers.Gelu():
            return nn.gelu(x, approximate=False)
        case layers.Upsample():
            n, height, width, channels = x.shape
            return jax.image.resize(x, (n, 2 * height, 2 * width, channels), "linear")
        case layers.MoveChannels():
            return x
        case layers.GroupNorm(groups):
            return nn.GroupNorm(groups, epsilon=1e-5)(x)
        case layers.LayerNorm():
            return nn.LayerNorm(1e-5)(x)
        case layers.Skip(body):
            return jax.numpy.concatenate([x, apply(body, x)], -1)
        case layers.MaxPool(window, stride, padding):
            return nn.max_pool(x, (window,) * 2, (stride,) * 2, ((padding, padding),) * 2)
        case layers.Flatten():
            return x.reshape(len(x), -1)
        case layers.GlobalMean():
            return x.mean((1, 2))
        case layers.BatchNorm():
            return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)
        case layers.Residual(body, shortcut):
            return apply(body, x) + apply(shortcut, x)
        case layers.Recurrent():
            cell = nn.OptimizedLSTMCell if layer.cell == "lstm" else nn.GRUCell
            return nn.RNN(cell(layer.sizes[1], name="cell"))(x)
        case layers.Table(weight):
            return nn.Embed(*weight.shape, embedding_init=given(weight))(x)
        case layers.Transformer():
            return transformer(layer, x)


def load(params, layer):
    """Sets the weights of the layers that have no initializer for each one."""

    def put(target, name, value):
        target[name] = jax.numpy.asarray(value).reshape(target[name].shape)

    if isinstance(layer, layers.Recurrent):
        gates, biased = ("ifgo", "h") if layer.cell == "lstm" else ("rzn", "i")
        parts = (
            np.split(a, len(gates), -1) for a in (layer.weight_ih, layer.weight_hh, layer.bias)
        )
        for gate, from_input, from_hidden, bias in zip(gates, *parts, strict=True):
            put(params["cell"]["i" + gate], "kernel", from_input)
            put(params["cell"]["h" + gate], "kernel", from_hidden)
            put(params["cell"][biased + gate], "bias", bias)
    if isinstance(layer, layers.Transformer):
        for i, block in enumerate(layer.blocks):
            for name, target in params[f"attention_{i}"].items():
                put(target, "kernel", getattr(block, name).weight)
                put(target, "bias", getattr(block, name).bias)


class Training(StepByStep):
    def __init__(self, workload):
        super().__init__(workload.x, workload.y)

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return apply(workload.layers, x)

        def loss(params, statistics, x, y):
            variables = {"params": params, **statistics}
            logits, statistics = Model().apply(variables, x, mutable=["batch_stats"])
            return cross_entropy(logits, y), statistics

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, x, y):
            params, statistics, opt_state = state
            gradient = jax.value_and_grad(loss, has_aux=True)
            (value, statistics), grads = gradient(params, statistics, x, y)
            updates, opt_state = ADAM.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), statistics, opt_state), value

        statistics = Model().init(jax.random.key(0), workload.x[0, :1])
        params = statistics.pop("params")
        for layer in workload.layers:
            load(params, layer)
        self.state, self.compiled = (params, statistics, ADAM.init(params)), step

    def step(self, x, y):
        self.state, value = self.compiled(self.state, x, y)
        return value
