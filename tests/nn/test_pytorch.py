"""With the same weights, each layer gives PyTorch's outputs, gradients and running statistics."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.make_references import IDS, REAL_KEYS, RESULTS
from tests.nn.values import KEY, random_params

PADDING = REAL_KEYS[:, None, None, :]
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
}
CALLS = {
    "embedding": lambda layer, p: layer(p, IDS),
    "rms_norm": lambda layer, p, x: layer(p, x / 1000),  # Small enough for eps to matter.
    "causal_attention": lambda layer, p, x: layer(p, x, causal=True),
    "cross_attention": lambda layer, p, x, context: layer(p, x, context, mask=PADDING),
    "block": lambda layer, p, x: layer(p, x, causal=True),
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
