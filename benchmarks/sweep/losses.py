"""Losses over classes, pixels and alignments."""

from functools import partial

import numpy as np
from torch.nn import functional

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, between, choose, normal


def cross_entropy(rng):
    classes, smoothing = choose(rng, 10, 21, 256, 1000, 8192, 50257), choose(rng, 0.0, 0.0, 0.1)
    logits = normal(rng, batch_for(rng, classes, 2e5, 4e6), classes)
    return Case(
        f"softmax_cross_entropy on {logits.shape}, smoothing {smoothing}",
        partial(lj.softmax_cross_entropy, label_smoothing=smoothing),
        partial(functional.cross_entropy, label_smoothing=smoothing),
        (logits, rng.integers(classes, size=len(logits), dtype="int32")),
    )


def output_layer(rng):
    classes, width = choose(rng, 1000, 8192, 32000), choose(rng, 64, 128, 256)
    x = normal(rng, max(batch_for(rng, classes * width, 1e8, 4e8), 32), width)
    table = normal(rng, classes, width) / np.float32(width**0.5)
    return Case(
        f"linear_cross_entropy on {x.shape}, {classes} classes",
        partial(lj.linear_cross_entropy, transposed=True),
        lambda x, table, labels: functional.cross_entropy(functional.linear(x, table), labels),
        (x, table, rng.integers(classes, size=len(x), dtype="int32")),
    )


def elementwise(rng):
    pairs = {
        "mse_loss": functional.mse_loss,
        "l1_loss": functional.l1_loss,
        "smooth_l1_loss": functional.smooth_l1_loss,
        "binary_cross_entropy_with_logits_loss": functional.binary_cross_entropy_with_logits,
    }
    name, side = choose(rng, *pairs), choose(rng, 32, 64, 128, 256)
    x = normal(rng, batch_for(rng, 3 * side**2, 2e5, 4e6), side, side, 3)
    inputs = x, rng.random(x.shape, np.float32)
    return Case(f"{name} on {x.shape}", getattr(lj, name), pairs[name], inputs)


def distillation(rng):
    classes = choose(rng, 100, 1000, 32000)
    x = normal(rng, batch_for(rng, classes, 2e5, 4e6), classes)
    return Case(
        f"kl_divergence of two softmaxes on {x.shape}",
        lambda x, y: lj.kl_divergence(lj.log_softmax(x), lj.softmax(y)),
        lambda x, y: functional.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
        (x, normal(rng, *x.shape)),
    )


def alignments(rng):
    batch, time, classes = between(rng, 4, 32), between(rng, 50, 400), choose(rng, 29, 128, 1024)
    logits = normal(rng, batch, time, classes)
    labels = rng.integers(1, classes, (batch, time // 5), "int32")
    lengths, counts = (rng.integers(n // 2, n + 1, batch, "int32") for n in (time, time // 5))

    def theirs(logits, lengths, labels, counts):
        scores = logits.float().log_softmax(-1).transpose(0, 1)  # It takes no bfloat16.
        return functional.ctc_loss(scores, labels, lengths, counts, reduction="sum").to(logits)

    ours = partial(lj.ctc_loss, reduction="sum")
    return Case(f"ctc_loss on {logits.shape}", ours, theirs, (logits, lengths, labels, counts))


CASES = [cross_entropy, output_layer, elementwise, distillation, alignments]
