"""One layer or op on one shape, as each library is asked for it, and helpers to draw shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def outputs_first(name, weight):
    """A weight (*kernel, in, out) as PyTorch has it, (out, in, *kernel)."""
    return np.moveaxis(weight, (-1, -2), (0, 1)) if weight.ndim > 1 else weight


def unchanged(name, weight):
    return weight


@dataclass(frozen=True)
class Case:
    #: The call and its shapes, for the report.
    label: str
    #: A Module, or a function of the inputs. Of a tuple of results, the first counts.
    ours: Callable
    #: The same in PyTorch. A Module has the same names for its weights, and gets our values.
    theirs: Callable
    #: NumPy arrays. Floats take the dtype under test and get a gradient.
    inputs: tuple
    #: Whether PyTorch wants the channels second, in the first input and in the result. It is then
    #: timed in both of its memory formats, and the faster one counts.
    channels_second: bool = False
    #: (name, one of our weights) -> that weight as PyTorch has it.
    layout: Callable = outputs_first
    #: Whether training draws random numbers. Only the sizes of the results are then compared.
    is_random: bool = False


def choose(rng, *options):
    return options[rng.integers(len(options))]


def between(rng, low, high):
    """An integer from `low` to `high`, whose logarithm is uniform."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def batch_for(rng, each, low, high):
    """A batch size that brings the values or operations of `each` example to about that range."""
    return max(round(between(rng, low, high) / each), 1)


def normal(rng, *shape):
    """Normal numbers, but never 0, where the libraries give `leaky_relu` different gradients."""
    x = rng.standard_normal(shape, np.float32)
    return x + (x == 0)
