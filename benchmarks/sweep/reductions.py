"""Sums, spreads and choices along an axis, and sums by index."""

import math
from functools import partial

import torch
from torch.nn import functional

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, choose, normal


def _rows(rng, *widths):
    width = choose(rng, *widths)
    return normal(rng, batch_for(rng, width, 2e5, 4e6), width)


def along_rows(rng):
    name, x = choose(rng, "sum", "logsumexp", "cumsum", "std"), _rows(rng, 64, 197, 768, 4096)
    ours = partial(lj.std, ddof=1) if name == "std" else getattr(lj, name)
    sides = partial(ours, axis=-1), partial(getattr(torch, name), dim=-1)
    return Case(f"{name} along the rows of {x.shape}", *sides, (x,))


def over_examples(rng):
    """As in adding a table of positions, whose gradient is a sum over the examples."""
    shape = choose(rng, (128, 256), (197, 384), (512, 768), (64, 128))
    x = normal(rng, batch_for(rng, math.prod(shape), 8e5, 4e6), *shape)
    return Case(f"adding {shape} to {x.shape}", lj.add, torch.add, (x, normal(rng, *shape)))


def extreme(rng):
    """As in pooling the points of a cloud, or the words of a text."""
    shape, axis = choose(rng, (1024, 64), (128, 300), (49, 512)), choose(rng, 1, 2)
    x = normal(rng, batch_for(rng, math.prod(shape), 2e5, 4e6), *shape)
    sides = partial(lj.max, axis=axis), partial(torch.amax, dim=axis)
    return Case(f"max along axis {axis} of {x.shape}", *sides, (x,))


def similarity(rng):
    x = _rows(rng, 128, 384, 768)
    sides = lj.cosine_similarity, functional.cosine_similarity
    return Case(f"cosine_similarity on {x.shape}", *sides, (x, normal(rng, *x.shape)))


def by_index(rng):
    """As in a graph, whose edges are added up at their nodes."""
    x = _rows(rng, 32, 64, 128, 256)
    nodes = len(x) // choose(rng, 2, 8, 32)
    return Case(
        f"index_add of {x.shape} into {nodes} rows",
        partial(lj.index_add, axis=0, size=nodes),
        lambda x, index: x.new_zeros(nodes, x.shape[1]).index_add(0, index, x),
        (x, rng.integers(nodes, size=len(x), dtype="int32")),
    )


CASES = [along_rows, over_examples, extreme, similarity, by_index]
