"""Layers that are made of several ops, beside the usual way to write each in PyTorch."""

import torch
from torch.nn import functional

from benchmarks.sweep.case import Case, batch_for, choose, normal
from lampjax import nn


class Composite(torch.nn.Module):
    """`function(self, *inputs)`, where `self` has the parts by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _tokens(rng, width, weights):
    length = choose(rng, 32, 128, 256)
    return normal(rng, batch_for(rng, length * weights, 5e7, 5e8), length, width)


def gated_mlp(rng):
    width, hidden = choose(rng, (128, 352), (288, 768), (576, 1536))
    x, sizes = _tokens(rng, width, 3 * width * hidden), {"gate": (width, hidden)}
    sizes |= {"up": (width, hidden), "down": (hidden, width)}
    theirs = Composite(
        lambda m, x: m.down(functional.silu(m.gate(x)) * m.up(x)),
        **{name: torch.nn.Linear(*size, bias=False) for name, size in sizes.items()},
    )
    return Case(
        f"GatedMLP({width}, {hidden}) on {x.shape}", nn.GatedMLP(width, hidden), theirs, (x,)
    )


def _turned(x):
    """Rotary positions for x (batch, time, heads, width)."""
    half = x.shape[3] // 2
    angles = torch.arange(x.shape[1])[:, None, None] * 10_000 ** (-torch.arange(half) / half)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotary(rng):
    length, heads, width = choose(rng, 128, 512), choose(rng, 3, 9, 32), choose(rng, 64, 128)
    x = normal(rng, batch_for(rng, length * heads * width, 2e5, 4e6), length, heads, width)
    return Case(f"Rotary on {x.shape}", nn.Rotary(), _turned, (x,))


def self_attention(rng):
    width, heads = choose(rng, (128, 4), (192, 3), (384, 12), (512, 8))
    x, names = _tokens(rng, width, 4 * width**2), ("query", "key", "value", "out")

    def attend(m, x):
        parts = (f(x).unflatten(-1, (heads, -1)).transpose(1, 2) for f in (m.query, m.key, m.value))
        return m.out(functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))

    theirs = Composite(attend, **{name: torch.nn.Linear(width, width) for name in names})
    ours = nn.MultiHeadAttention(width, heads)
    return Case(f"MultiHeadAttention({width}, {heads}) on {x.shape}", ours, theirs, (x,))


def low_rank(rng):
    width, rank = choose(rng, 256, 576, 768), choose(rng, 4, 8, 16, 64)
    x, base = _tokens(rng, width, width**2), torch.nn.Linear(width, width)
    theirs = Composite(
        lambda m, x: (
            functional.linear(x, m.weight, m.bias)
            + functional.linear(functional.linear(x, m.lora_a), m.lora_b)
        ),
        weight=base.weight,
        bias=base.bias,
        lora_a=torch.nn.Parameter(torch.empty(rank, width)),
        lora_b=torch.nn.Parameter(torch.empty(width, rank)),
    )
    ours = nn.LoRA(nn.Linear(width, width), rank)
    return Case(f"LoRA({width}, {width}) of rank {rank} on {x.shape}", ours, theirs, (x,))


CASES = [gated_mlp, rotary, self_attention, low_rank]
