"""Attention without a cache."""

from functools import partial

import numpy as np
from torch.nn import functional

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, choose, normal


def _torch_attention(q, k, v, mask=None, causal=False):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    options = {"is_causal": causal, "enable_gqa": q.shape[2] != k.shape[2]}
    return functional.scaled_dot_product_attention(*heads_first, mask, **options).transpose(1, 2)


def _operands(rng, queries, keys, heads, key_heads, width):
    batch = batch_for(rng, max(queries, 32) * keys * heads * width, 1e7, 1e8)
    q, k, v = (normal(rng, batch, *x, width) for x in [(queries, heads), *[(keys, key_heads)] * 2])
    return f"on q {q.shape} and k {k.shape}", (q, k, v)


def causal(rng):
    """As in a language model."""
    heads = choose(rng, (4, 4, 32), (6, 6, 64), (9, 3, 64), (4, 1, 128), (2, 1, 256))
    shapes, inputs = _operands(rng, *[choose(rng, 32, 128, 256, 512, 1024)] * 2, *heads)
    sides = (partial(f, causal=True) for f in (lj.attention, _torch_attention))
    return Case(f"causal attention {shapes}", *sides, inputs)


def padded(rng):
    """As in BERT."""
    length = choose(rng, 16, 48, 128, 384)
    shapes, inputs = _operands(rng, length, length, 12, 12, choose(rng, 32, 64))
    mask = np.arange(length) < rng.integers(length // 2, length + 1, (len(inputs[0]), 1, 1, 1))

    def ours(q, k, v, mask):
        return lj.attention(q, k, v, mask=mask)

    return Case(f"attention with padding {shapes}", ours, _torch_attention, (*inputs, mask))


def unmasked(rng):
    """As in a vision transformer, a diffusion model and attention pooling."""
    lengths = choose(rng, (197, 197), (257, 257), (1024, 77), (256, 256), (64, 64), (1, 256))
    heads, width = choose(rng, (3, 64), (8, 40), (8, 80), (4, 160), (1, 512))
    shapes, inputs = _operands(rng, *lengths, heads, heads, width)
    return Case(f"attention {shapes}", lj.attention, _torch_attention, inputs)


def biased(rng):
    """As in Swin and T5, whose relative positions are learnt."""
    length, heads, width = choose(rng, (49, 3, 32), (49, 12, 32), (144, 4, 32), (256, 8, 64))
    shapes, inputs = _operands(rng, length, length, heads, heads, width)

    def ours(q, k, v, bias):
        return lj.attention(q, k, v, bias=bias)

    inputs = *inputs, normal(rng, 1, heads, length, length)
    return Case(f"attention with a bias {shapes}", ours, _torch_attention, inputs)


CASES = [causal, padded, unmasked, biased]
