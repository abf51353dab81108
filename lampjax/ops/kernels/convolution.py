"""Convolution."""

from typing import NamedTuple

from jax import Array, lax


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    #: The distance between the input's cells, with zeros between them.
    spread: tuple[int, ...] = (1, 1)
    groups: int = 1


def convolve(x: Array, w: Array, geometry: Geometry) -> Array:
    stride, pads, dilation, spread, groups = geometry
    return lax.conv_general_dilated(
        x, w, stride, pads, spread, dilation, ("NHWC", "HWIO", "NHWC"), groups
    )
