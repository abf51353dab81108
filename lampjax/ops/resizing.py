"""Resizing sequences, images and volumes, channels last, with the results of PyTorch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.convert import at_run_time, is_inexact, widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.shapes import along, as_shape
from lampjax.ops.checks import check_count

MODES = {"nearest": "nearest", "cubic": "cubic", "bicubic": "cubic"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear"), "linear"
)


@op
def resize(
    x: Tensor,
    size: int | Sequence[int],
    mode: str = "linear",
    *,
    align_corners: bool = False,
    antialias: bool = False,
) -> Array:
    """Resizes sequences, images or volumes, with the results of PyTorch's `interpolate`.

    Args:
        x: A tensor of shape `(..., *spatial, channels)`.
        size: The new length of each spatial axis, such as `(height, width)`. The number of lengths
            says how many axes are spatial. One int is allowed only for sequences, of rank 2 or 3.
        mode: `"nearest"`, `"linear"` or `"cubic"`. PyTorch's names `"bilinear"`, `"trilinear"` and
            `"bicubic"` also work.
        align_corners: Whether the first and last samples of the result lie exactly on those of `x`.
        antialias: Whether to widen the filter when shrinking, so that every input sample counts.

    Returns:
        A tensor of shape `(..., *size, channels)`. `"nearest"` keeps the dtype, as a map of labels
        needs, and the other modes turn integers into float32.

    Raises:
        ShapeError: If `size` does not fit the rank of `x`.
        ValueError: If `align_corners` and `antialias` are used together, or either with
            `"nearest"`.

    Examples:
        >>> lj.resize([[0.0], [4.0]], [4]).numpy().ravel()
        array([0., 1., 3., 4.], dtype=float32)
    """
    if mode not in MODES:
        raise ValueError(f"mode is one of {', '.join(MODES)}, but got {mode!r}.")
    lengths, kind = [check_count("a size", n, 1) for n in as_shape(size)], MODES[mode]
    if len(lengths) >= x.ndim or (isinstance(size, int) and x.ndim > 3):
        raise ShapeError(
            "size has a length for each spatial axis, such as (height, width), and x must have "
            f"a channel axis after the spatial axes. Got {size}."
        )
    first = x.ndim - 1 - len(lengths)
    if 0 in x.shape[first:-1]:
        raise ShapeError("an empty axis has nothing to resize.")
    if kind == "nearest":
        if align_corners or antialias:
            raise ValueError('align_corners and antialias are not for "nearest".')
        for axis, new in enumerate(lengths, first):
            x = _nearest(x, axis, new)
        return x
    dtype = x.dtype if is_inexact(x.dtype) else jnp.dtype("float32")
    y = widened(x.astype(dtype))
    if antialias:
        if align_corners:
            raise ValueError("antialias does not go with align_corners.")
        return jax.image.resize(y, (*x.shape[:first], *lengths, x.shape[-1]), kind).astype(dtype)
    for axis, new in enumerate(lengths, first):
        if new != x.shape[axis]:
            taps, weights = _taps(x.shape[axis], new, kind, align_corners)
            terms = [
                jnp.take(y, at_run_time(places), axis, mode="clip")
                * along(share.astype(y.real.dtype), axis, y.ndim)
                for places, share in zip(taps.T, jnp.asarray(weights.T), strict=True)
            ]
            y = sum(terms[1:], terms[0])
    return y.astype(dtype)


def _nearest(x: Array, axis: int, new: int) -> Array:
    old = x.shape[axis]
    if new % old == 0:  # Its gradient is a sum, where that of a gather is a slow scatter.
        return jnp.repeat(x, new // old, axis)
    places = np.arange(new, dtype="f4") * (np.float32(old) / np.float32(new))
    return jnp.take(x, at_run_time(places.astype(int)), axis, mode="clip")


def _taps(old: int, new: int, kind: str, aligned: bool) -> tuple[npt.NDArray[Any], ...]:
    """The old places that each new one reads, and their weights. Past an edge is the edge."""
    centres = np.linspace(0, old - 1, new) if aligned else (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + ([0, 1] if kind == "linear" else [-1, 0, 1, 2])
    d = abs(centres[:, None] - taps)
    # PyTorch's cubic has a = -0.75, and that of jax.image -0.5.
    cubic = np.where(d < 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return taps.clip(0, old - 1), 1 - d if kind == "linear" else cubic
