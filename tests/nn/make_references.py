"""Writes pytorch.npz: weights, inputs, outputs and gradients of PyTorch's layers, in our layouts.

It needs torch; the tests do not.
"""

from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_name("pytorch.npz")
IDS = np.array([[1, 4, 1], [0, 1, 6]])
REAL_KEYS = np.array([[True] * 5, [True] * 3 + [False] * 2])


def plain(tensors):
    return tensors


def transposed(tensors):
    return {name: x.T if x.ndim == 2 else x for name, x in tensors.items()}


def kernel(*axes):
    return lambda tensors: tensors | {"weight": tensors["weight"].transpose(axes)}


def weight_norm(tensors):
    gain, weight = (tensors[f"parametrizations.weight.original{i}"] for i in (0, 1))
    return {"weight": weight.T, "gain": gain[:, 0], "bias": tensors["bias"]}


def attention(tensors):
    if "in_proj_weight" in tensors:
        weights = np.split(tensors["in_proj_weight"], 3)
    else:
        weights = [tensors[f"{name}_proj_weight"] for name in "qkv"]
    weights = [*weights, tensors["out_proj.weight"]]
    biases = [*np.split(tensors["in_proj_bias"], 3), tensors["out_proj.bias"]]
    ours = {}
    for name, weight, bias in zip(["query", "key", "value", "out"], weights, biases, strict=True):
        ours |= {f"{name}.weight": weight.T, f"{name}.bias": bias}
    return ours


def block(tensors):
    inner = attention({name.removeprefix("self_attn."): x for name, x in tensors.items()})
    return {f"attn.{name}": x for name, x in inner.items()} | {
        name.replace("linear1", "mlp.layers.0").replace("linear2", "mlp.layers.1"): x
        for name, x in transposed(tensors).items()
        if not name.startswith("self_attn")
    }


def cases():
    """By name: the layer, its inputs' shapes, how it is called, and its tensors in our layout."""
    import torch
    from torch import nn

    def call(layer, x):
        return layer(x)

    def channels_first(layer, x):
        return layer(x.movedim(-1, 1)).movedim(1, -1)

    def encoder(norm_first):
        options = {"batch_first": True, "norm_first": norm_first}
        return nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", **options)

    future, padding = torch.ones(5, 5, dtype=bool).triu(1), torch.tensor(~REAL_KEYS)
    image, sequence = [(2, 6, 5, 4)], [(2, 5, 8)]
    return {
        "linear": (nn.Linear(8, 3), sequence, call, transposed),
        "sequential": (
            nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3, bias=False)),
            sequence,
            call,
            transposed,
        ),
        "weight_norm": (
            nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
            sequence,
            call,
            weight_norm,
        ),
        "embedding": (nn.Embedding(7, 3), [], lambda layer: layer(torch.tensor(IDS)), plain),
        "conv1d": (nn.Conv1d(8, 4, 2, 1, 1, 2, 2), sequence, channels_first, kernel(2, 1, 0)),
        "conv2d": (
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2),
            image,
            channels_first,
            kernel(2, 3, 1, 0),
        ),
        "conv2d_same": (
            nn.Conv2d(4, 3, (2, 3), padding="same"),
            image,
            channels_first,
            kernel(2, 3, 1, 0),
        ),
        "conv_transpose2d": (
            nn.ConvTranspose2d(4, 3, (3, 2), 2, (1, 0), (1, 0)),
            image,
            channels_first,
            kernel(2, 3, 0, 1),
        ),
        "batch_norm": (nn.BatchNorm2d(4), image, channels_first, plain),
        "batch_norm_inference": (nn.BatchNorm2d(4).eval(), image, channels_first, plain),
        "layer_norm": (nn.LayerNorm(8), sequence, call, plain),
        "rms_norm": (nn.RMSNorm(8), sequence, lambda layer, x: layer(x / 1000), plain),
        "group_norm": (nn.GroupNorm(2, 4), image, channels_first, plain),
        "causal_attention": (
            nn.MultiheadAttention(8, 2, batch_first=True),
            sequence,
            lambda layer, x: layer(x, x, x, attn_mask=future)[0],
            attention,
        ),
        "cross_attention": (
            nn.MultiheadAttention(8, 2, batch_first=True, kdim=6, vdim=6),
            [(2, 3, 8), (2, 5, 6)],
            lambda layer, x, c: layer(x, c, c, key_padding_mask=padding)[0],
            attention,
        ),
        "block": (encoder(True), sequence, lambda layer, x: layer(x, future), block),
        "post_norm_block": (encoder(False), sequence, lambda f, x: f(x, None, padding), block),
    }


def main():
    import torch

    def arrays(named):
        return {name: x.detach().numpy().copy() for name, x in named if x.is_floating_point()}

    torch.manual_seed(0)
    results = {}
    for case, (layer, shapes, call, convert) in cases().items():
        for name, x in layer.state_dict().items():
            if x.is_floating_point():
                x.uniform_(*(0.5, 2) if name == "running_var" else (-0.6, 0.6))
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        before = convert(arrays(layer.state_dict().items()))
        y = call(layer, *inputs)
        cotangent = torch.randn(y.shape)
        y.backward(cotangent)
        groups = {
            "params": before,
            "buffers": arrays(layer.named_buffers()),
            "grads": convert(arrays((name, x.grad) for name, x in layer.named_parameters())),
            "inputs": arrays(enumerate(inputs)),
            "input_grads": arrays(enumerate(x.grad for x in inputs)),
            "output": arrays([("value", y), ("cotangent", cotangent)]),
        }
        for group, members in groups.items():
            results |= {f"{case}/{group}/{name}": x for name, x in members.items()}
    np.savez_compressed(RESULTS, **results)


if __name__ == "__main__":
    main()
