"""Hand-written JAX in bfloat16, with cuDNN's attention on a GPU: one jitted step, state donated.

JAX's call to cuDNN has no dropout, so this side leaves out that of the attention weights.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks import layers
from benchmarks.sides.jax_common import ADAMW, StepByStep, cross_entropy
from benchmarks.sides.jax_common import device as device
from benchmarks.sides.jax_common import device_peak_bytes as device_peak_bytes

VERSION = f"jax {jax.__version__}"
HALF = jnp.bfloat16


def new_norm(width):
    return np.ones(width, np.float32), np.zeros(width, np.float32)


def weights_of(layer):
    """A record's arrays as nested dicts and lists, with those of its norms."""
    match layer:
        case np.ndarray():
            return layer
        case list():
            return [weights_of(each) for each in layer]
        case layers.BatchNorm(features):
            return new_norm(features)
        case _ if not dataclasses.is_dataclass(layer):
            return None
    weights = {name: weights_of(value) for name, value in vars(layer).items()}
    if isinstance(layer, layers.Block):
        weights["norms"] = [new_norm(len(layer.out.bias)) for _ in range(2)]
    if isinstance(layer, layers.Transformer | layers.Encoder):
        weights["norm"] = new_norm(layer.tokens.shape[1])
    return weights


def linear(w, x):
    return x @ w["weight"].astype(HALF) + w["bias"].astype(HALF)


def normed(w, x, axes=-1, eps=1e-5, statistics=None):
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    variance = jnp.square(x).mean(axes, keepdims=True) - jnp.square(mean)
    if statistics is not None:
        statistics.append((mean, variance))
    return ((x - mean) * (lax.rsqrt(variance + eps) * w[0]) + w[1]).astype(HALF)


def attend(w, x, heads, **options):
    q, k, v = (linear(w[n], x).reshape(*x.shape[:2], heads, -1) for n in ("query", "key", "value"))
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    y = jax.nn.dot_product_attention(q, k, v, implementation=implementation, **options)
    return linear(w["out"], y.reshape(x.shape))


def mlp(w, x, tanh_gelu=False):
    return linear(w["down"], jax.nn.gelu(linear(w["up"], x), tanh_gelu))


def transformer(layer, w, ids):
    x = (w["tokens"][ids] + w["positions"]).astype(HALF)
    for block, own in zip(layer.blocks, w["blocks"], strict=True):
        x += attend(own, normed(own["norms"][0], x), block.heads, is_causal=True)
        x += mlp(own, normed(own["norms"][1], x), layer.tanh_gelu)
    return normed(w["norm"], x) @ w["tokens"].astype(HALF).T


def encoder(layer, w, ids, key):
    keys = None if key is None else iter(jax.random.split(key, 2 * len(layer.blocks) + 2))
    norm, kept = functools.partial(normed, eps=1e-12), 1 - layer.dropout

    def dropped(x):
        if keys is None:
            return x
        return jnp.where(jax.random.bernoulli(next(keys), kept, x.shape), x / kept, 0)

    lengths = (ids != 0).sum(1, dtype=jnp.int32)
    x = dropped(
        norm(w["norm"], w["tokens"][ids] + w["token_types"] + w["positions"][: ids.shape[1]])
    )
    for block, own in zip(layer.blocks, w["blocks"], strict=True):
        attended = attend(own, x, block.heads, key_value_seq_lengths=lengths)
        x = norm(own["norms"][0], x + dropped(attended))
        x = norm(own["norms"][1], x + dropped(mlp(own, x)))
    return linear(w["head"], dropped(jnp.tanh(linear(w["pooler"], x[:, 0]))))


def apply(layer, w, x, key, statistics):
    """The layer's output. Each BatchNorm adds its batch's moments to the list `statistics`."""
    match layer:
        case list():
            for each, own in zip(layer, w, strict=True):
                x = apply(each, own, x, key, statistics)
            return x
        case layers.Residual(body, shortcut):
            y = apply(body, w["body"], x, key, statistics)
            return y + apply(shortcut, w["shortcut"], x, key, statistics)
        case layers.Pixels():
            return (x / 127.5 - 1).astype(HALF)
        case layers.Conv(_, None, stride, 1):
            pads, kernel = [(layer.padding,) * 2] * 2, w["weight"].astype(HALF)
            layout = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(x, kernel, (stride,) * 2, pads, None, None, layout)
        case layers.BatchNorm():
            return normed(w, x, (0, 1, 2), statistics=statistics)
        case layers.Relu():
            return jax.nn.relu(x)
        case layers.MaxPool(window, stride, padding):
            shape, strides = (1, window, window, 1), (1, stride, stride, 1)
            pads = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
            return lax.reduce_window(x, -np.inf, lax.max, shape, strides, pads)
        case layers.GlobalMean():
            return x.mean((1, 2))
        case layers.Linear():
            return linear(w, x)
        case layers.Transformer():
            return transformer(layer, w, x)
        case layers.Encoder():
            return encoder(layer, w, x, key)


class Training(StepByStep):
    def __init__(self, workload):
        super().__init__(workload.x, workload.y)

        def loss(weights, x, y, key=None):
            statistics = []
            logits = apply(workload.layers, weights, x, key, statistics)
            return cross_entropy(logits.astype(jnp.float32), y), statistics

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, x, y):
            weights, running, opt_state, key = state
            key, now = jax.random.split(key)
            (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(weights, x, y, now)
            updates, opt_state = ADAMW.update(grads, opt_state, weights)
            running = optax.incremental_update(statistics, running, 0.1)
            return (optax.apply_updates(weights, updates), running, opt_state, key), value

        weights, first = jax.device_put(weights_of(workload.layers)), (workload.x[0], workload.y[0])
        running = jax.tree.map(jnp.zeros_like, jax.eval_shape(loss, weights, *first)[1])
        self.state, self.compiled = (weights, running, ADAMW.init(weights), jax.random.key(0)), step
        self.loss_in_inference = lambda: float(jax.jit(loss)(self.state[0], *first)[0])

    def step(self, x, y):
        self.state, value = self.compiled(self.state, x, y)
        return value
