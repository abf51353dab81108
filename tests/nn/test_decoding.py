"""Caches: padded prompts, beams and contexts."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import normal, random_params

ROTARY = nn.MultiHeadAttention(8, 4, key_heads=2, head_dim=6, rotary=nn.Rotary(4), window=4)
BLOCK = nn.TransformerBlock(8, attention=ROTARY, norm=nn.RMSNorm, mlp=nn.GatedMLP(8, 8))
PARAMS = random_params(BLOCK)
X = normal(3, 8, 8)
#: Prompts of five slots: padded on the right, on the left, and in the middle.
REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 0, 1, 1]], bool)
decode = lj.jit(BLOCK.decode)
whole = jax.jit(lambda x: BLOCK(PARAMS, x, causal=True).value)


@pytest.mark.parametrize("over_cache", [False, True])
def test_padded_prompts_go_on_as_they_would_alone(over_cache):
    slots = np.pad(REAL, ((0, 0), (0, 3)), constant_values=True)
    x, later = np.where(slots[..., None], X, np.nan), slots[:, None, None] if over_cache else None
    mask = later if over_cache else REAL[:, None, None]
    y, cache = decode(PARAMS, x[:, :5], BLOCK.init_cache(3, 8), mask=mask)
    outputs = [y]
    for part in (x[:, 5:6], x[:, 6:]):
        y, cache = decode(PARAMS, part, cache, mask=later)
        outputs.append(y)
    assert cache.position.shape == () and cache.position == 8
    got = np.concatenate(outputs, 1)[slots].reshape(3, 6, 8)
    assert_allclose(got, whole(X[slots].reshape(3, 6, 8)), atol=1e-5)


def test_a_mask_over_the_cache_holds_for_one_call():
    layer = nn.MultiHeadAttention(8, 2)
    params, cache, step = random_params(layer), layer.init_cache(3, 4), lj.jit(layer.decode)
    earlier = np.tri(4, k=-1, dtype=bool)
    for t in range(4):
        y, cache = step(params, X[:, t : t + 1], cache, mask=earlier[t])
    assert_allclose(y[:, 0], layer(params, X[:, :4], mask=earlier)[:, -1], atol=1e-5)


def test_a_cache_is_reordered_with_its_padding():
    order = np.array([2, 2, 0])
    _, cache = decode(PARAMS, X[:, :5], BLOCK.init_cache(3, 8), mask=REAL[:, None, None])
    y, _ = decode(PARAMS, X[order, 5:6], lj.jit(nn.KeyValueCache.reorder)(cache, order))
    assert_allclose(y, decode(PARAMS, X[:, 5:6], cache)[0][order], atol=1e-5)
    assert cache.reorder([0, 0, 1, 1]).real.shape == (4, 8)
    for bad in (3, -1):
        with pytest.raises(IndexError, match=f"{bad} is out of range for size 3"):
            cache.reorder([bad])
    with pytest.raises(lj.ShapeError, match="first batch axis"):
        BLOCK.init_cache((), 8).reorder([0])


def test_a_cache_can_be_wound_back():
    _, cache = decode(PARAMS, X[:, :5], BLOCK.init_cache(3, 8))
    y, _ = decode(PARAMS, X[:, 3:4], dataclasses.replace(cache, position=cache.position - 2))
    assert_allclose(y[:, 0], whole(X[:, :6])[:, 3], atol=1e-5)


@pytest.mark.parametrize("batch", [(), (3,), (1, 3)])
def test_a_decoder_with_both_caches_and_a_bias_equals_its_one_pass(batch):
    block = nn.DecoderBlock(8, 2, context_dim=6)
    params, x, bias = random_params(block), normal(*batch, 4, 8), normal(2, 4, 4)
    real = np.broadcast_to(np.arange(5) < 3, (*batch, 5))
    context, mask = (
        np.where(real[..., None], normal(*batch, 5, 6), np.nan),
        real[..., None, None, :],
    )

    @lj.jit
    def both(params, x, context):
        memory, cache = block.context_cache(params, context, mask=mask), block.init_cache(batch, 4)
        first, cache = block.decode(params, x[..., :3, :], cache, memory, bias=bias[:, :3])
        last, _ = block.decode(params, x[..., 3:, :], cache, memory, bias=bias[:, 3:])
        return lj.concatenate([first, last], -2), block(params, x, context[..., :3, :], bias=bias)

    assert_allclose(*both(params, x, context), atol=1e-5)


def test_bad_uses_of_a_context_cache():
    layer = nn.MultiHeadAttention(8, 2)
    params = random_params(layer)
    memory = layer.context_cache(params, X)
    with pytest.raises(IndexError, match="overflows"):
        layer.decode(params, X[:, :1], memory)
    with pytest.raises(ValueError, match="no causal="):
        layer(params, X, memory, causal=True)
    with pytest.raises(lj.ShapeError, match=r"batch of shape \(2,\)"):
        layer(params, X[:2], memory)
    with pytest.raises(lj.ShapeError, match="only a mask of padding"):
        layer.context_cache(params, X, mask=np.tri(8, dtype=bool))
