"""Resizing of spatial axes: each output pixel is a weighted sum of a few input pixels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import at_run_time, widened
from lampjax.core.shapes import along
from lampjax.core.types import NumpyArray


class Resampling(NamedTuple):
    #: The new length of each spatial axis.
    size: tuple[int, ...]
    #: "nearest", "linear" or "cubic".
    kind: str
    align_corners: bool = False
    antialias: bool = False


def resample(options: Resampling, x: Array) -> Array:
    """x (..., *spatial, channels) at the new size. Only "nearest" accepts integers and booleans."""
    first = x.ndim - 1 - len(options.size)
    if options.kind == "nearest":
        for axis, new in enumerate(options.size, first):
            x = _nearest(options, x, axis, new)
        return x
    y = widened(x)
    if options.antialias:
        shape = (*x.shape[:first], *options.size, x.shape[-1])
        return jax.image.resize(y, shape, options.kind).astype(x.dtype)
    for axis, new in enumerate(options.size, first):
        if new != x.shape[axis]:
            places, weights = taps(options, x.shape[axis], new)
            terms = [
                jnp.take(y, at_run_time(place), axis, mode="clip")
                * along(share.astype(y.real.dtype), axis, y.ndim)
                for place, share in zip(places.T, jnp.asarray(weights.T), strict=True)
            ]
            y = sum(terms[1:], terms[0])
    return y.astype(x.dtype)


def _nearest(options: Resampling, x: Array, axis: int, new: int) -> Array:
    old = x.shape[axis]
    if new % old == 0:  # A repeat's gradient is a sum, but a gather's is a slow scatter.
        return jnp.repeat(x, new // old, axis)
    return jnp.take(x, at_run_time(taps(options, old, new)[0][:, 0]), axis, mode="clip")


def taps(options: Resampling, old: int, new: int) -> tuple[NumpyArray, NumpyArray]:
    """For each of `new` outputs, the indices of the inputs that it reads, and their weights.

    An index past an edge is clamped to the edge.
    """
    if options.kind == "nearest" or old == new:
        rounded = np.arange(new, dtype="f4") * (np.float32(old) / np.float32(new))
        places = np.arange(new) // (new // old) if new % old == 0 else rounded.astype(int)
        return places.clip(0, old - 1)[:, None], np.ones((new, 1))
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    centres = np.linspace(0, old - 1, new) if options.align_corners else centres
    stretch = max(old / new, 1) if options.antialias else 1
    reach = int(np.ceil(stretch * (1 if options.kind == "linear" else 2)))
    places = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(centres[:, None] - places) / stretch
    a = -0.5 if options.antialias else -0.75  # As in PyTorch.
    outer = a * (d - 1) * np.minimum(d - 2, 0) ** 2
    cubic = np.where(d < 1, ((a + 2) * d - (a + 3)) * d**2 + 1, outer)
    weights = np.maximum(1 - d, 0) if options.kind == "linear" else cubic
    if options.antialias:  # Inputs past an edge are left out, and not clamped.
        weights = weights * ((places >= 0) & (places < old))
        weights /= weights.sum(1, keepdims=True)
    return places.clip(0, old - 1), weights
