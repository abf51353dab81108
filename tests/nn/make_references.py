"""Writes pytorch.npz: weights, inputs, outputs and gradients of PyTorch's layers, in our layouts.

It needs torch and transformers; the tests do not.
"""

import functools
from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_name("pytorch.npz")
IDS = np.array([[1, 4, 1], [0, 1, 6]])
#: Their last rows have a repeated label, and padding.
SPOKEN, FRAMES, LETTERS = np.array([[1, 3, 2], [2, 2, 0]]), np.array([5, 4]), np.array([3, 2])
RESIZINGS = [
    ("nearest", (4, 12), {}),
    ("bilinear", (9, 3), {}),
    ("bilinear", (4, 7), {"align_corners": True}),
    ("bilinear", (3, 2), {"antialias": True}),
    ("bicubic", (13, 4), {}),
    ("bicubic", (4, 9), {"align_corners": True}),
    ("bicubic", (4, 3), {"antialias": True}),
]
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
    ours = {}
    for theirs, prefix in (("self_attn.", "attn"), ("multihead_attn.", "cross_attn")):
        if inner := {n.removeprefix(theirs): x for n, x in tensors.items() if n.startswith(theirs)}:
            ours |= {f"{prefix}.{name}": x for name, x in attention(inner).items()}
    return ours | {
        name.replace("linear1", "mlp.layers.0").replace("linear2", "mlp.layers.1"): x
        for name, x in transposed(tensors).items()
        if "_attn." not in name
    }


def llama_block(tensors):
    names = {
        "layers.0.": "",
        "self_attn": "attn",
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        "o_proj": "out",
        "q_norm": "query_norm",
        "k_norm": "key_norm",
        "_proj": "",
        "input_layernorm": "norm1",
        "post_attention_layernorm": "norm2",
    }
    return {
        functools.reduce(lambda name, pair: name.replace(*pair), names.items(), name): x
        for name, x in transposed(tensors).items()
        if name.startswith("layers.")
    }


def llama_case(family="Llama", rope=(), **options):
    """One block of a decoder from transformers, on 12 positions."""
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        vocab_size=4,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, **dict(rope)},
        **options,
    )
    model = getattr(transformers, f"{family}Model")(config)
    model.norm = model.embed_tokens = torch.nn.Identity()
    return model, [(2, 12, 8)], lambda f, x: f(inputs_embeds=x).last_hidden_state, llama_block


def cases():
    """By name: the layer, its inputs' shapes, how it is called, and its tensors in our layout."""
    import torch
    from torch import nn

    stretched = {"factor": 4.0, "original_max_position_embeddings": 64}

    def decoder(norm_first):
        return nn.TransformerDecoderLayer(
            8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=norm_first
        )

    def decode(layer, x, memory):
        return layer(x, memory, future, memory_key_padding_mask=padding)

    def call(layer, x):
        return layer(x)

    def channels_first(layer, x):
        return layer(x.movedim(-1, 1)).movedim(1, -1)

    def encoder(norm_first):
        options = {"batch_first": True, "norm_first": norm_first}
        return nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", **options)

    def function(f, *shapes):
        return nn.Identity(), shapes, lambda _, *inputs: f(*inputs), plain

    def resizing(mode, size, options):
        resize = functools.partial(nn.functional.interpolate, size=size, mode=mode, **options)
        return function(lambda x: channels_first(resize, x), *image)

    def masked(layer, x):
        return torch.zeros_like(x).index_put((~padding,), layer(x[~padding]))

    def ctc(x):
        given = map(torch.tensor, (SPOKEN, FRAMES, LETTERS))
        return nn.functional.ctc_loss(x.log_softmax(-1).transpose(0, 1), *given, reduction="none")

    def kl(x, y):
        return nn.functional.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")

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
        "decoder_block": (decoder(True), [(2, 5, 8)] * 2, decode, block),
        "post_norm_decoder_block": (decoder(False), [(2, 5, 8)] * 2, decode, block),
        "llama": llama_case(),
        "mistral": llama_case("Mistral", sliding_window=3),
        "qwen2": llama_case("Qwen2"),
        "qwen3": llama_case("Qwen3"),
        "linear_scaling": llama_case(rope={"rope_type": "linear", "factor": 4.0}),
        "dynamic_scaling": llama_case(
            rope={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=8
        ),
        "llama3_scaling": llama_case(
            rope={
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **stretched,
            },
            max_position_embeddings=256,
        ),
        "yarn_scaling": llama_case(
            rope={"rope_type": "yarn", "beta_fast": 4.0, **stretched}, max_position_embeddings=256
        ),
        "conv3d": (
            nn.Conv3d(4, 2, (2, 3, 1), (1, 2, 1), (1, 1, 0), groups=2),
            [(2, 3, 5, 2, 4)],
            channels_first,
            kernel(2, 3, 4, 1, 0),
        ),
        **{
            f"conv2d_{mode}": (
                nn.Conv2d(4, 2, (3, 2), padding=border, padding_mode=mode),
                image,
                channels_first,
                kernel(2, 3, 1, 0),
            )
            for mode, border in (("reflect", (2, 1)), ("replicate", 2), ("circular", "same"))
        },
        "upsample": (nn.Upsample(scale_factor=2), image, channels_first, plain),
        "upsample_linear": (nn.Upsample(None, 3, "linear"), sequence, channels_first, plain),
        **{f"resize_{i}": resizing(*options) for i, options in enumerate(RESIZINGS)},
        "masked_batch_norm": (nn.BatchNorm1d(8), sequence, masked, plain),
        "gru_cell": (nn.GRUCell(8, 3), [(2, 8), (2, 3)], lambda f, x, h: f(x, h), transposed),
        "lstm_cell": (
            nn.LSTMCell(8, 3),
            [(2, 8), (2, 3), (2, 3)],
            lambda layer, x, h, c: torch.stack(layer(x, (h, c))),
            transposed,
        ),
        "silu": function(nn.functional.silu, (2, 5)),
        "l2_normalize": function(nn.functional.normalize, (2, 5)),
        "cosine_similarity": function(nn.functional.cosine_similarity, (2, 5), (1, 5)),
        "kl_divergence": function(kl, (3, 5), (3, 5)),
        "ctc_loss": function(ctc, (2, 5, 4)),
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
            "buffers": arrays((n, x) for n, x in layer.named_buffers() if "running" in n),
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
