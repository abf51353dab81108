"""Choosing a few padded shapes for many batches, since each shape is one compilation.

What a batch needs is a vector of sizes, and a shape fits it if no size is smaller.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Sizes: TypeAlias = npt.NDArray[np.intp]
#: From shapes (n, sizes) to the cost of one batch in each (n,).
Work: TypeAlias = Callable[[Sizes], npt.NDArray[Any]]

#: Shapes are added only while the padding is above this share of the work.
LITTLE_PADDING = 0.15


def few_shapes(needs: Sizes, ranks: npt.NDArray[Any], work: Work, real: float, most: int) -> Sizes:
    """Up to `most` shapes, among which all of `needs` fit with the least work.

    Each shape serves the batches of some neighbouring `ranks`. `real` is the work without padding.
    """
    order = np.argsort(ranks, kind="stable")
    _, starts = np.unique(ranks[order], return_index=True)
    options, before = np.maximum.reduceat(needs[order], starts), np.append(starts, len(needs))

    def together(j: int) -> npt.NDArray[Any]:
        """For each i, the work of options i to j - 1 in one shape."""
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
    """The cheapest of `shapes` that fits, with no size above its limit.

    If none fits, or only a far larger one, one of them is doubled until it does.
    """
    doublings = np.ceil(np.log2(np.maximum(need / np.maximum(shapes, 1), 1))).max(1).astype(int)
    grown = np.maximum(np.minimum(shapes << doublings[:, None], limits), need)
    return grown[np.argmin(work(grown) * np.where(doublings, 4, 1))]


def rounded_up(sizes: Sizes) -> Sizes:
    """To four significant bits, so that similar data sets share their compiled code."""
    step = 1 << np.maximum(np.frexp(sizes)[1] - 4, 0)
    return -(-sizes // step) * step
