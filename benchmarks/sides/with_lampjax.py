"""lampjax as a user meets it: a whole `trainer.fit` call over NumPy arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import lampjax as lj
from benchmarks import layers, llama, published
from benchmarks.sides.jax_common import ADAM, ADAMW
from benchmarks.sides.jax_common import device as device
from benchmarks.sides.jax_common import device_peak_bytes as device_peak_bytes
from lampjax import nn

VERSION = f"jax {jax.__version__}"


class Transformer(lj.Module):
    def __init__(self, layer):
        self.tokens = nn.Embedding(*layer.tokens.shape)
        self.positions = lj.Parameter(layer.positions.shape)
        width = layer.tokens.shape[1]
        gelu = functools.partial(lj.gelu, approximate=layer.tanh_gelu)
        self.blocks = [nn.TransformerBlock(width, b.heads, activation=gelu) for b in layer.blocks]
        self.norm = nn.LayerNorm(width)

    def __call__(self, params, ids):
        x = self.tokens(params, ids) + params[self.positions]
        for block in self.blocks:
            x = block(params, x, causal=True)
        return self.tokens.attend(params, self.norm(params, x))


class Encoder(lj.Module):
    def __init__(self, layer):
        (words, width), blocks = layer.tokens.shape, layer.blocks
        sizes = words, len(layer.positions), width, len(blocks), blocks[0].heads
        self.bert = lj.models.BERT(*sizes, dropout=layer.dropout, token_types=1)
        self.dropout, self.head = nn.Dropout(layer.dropout), build(layer.head)

    def __call__(self, params, ids):
        pooled = self.bert.pool(params, self.bert(params, ids, ids != 0))
        return self.head(params, self.dropout(params, pooled))


class Skip(lj.Module):
    def __init__(self, body):
        self.body = body

    def __call__(self, params, x):
        return lj.concatenate([x, self.body(params, x)], -1)


def build(layer):
    match layer:
        case list():
            return nn.Sequential(*map(build, layer))
        case layers.Linear(weight):
            return nn.Linear(*weight.shape)
        case layers.Conv(_, bias, stride, groups):
            return nn.Conv2d(*layer.sizes, stride, layer.padding, 1, groups, bias is not None)
        case layers.Relu():
            return lj.relu
        case layers.Gelu():
            return lj.gelu
        case layers.Upsample():
            return nn.Upsample(2, "bilinear")
        case layers.MoveChannels():
            return lambda x: x
        case layers.GroupNorm(groups, features):
            return nn.GroupNorm(groups, features)
        case layers.LayerNorm(features):
            return nn.LayerNorm(features)
        case layers.Skip(body):
            return Skip(build(body))
        case layers.MaxPool(window, stride, padding):
            return lambda x: lj.max_pool2d(x, window, stride=stride, padding=padding)
        case layers.Pixels():
            return lambda x: x / 127.5 - 1
        case layers.Flatten():
            return lambda x: x.flatten(1)
        case layers.GlobalMean():
            return lambda x: x.mean((1, 2))
        case layers.BatchNorm(features):
            return nn.BatchNorm(features)
        case layers.Residual(body, shortcut):
            return nn.Residual(build(body), shortcut=build(shortcut) if shortcut else None)
        case layers.Recurrent(cell):
            rnn = (nn.LSTM if cell == "lstm" else nn.GRU)(*layer.sizes)
            return nn.Sequential(rnn, lambda outputs_and_state: outputs_and_state[0])
        case layers.Table(weight):
            return nn.Embedding(*weight.shape, sparse=True)
        case layers.Transformer():
            return Transformer(layer)
        case layers.Encoder():
            return Encoder(layer)


def values(layer):
    """The starting weights by name. Norms start as they do everywhere, and are left out."""
    match layer:
        case list():
            parts = dict(enumerate(layer))
        case layers.Linear() | layers.Conv() | layers.Table():
            return {k: v for k in ("weight", "bias") if (v := getattr(layer, k, None)) is not None}
        case layers.Residual(body, shortcut):
            parts = {"layer": body, "shortcut": shortcut}
        case layers.Skip(body):
            parts = {"body": body}
        case layers.Recurrent(_, weight_ih, weight_hh, bias):
            names = "0.weight_ih_l0", "0.weight_hh_l0", "0.bias_ih_l0", "0.bias_hh_l0"
            return dict(zip(names, (weight_ih, weight_hh, bias, 0 * bias), strict=True))
        case layers.Block():
            parts = {f"attn.{k}": getattr(layer, k) for k in ("query", "key", "value", "out")}
            parts["mlp.layers"] = [layer.up, layer.down]
        case layers.Transformer(tokens, positions, blocks):
            inner = {f"blocks.{name}": value for name, value in values(blocks).items()}
            return {"tokens.weight": tokens, "positions": positions, **inner}
        case layers.Encoder():
            tables = ("tokens", "positions", "token_types")
            parts = {f"bert.{name}": layers.Table(getattr(layer, name)) for name in tables}
            parts |= {"bert.blocks": layer.blocks, "bert.pooler": layer.pooler, "head": layer.head}
        case _:
            parts = {}
    return {f"{at}.{k}": v for at, part in parts.items() for k, v in values(part).items()}


def trainer_for(model, mixed):
    return lj.Trainer(
        lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y),
        ADAMW if mixed else ADAM,
        precision="bfloat16" if mixed else None,
    )


class Training:
    data_bytes, donate = 0, False

    def __init__(self, workload):
        model = build(workload.layers)
        params = model.init(jax.random.key(0)).set(values(workload.layers))
        self.trainer, self.donate = trainer_for(model, workload.mixed), workload.mixed
        self.state = self.trainer.init(params, jax.random.key(1))
        arrays = tuple(a.reshape(-1, *a.shape[2:]) for a in (workload.x, workload.y))
        self.batches = lj.data.Batches(arrays, size=workload.x.shape[1])

    def loss_in_inference(self):
        return self.trainer.evaluate(self.state.params, [next(iter(self.batches))])["loss"]

    def run(self, steps):
        self.state, history = self.trainer.fit(
            self.state, self.batches, steps=steps, donate=self.donate
        )
        jax.block_until_ready(self.state)
        return float(history.steps["loss"][0])


class Inference:
    def __init__(self, task):
        if isinstance(task, published.Generation):
            model, params = lj.models.load(task.source, dtype=task.dtype)
            self.step = lambda: task.compared(
                model.generate(params, task.prompt, task.new_tokens, stop_id=[])
            )
        else:
            model, params = lj.models.load(task.source, task="features")

            @lj.jit
            def embed(params, ids, mask):
                states = model(params, ids, mask)[..., :8] * mask[..., None]
                return states.sum(1) / mask.sum(1, keepdims=True)

            self.step = lambda: embed(params, task.ids, task.mask)

    def run(self, steps):
        return [self.step().numpy() for _ in range(steps)][0].tolist()


class Tuning:
    donate = False

    def __init__(self, task):
        key, base = jax.random.key(0), lj.models.load(task.source, dtype=task.dtype)
        model, params = lj.models.add_adapter(*base, key=key, rank=task.rank)
        self.trainer = lj.Trainer(model.loss, ADAMW)
        self.state, self.batches = self.trainer.init(params, key), [(task.ids,)]

    run = Training.run


def build_llama(sizes):
    rotary = nn.Rotary(base=llama.ROTARY_BASE)
    return lj.models.Llama(
        **sizes._asdict(), max_length=llama.MAX_LENGTH, rotary=rotary, eps=llama.EPS
    )


def abstract_llama(sizes):
    """The model, and the shapes of its weights in bfloat16."""
    model = build_llama(sizes)
    return model, jax.eval_shape(lambda: model.init(jax.random.key(0), "bfloat16"))


def abstract_lora(task):
    """A Trainer for the adapted model, and the shapes of its weights."""
    base, shapes = abstract_llama(task.sizes)
    projections = [f"*.{name}" for name in ("query", "key", "value", "out", "gate", "up", "down")]
    model = base.replace(projections, lambda linear: nn.LoRA(linear, task.rank, task.alpha))

    def adapted(params):
        options = {"key": jax.random.key(0), "rank": task.rank, "alpha": task.alpha}
        return lj.models.add_adapter(base, params, *projections, **options)[1]

    return lj.Trainer(model.loss, ADAMW, precision="bfloat16"), jax.eval_shape(adapted, shapes)


def filled(shapes, sizes):
    """A Llama's params with values in place of their shapes."""
    weights = llama.Weights(sizes)

    def value(name, x):
        if x.ndim == 1:  # The gain of a norm.
            return np.ones(x.shape, x.dtype)
        if name.endswith("lora_b"):
            return np.zeros(x.shape, x.dtype)
        return weights.matrix(name, x.shape).view(jnp.bfloat16).astype(x.dtype, copy=False)

    arrays = {name: value(name, x) for name, x in shapes.arrays().items()}
    return jax.block_until_ready(shapes.with_arrays(jax.device_put(arrays)))


class Adapting:
    donate = True

    def __init__(self, task):
        self.trainer, shapes = abstract_lora(task)
        self.state = self.trainer.init(filled(shapes, task.sizes), jax.random.key(1))
        _, batch, tokens = task.ids.shape
        self.batches = lj.data.Batches((task.ids.reshape(-1, tokens),), size=batch)

    run = Training.run


class Decoding:
    def __init__(self, task):
        self.model, shapes = abstract_llama(task.sizes)
        self.task, self.params = task, filled(shapes, task.sizes)

    def run(self, steps):
        prompt, count = self.task.prompt, self.task.new_tokens
        for _ in range(steps):
            tokens = self.model.generate(self.params, prompt, count, stop_id=[]).numpy()
        return int(tokens[0, -count])
