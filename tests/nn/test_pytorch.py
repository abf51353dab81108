"""With the same weights, each layer gives PyTorch's outputs, gradients and running statistics."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.make_references import FRAMES, IDS, LETTERS, REAL_KEYS, RESIZINGS, RESULTS, SPOKEN
from tests.nn.values import KEY, random_params

PADDING = REAL_KEYS[:, None, None, :]


def llama(bias=False, scaling=None, **options):
    rotary = nn.Rotary(base=100, scaling=scaling)
    attention = nn.MultiHeadAttention(
        8, 4, bias=bias, key_heads=2, head_dim=16, rotary=rotary, **options
    )
    return nn.TransformerBlock(
        8, norm=nn.RMSNorm, eps=1e-6, attention=attention, mlp=nn.GatedMLP(8, 12)
    )


LLAMAS = {
    "llama": llama(),
    "mistral": llama(window=3),
    "qwen2": llama(bias=["query", "key", "value"]),
    "qwen3": llama(qk_norm=nn.RMSNorm(16, 1e-6)),
    "linear_scaling": llama(scaling=nn.LinearScaling(4)),
    "dynamic_scaling": llama(scaling=nn.DynamicScaling(4, 8)),
    "llama3_scaling": llama(scaling=nn.Llama3Scaling(4, 64)),
    "yarn_scaling": llama(scaling=nn.YarnScaling(4, 64, fast=4)),
}
FUNCTIONS = {
    "silu": lj.silu,
    "l2_normalize": lj.l2_normalize,
    "cosine_similarity": lj.cosine_similarity,
    "kl_divergence": lambda x, y: lj.kl_divergence(lj.log_softmax(x), lj.softmax(y)),
    "ctc_loss": lambda x: lj.ctc_loss(x, FRAMES, SPOKEN, LETTERS, reduction="none"),
    **{
        f"resize_{i}": functools.partial(lj.resize, size=size, mode=mode, **options)
        for i, (mode, size, options) in enumerate(RESIZINGS)
    },
}
CASES = {
    "linear": nn.Linear(8, 3),
    "sequential": nn.Sequential(nn.Linear(8, 4), lj.tanh, nn.Linear(4, 3, bias=False)),
    "weight_norm": nn.WeightNormLinear(8, 3),
    "embedding": nn.Embedding(7, 3),
    "conv1d": nn.Conv1d(8, 4, 2, 1, 1, 2, 2),
    "conv2d": nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2),
    "conv2d_same": nn.Conv2d(4, 3, (2, 3), padding="same"),
    "conv_transpose2d": nn.ConvTranspose2d(4, 3, (3, 2), 2, (1, 0), (1, 0)),
    "batch_norm": nn.BatchNorm(4),
    "batch_norm_inference": nn.BatchNorm(4),
    "layer_norm": nn.LayerNorm(8),
    "rms_norm": nn.RMSNorm(8),
    "group_norm": nn.GroupNorm(2, 4),
    "causal_attention": nn.MultiHeadAttention(8, 2),
    "cross_attention": nn.MultiHeadAttention(8, 2, context_dim=6),
    "block": nn.TransformerBlock(8, 2, 12),
    "post_norm_block": nn.TransformerBlock(8, 2, 12, norm_first=False),
    "decoder_block": nn.DecoderBlock(8, 2, 12),
    "post_norm_decoder_block": nn.DecoderBlock(8, 2, 12, norm_first=False),
    **LLAMAS,
    "conv3d": nn.Conv3d(4, 2, (2, 3, 1), (1, 2, 1), (1, 1, 0), groups=2),
    "conv2d_reflect": nn.Conv2d(4, 2, (3, 2), padding=(2, 1), padding_mode="reflect"),
    "conv2d_replicate": nn.Conv2d(4, 2, (3, 2), padding=2, padding_mode="replicate"),
    "conv2d_circular": nn.Conv2d(4, 2, (3, 2), padding="same", padding_mode="circular"),
    "upsample": nn.Upsample(2),
    "upsample_linear": nn.Upsample(3, "linear"),
    "masked_batch_norm": nn.BatchNorm(8),
    "gru_cell": nn.GRUCell(8, 3),
    "lstm_cell": nn.LSTMCell(8, 3),
    **{name: nn.Sequential(f) for name, f in FUNCTIONS.items()},
}
CALLS = {
    **dict.fromkeys(FUNCTIONS, lambda layer, p, *inputs: layer[0](*inputs)),
    "masked_batch_norm": lambda layer, p, x: layer(
        p, lj.where(REAL_KEYS[..., None], x, np.nan), REAL_KEYS
    ),
    "gru_cell": lambda layer, p, x, h: layer(p, x, h),
    "lstm_cell": lambda layer, p, x, h, c: lj.stack(layer(p, x, (h, c))),
    "embedding": lambda layer, p: layer(p, IDS),
    "rms_norm": lambda layer, p, x: layer(p, x / 1000),  # Small enough for eps to matter.
    "causal_attention": lambda layer, p, x: layer(p, x, causal=True),
    "cross_attention": lambda layer, p, x, context: layer(p, x, context, mask=PADDING),
    **dict.fromkeys(["block", *LLAMAS], lambda layer, p, x: layer(p, x, causal=True)),
    **dict.fromkeys(
        ["decoder_block", "post_norm_decoder_block"],
        lambda layer, p, x, memory: layer(p, x, memory, context_mask=PADDING),
    ),
    "post_norm_block": lambda layer, p, x: layer(p, x, mask=PADDING),
}


def stored(case, group):
    start = f"{case}/{group}/"
    with np.load(RESULTS) as results:
        return {n.removeprefix(start): results[n] for n in results if n.startswith(start)}


@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(case):
    layer, output = CASES[case], stored(case, "output")
    call = CALLS.get(case, lambda layer, p, x: layer(p, x))
    params = random_params(layer).set(stored(case, "params"))

    def loss(params, inputs):
        training = case != "batch_norm_inference"
        y, after = lj.apply(
            lambda p: call(layer, p, *inputs.values()), params, key=KEY, training=training
        )
        return (y * output["cotangent"]).sum(), (y, after)

    differentiate = jax.jit(lj.grad(loss, (0, 1), has_aux=True))
    (grads, input_grads), (y, after) = differentiate(params, stored(case, "inputs"))
    assert_allclose(y, output["value"], rtol=1e-4, atol=1e-5)
    assert set(grads) == set(stored(case, "grads"))
    for group, found in {"grads": grads, "input_grads": input_grads, "buffers": after}.items():
        for name, expected in stored(case, group).items():
            assert_allclose(found[name], expected, rtol=1e-4, atol=2e-5, err_msg=f"{group} {name}")
