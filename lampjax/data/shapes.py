"""Choosing a few padded shapes for many batches, since each shape costs one compilation.

A shape is a vector of sizes, and so is what a batch needs. A shape fits a batch if each of its
sizes is at least the size that the batch needs.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from lampjax.core.types import NumpyArray

Sizes: TypeAlias = npt.NDArray[np.intp]
#: Takes n batch shapes as the rows of an array, and returns the cost of one batch of each shape.
Work: TypeAlias = Callable[[Sizes], NumpyArray]

#: Further batch shapes are added only while padding is more than this fraction of the work.
LITTLE_PADDING = 0.15


def few_shapes(needs: Sizes, ranks: NumpyArray, work: Work, real: float, most: int) -> Sizes:
    """Chooses up to `most` shapes that fit all of `needs`, with the least total work.

    The batches are sorted by `ranks`, and dynamic programming cuts that order into runs that each
    share a shape. `real` is the total work without padding.
    """
    order = np.argsort(ranks, kind="stable")
    _, starts = np.unique(ranks[order], return_index=True)
    options, before = np.maximum.reduceat(needs[order], starts), np.append(starts, len(needs))

    def together(j: int) -> NumpyArray:
        """For each i, the work of the options from i to j - 1 if they all share one shape."""
        return (before[j] - before[:j]) * work(np.maximum.accumulate(options[:j][::-1])[::-1])

    # best[j] is the least work of the batches that need one of the first j options.
    best = np.append(0, before[1:] * work(np.maximum.accumulate(options)))
    choices = [np.zeros(len(best), np.intp)]
    while len(choices) < most and best[-1] * (1 - LITTLE_PADDING) > real:
        costs = [best[:j] + together(j) for j in range(1, len(best))]
        best = np.array([0, *map(np.min, costs)])
        choices.append(np.array([0, *map(np.argmin, costs)]))
    shapes, j = [], len(options)
    for choice in reversed(choices):
        if j:
            shapes.append(options[choice[j] : j].max(0))
            j = choice[j]
    return np.array(shapes[::-1])


def best_fit(shapes: Sizes, need: Sizes, work: Work, limits: Sizes) -> Sizes:
    """Picks the cheapest of `shapes` that fits `need`, with no size above its limit.

    If none fits, or only a far larger shape does, a smaller shape is doubled until it fits.
    """
    doublings = np.ceil(np.log2(np.maximum(need / np.maximum(shapes, 1), 1))).max(1).astype(int)
    grown = np.maximum(np.minimum(shapes << doublings[:, None], limits), need)
    return grown[np.argmin(work(grown) * np.where(doublings, 4, 1))]


def rounded_up(sizes: Sizes) -> Sizes:
    """Rounds sizes up to four significant bits, so that similar data sets share compiled code."""
    step = 1 << np.maximum(np.frexp(sizes)[1] - 4, 0)
    return -(-sizes // step) * step
