"""Activations, dropout and softmax."""

from functools import partial

import torch
from torch.nn import functional

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, choose, normal
from lampjax import nn


def _rows(rng, *widths):
    width = choose(rng, *(widths or (96, 256, 512, 1536, 3072)))
    return normal(rng, batch_for(rng, width, 2e5, 4e6), width)


def _one_of(rng, x, pairs):
    name = choose(rng, *pairs)
    return Case(f"{name} on {x.shape}", *pairs[name], (x,))


def piecewise(rng):
    pairs = {
        "relu": (lj.relu, functional.relu),
        "leaky_relu": (lj.leaky_relu, functional.leaky_relu),
        "hard_swish": (lj.hard_swish, functional.hardswish),
    }
    return _one_of(rng, _rows(rng), pairs)


def smooth(rng):
    names = "silu", "sigmoid", "tanh", "elu", "softplus"
    return _one_of(rng, _rows(rng), {x: (getattr(lj, x), getattr(functional, x)) for x in names})


def gelu(rng):
    tanh = partial(lj.gelu, approximate=True), partial(functional.gelu, approximate="tanh")
    return _one_of(rng, _rows(rng), {"gelu": (lj.gelu, functional.gelu), "gelu by tanh": tanh})


def dropout(rng):
    x, rate = _rows(rng), choose(rng, 0.1, 0.5)
    # In inference it does nothing, so it follows a ReLU, as it does in a network.
    ours = nn.Sequential(lj.relu, nn.Dropout(rate))
    theirs = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(rate))
    return Case(f"relu and Dropout({rate}) on {x.shape}", ours, theirs, (x,), is_random=True)


def softmax(rng):
    names, x = ("softmax", "log_softmax"), _rows(rng, 10, 49, 128, 197, 1000, 1024, 32000)
    return _one_of(rng, x, {x: (getattr(lj, x), partial(getattr(torch, x), dim=-1)) for x in names})


def unit_vectors(rng):
    pairs = {"l2_normalize": (lj.l2_normalize, partial(functional.normalize, dim=-1))}
    return _one_of(rng, _rows(rng, 128, 384, 768), pairs)


CASES = [piecewise, smooth, gelu, dropout, softmax, unit_vectors]
