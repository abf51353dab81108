"""Recurrent layers."""

import torch

from benchmarks.sweep.case import Case, batch_for, between, choose, normal
from lampjax import nn


def _layer(rng, name, batch, hidden):
    inputs, both_ways = choose(rng, 40, 128, hidden), choose(rng, False, False, True)
    work = batch * 4 * hidden * (inputs + hidden) * (1 + both_ways)
    x = normal(rng, batch, min(max(batch_for(rng, work, 3e7, 3e8), 8), 200), inputs)
    return Case(
        f"{'bidirectional ' * both_ways}{name}({inputs}, {hidden}) on {x.shape}",
        getattr(nn, name)(inputs, hidden, bidirectional=both_ways),
        getattr(torch.nn, name)(inputs, hidden, bidirectional=both_ways, batch_first=True),
        (x,),
    )


def small(rng):
    name = choose(rng, "LSTM", "LSTM", "GRU", "RNN")
    return _layer(rng, name, between(rng, 4, 64), choose(rng, 32, 64, 100, 128, 200, 256))


def large(rng):
    name = choose(rng, "LSTM", "GRU")
    return _layer(rng, name, between(rng, 4, 32), choose(rng, 300, 512, 650, 1024))


def one_sequence(rng):
    return _layer(rng, choose(rng, "LSTM", "GRU"), 1, choose(rng, 64, 128, 256, 512))


CASES = [small, large, one_sequence]
