"""Linear layers, batches of products, and embeddings."""

from functools import partial

import torch

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, between, choose, normal, unchanged
from lampjax import nn


def _linear(rng, rows, inputs, outputs):
    layers = nn.Linear(inputs, outputs), torch.nn.Linear(inputs, outputs)
    return Case(
        f"Linear({inputs}, {outputs}) on {rows} rows", *layers, (normal(rng, rows, inputs),)
    )


def _projection(rng, *widths):
    """The sizes of a layer in a transformer."""
    width = choose(rng, *widths)
    return choose(rng, (width, width), (width, 3 * width), (width, 4 * width), (4 * width, width))


def one_row(rng):
    return _linear(rng, 1, *_projection(rng, 512, 576, 768, 1024, 2048))


def few_rows(rng):
    return _linear(rng, between(rng, 2, 32), *_projection(rng, 384, 512, 576, 768, 1024))


def many_rows(rng):
    inputs, outputs = _projection(rng, 64, 96, 128, 256, 384, 512, 768)
    return _linear(rng, max(batch_for(rng, inputs * outputs, 2e7, 3e8), 48), inputs, outputs)


def classifier(rng):
    inputs, classes = choose(rng, 256, 512, 768, 2048), choose(rng, 1, 2, 10, 100, 1000)
    return _linear(rng, batch_for(rng, inputs * max(classes, 32), 4e6, 1e8), inputs, classes)


def batched_product(rng):
    length, width = choose(rng, 49, 64, 128, 197, 256), choose(rng, 32, 64, 128)
    batch = batch_for(rng, length**2 * width, 1e7, 1e8)
    inner, last = choose(rng, (width, length), (length, width))
    x, y = normal(rng, batch, length, inner), normal(rng, batch, inner, last)
    einsums = (partial(library.einsum, "bik,bkj->bij") for library in (lj, torch))
    name, *sides = choose(rng, ("matmul", lj.matmul, torch.matmul), ("einsum", *einsums))
    return Case(f"{name} of {x.shape} and {y.shape}", *sides, (x, y))


def embedding(rng):
    rows, width = choose(rng, 256, 1000, 8192, 30522), choose(rng, 64, 128, 256, 384)
    ids = rng.integers(rows, size=(batch_for(rng, 128 * width, 2e5, 4e6), 128), dtype="int32")
    layers = nn.Embedding(rows, width), torch.nn.Embedding(rows, width)
    return Case(f"Embedding({rows}, {width}) on {ids.shape}", *layers, (ids,), layout=unchanged)


CASES = [one_row, few_rows, many_rows, classifier, batched_product, embedding]
