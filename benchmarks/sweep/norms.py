"""Layer, RMS, group and batch norms."""

import math

import torch

from benchmarks.sweep.case import Case, batch_for, choose, normal
from lampjax import nn

#: The values in a batch.
SIZES = 100_000, 4_000_000


def _tokens(rng):
    width = choose(rng, 64, 96, 128, 192, 256, 384, 512, 576, 768, 1024, 2048, 4096)
    return normal(rng, batch_for(rng, width, *SIZES), width)


def _feature_maps(rng, *channels):
    """Of audio, images or video."""
    side, channels = choose(rng, 7, 8, 14, 16, 28, 32, 56, 64), choose(rng, *channels)
    cells = choose(rng, (side, side), (side, side), (side * side,), (4, side // 2, side // 2))
    return normal(rng, batch_for(rng, math.prod(cells) * channels, *SIZES), *cells, channels)


def layer_norm(rng):
    x = _tokens(rng)
    width = x.shape[-1]
    return Case(f"LayerNorm on {x.shape}", nn.LayerNorm(width), torch.nn.LayerNorm(width), (x,))


def rms_norm(rng):
    x = _tokens(rng)
    layers = nn.RMSNorm(x.shape[-1], 1e-6), torch.nn.RMSNorm(x.shape[-1], 1e-6)
    return Case(f"RMSNorm on {x.shape}", *layers, (x,))


def group_norm(rng):
    x = _feature_maps(rng, 32, 64, 96, 128, 256, 320, 512, 640)
    channels = x.shape[-1]
    groups = choose(rng, 1, 8, 32, 32, channels)  # The last is instance norm.
    layers = nn.GroupNorm(groups, channels), torch.nn.GroupNorm(groups, channels)
    return Case(f"GroupNorm({groups}) on {x.shape}", *layers, (x,), channels_second=True)


def batch_norm(rng):
    x = _feature_maps(rng, 16, 24, 32, 64, 96, 144, 256, 512, 960)
    peer = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)[x.ndim - 3]
    layers = nn.BatchNorm(x.shape[-1]), peer(x.shape[-1])
    return Case(f"BatchNorm on {x.shape}", *layers, (x,), channels_second=True)


CASES = [layer_norm, rms_norm, group_norm, batch_norm]
