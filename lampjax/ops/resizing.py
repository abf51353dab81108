"""Resizing sequences, images and volumes, channels last, with the results of PyTorch."""

from collections.abc import Sequence

from jax import Array

from lampjax.core.convert import is_inexact
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.shapes import as_shape
from lampjax.kernels import resample
from lampjax.kernels.reference.resampling import Resampling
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
    """x (..., *spatial, channels) at a new spatial `size`, by "nearest", "linear" or "cubic".

    `align_corners` puts the first and last samples on the old ones. `antialias` widens the filter
    when shrinking. "nearest" keeps the dtype, as a map of labels needs.

    >>> lj.resize([[0.0], [4.0]], [4]).numpy().ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """
    if mode not in MODES:
        raise ValueError(f"mode is one of {', '.join(MODES)}, but got {mode!r}.")
    lengths, kind = [check_count("a size", n, 1) for n in as_shape(size)], MODES[mode]
    if len(lengths) >= x.ndim or (isinstance(size, int) and x.ndim > 3):
        raise ShapeError(
            "size has a length for each spatial axis, such as (height, width), and x has its "
            f"channels after those. Got {size}."
        )
    first = x.ndim - 1 - len(lengths)
    if 0 in x.shape[first:-1]:
        raise ShapeError("an empty axis has nothing to resize.")
    if kind == "nearest" and (align_corners or antialias):
        raise ValueError('align_corners and antialias are not for "nearest".')
    if antialias and align_corners:
        raise ValueError("antialias does not go with align_corners.")
    if kind != "nearest" and not is_inexact(x.dtype):
        x = x.astype("float32")
    return resample(Resampling(tuple(lengths), kind, align_corners, antialias), x)
